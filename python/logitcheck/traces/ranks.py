"""DTensors. Each rank keeps its own piece, and the pieces are joined when the files are read.

To join them while recording would be a collective, which a rank that records other modules would never enter.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spread(NamedTuple):
    """How a tensor lies on the ranks."""

    mesh: Any  # the ranks, nested as the mesh's axes are
    placements: list[int | str]  # for each axis: the dimension that is split, "copy", "sum" or "avg"


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def is_wrapped_for_ranks(module: torch.nn.Module) -> bool:
    """By DDP or FSDP, which keep hooks and state that only a real step may set off."""
    kinds = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")
    return any(kind.__name__ in kinds for kind in type(module).__mro__)


def local_piece(tensor: Any) -> tuple[Tensor | None, Spread | None]:
    """What this rank holds as a plain tensor, and how to join it with the others' unless it is whole."""
    spread = None
    if is_distributed(tensor):
        placements = [_placement(one) for one in tensor.placements]
        if None in placements:
            return None, None
        if any(
            one != "copy" and size > 1 for one, size in zip(placements, tensor.device_mesh.shape, strict=True)
        ):
            spread = Spread(tensor.device_mesh.mesh.tolist(), placements)  # type: ignore[arg-type]
    tensor = local_tensor(tensor)
    return tensor if type(tensor) in (Tensor, torch.nn.Parameter) else None, spread


def joined(spread: Spread, piece_of: Callable[[int], Tensor]) -> Tensor:
    def join(mesh: Any, placements: list[int | str]) -> Tensor:
        if not placements:
            return piece_of(mesh)
        first, *rest = placements
        pieces = [join(part, rest) for part in (mesh[:1] if first == "copy" else mesh)]
        if isinstance(first, int):
            return torch.cat(pieces, first)
        total = torch.stack(pieces).double().sum(0)
        return (total / len(pieces) if first == "avg" else total).to(pieces[0])

    return join(*spread)


def _placement(placement: Any) -> int | str | None:
    kind = type(placement).__name__
    if kind == "Partial" and placement.reduce_op in ("sum", "avg"):
        return str(placement.reduce_op)
    return placement.dim if kind == "Shard" else "copy" if kind == "Replicate" else None


class Cut(NamedTuple):
    """Piece `number` of `pieces` along an axis. Each of its `parts` is cut so, as in a fused weight."""

    axis: int
    pieces: int
    number: int
    parts: int = 1

    def of(self, tensor: Tensor) -> Tensor:
        def own(part: Tensor) -> Tensor:
            chunks = part.chunk(self.pieces, self.axis)
            return chunks[self.number] if self.number < len(chunks) else part.narrow(self.axis, 0, 0)

        return torch.cat([own(part) for part in tensor.chunk(self.parts, self.axis)], self.axis)


def cuts_of(tensor: Any) -> tuple[Cut, ...]:
    """Those that lead from the whole of a DTensor to this rank's piece."""
    place = tensor.device_mesh.get_coordinate() if is_distributed(tensor) else None
    return tuple(
        Cut(one.dim, size, number, int(getattr(one, "split_factor", 1)))
        for one, size, number in (
            zip(tensor.placements, tensor.device_mesh.shape, place, strict=True) if place else ()
        )
        if hasattr(one, "dim") and size > 1
    )


def summands_of(tensor: Any) -> tuple[tuple[int, ...], int]:
    """The ranks whose pieces a partial DTensor stands for the sum of, and what that sum is divided by."""
    place = tensor.device_mesh.get_coordinate() if is_distributed(tensor) else None
    kinds = [_placement(one) for one in tensor.placements] if place else []
    if not place or not {"sum", "avg"} & set(kinds):
        return (), 1
    mesh = tensor.device_mesh.mesh
    own = tuple(slice(None) if kind in ("sum", "avg") else at for kind, at in zip(kinds, place, strict=True))
    divisor = math.prod(size for size, kind in zip(mesh.shape, kinds, strict=True) if kind == "avg")
    return tuple(mesh[own].flatten().tolist()), divisor


def local_tensor(tensor: Any) -> Tensor:
    """What this rank holds, however it lies on the others."""
    tensor = tensor._local_tensor if is_distributed(tensor) else tensor
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor  # a collective's result


class Held(NamedTuple):
    """One rank's piece of a tensor, with what a DTensor said of it."""

    load: Callable[[], Tensor]  # what it gives must not be written to
    shape: tuple[int, ...]
    dtype: torch.dtype
    cuts: tuple[Cut, ...] = ()
    summands: tuple[int, ...] = ()
    divisor: int = 1


def own_rank() -> tuple[int, int]:
    """With the number of all ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1
