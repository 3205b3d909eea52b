"""A vocabulary split over a process group, and the collectives that join it."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class VocabShard:
    """This rank's place in a vocabulary that the ranks of `group` hold in rank order.

    Building one is a collective, so build it once, on all ranks, and reuse it. `width` is the number of
    columns that this rank holds, padding included. Widths may differ, and may be 0. A `group` of None
    is the default group.
    """

    def __init__(self, group: "dist.ProcessGroup | None", width: int) -> None:
        widths: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(widths, width, group=group)
        # Checked after the exchange, so that one rank's mistake raises on all of them.
        if not all(isinstance(each, int) and each >= 0 for each in widths):
            raise ValueError(f"every rank's width must be an integer of at least 0, got {widths}")
        self._place(group, widths)

    @classmethod
    def from_widths(cls, group: "dist.ProcessGroup | None", widths: Sequence[int]) -> "VocabShard":
        """The same without a collective, for callers that know every rank's width."""
        if len(widths) != dist.get_world_size(group) or min(widths) < 0:
            raise ValueError(
                f"expected {dist.get_world_size(group)} widths of at least 0, got {list(widths)}"
            )
        shard = object.__new__(cls)
        shard._place(group, widths)
        return shard

    def _place(self, group: "dist.ProcessGroup | None", widths: Sequence[int]) -> None:
        rank = dist.get_rank(group)
        self.group: Any = dist.group.WORLD if group is None else group
        self.widths = tuple(widths)
        self.width = widths[rank]
        self.offset = sum(widths[:rank])
        self.total_width = sum(widths)

    def __repr__(self) -> str:
        return f"VocabShard(offset={self.offset}, widths={self.widths})"

    def edges(self, vocab_size: int) -> list[int]:
        """Where each rank's real columns end."""
        return [min(sum(self.widths[: rank + 1]), vocab_size) for rank in range(len(self.widths))]

    def gather(self, local: Tensor) -> Tensor:
        """Every rank's tensor, stacked in rank order."""
        gathered = local.new_empty(len(self.widths) * local.numel())
        _all_gather(gathered, local.reshape(-1), group=self.group)
        return gathered.view(len(self.widths), *local.shape)

    def sum_(self, local: Tensor) -> None:
        dist.all_reduce(local, group=self.group)

    def max_(self, local: Tensor) -> None:
        dist.all_reduce(local, op=dist.ReduceOp.MAX, group=self.group)


# Newer versions of torch deprecate the older name.
_all_gather = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor")  # noqa: B009


def is_dtensor(value: object) -> bool:
    # Importing DTensor takes a second, and nobody can hold one without having done so.
    if type(value) is Tensor or "torch.distributed.tensor" not in sys.modules:
        return False
    return isinstance(value, torch.distributed.tensor.DTensor)


def to_local(tensor: Any, vocab_axis: int | None = None) -> tuple[Tensor, VocabShard | None]:
    """A DTensor's local part, and the shard that it is if the mesh splits `vocab_axis`."""
    shard = None
    for mesh_axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if type(placement) is not torch.distributed.tensor.Shard:
            raise ValueError(
                f"a DTensor must be sharded or replicated; redistribute {tensor.placements} first"
            )
        if vocab_axis is None or placement.dim % tensor.ndim != vocab_axis % tensor.ndim:
            continue
        if shard is not None:
            raise ValueError(f"only one mesh axis may split the vocabulary, got {tensor.placements}")
        total, ranks = tensor.shape[vocab_axis], tensor.device_mesh.size(mesh_axis)
        chunk = -(-total // ranks)
        widths = [max(0, min(chunk, total - rank * chunk)) for rank in range(ranks)]
        shard = VocabShard.from_widths(tensor.device_mesh.get_group(mesh_axis), widths)
    return tensor.to_local(), shard
