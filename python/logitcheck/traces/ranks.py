"""DTensors. Each rank keeps its own piece, and the pieces are joined when the files are read.

To join them while recording would be a collective, which a rank that records other modules would never enter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spread(NamedTuple):
    """How a tensor lies on the ranks."""

    mesh: list[Any]  # the ranks, nested as the mesh's axes are
    placements: list[int | str]  # for each axis: the dimension that is split, "copy", "sum" or "avg"


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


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
        tensor = tensor._local_tensor
    tensor = tensor.wait() if hasattr(tensor, "trigger_wait") else tensor  # a collective's result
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
