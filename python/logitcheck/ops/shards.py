"""A vocabulary split over a process group."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from logitcheck.ops.collectives import Place


class VocabShard:
    """This rank's place in a vocabulary that the ranks of a process group hold in rank order.

    Building one is a collective, so build it once, on all ranks, and reuse it.

    Args:
        group: The ranks that share the vocabulary. None is the default group.
        width: How many columns this rank holds, padding included. Widths may differ, and may be 0.

    Attributes:
        widths: Every rank's width.
        offset: The id of this rank's first column.
        total_width: The sum of the widths.
    """

    def __init__(self, group: "dist.ProcessGroup | None", width: int) -> None:
        widths: list[Any] = [None] * Place.in_group(group, 0).ranks
        dist.all_gather_object(widths, width, group=group)
        # Checked after the exchange, so that one rank's mistake raises on all of them.
        self._settle(group, widths)

    @classmethod
    def from_widths(cls, group: "dist.ProcessGroup | None", widths: Sequence[int]) -> "VocabShard":
        """Builds one without a collective, for callers that know every rank's width.

        Args:
            group: The ranks that share the vocabulary. None is the default group.
            widths: How many columns each rank holds, in rank order.

        Returns:
            This rank's `VocabShard`.
        """
        shard = object.__new__(cls)
        shard._settle(group, widths)
        return shard

    def _settle(self, group: "dist.ProcessGroup | None", widths: Sequence[int]) -> None:
        place = Place.in_group(group, 0)
        if len(widths) != place.ranks or not all(isinstance(each, int) and each >= 0 for each in widths):
            raise ValueError(
                f"each of the {place.ranks} ranks needs an int of at least 0 as its width, got {list(widths)}"
            )
        rank = dist.get_rank(group)
        self.group: Any = dist.group.WORLD if group is None else group
        self.widths = tuple(widths)
        self.width = widths[rank]
        self.offset = sum(widths[:rank])
        self.total_width = sum(widths)
        self._place = Place(place.group_name, place.ranks, self.offset)

    def __repr__(self) -> str:
        return f"VocabShard(offset={self.offset}, widths={self.widths})"

    def _ends(self, vocab_size: int) -> list[int]:
        """Where each rank's real columns end."""
        return [min(sum(self.widths[: rank + 1]), vocab_size) for rank in range(len(self.widths))]
