"""Sequences split over a context-parallel group, as Megatron does it.

A sequence is cut into 2n equal pieces, and rank r of n holds piece r, then piece 2n - 1 - r.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from logitcheck.ops.collectives import Place


def group_size(group: Any) -> int:
    """None means that sequences are not split."""
    return 1 if group is None else Place.in_group(group, 0).ranks


class SequenceLayout:
    """For the sequences between consecutive `offsets` of axis 1, which start at 0."""

    def __init__(self, offsets: Sequence[int], group: Any, device: torch.device) -> None:
        self._group = group
        self._length = offsets[-1]
        self._positions: Tensor | None = None  # [ranks, length / ranks]
        ranks = group_size(group)
        if ranks == 1:
            return
        held = []
        for start, end in pairwise(offsets):
            piece, rest = divmod(end - start, 2 * ranks)
            if rest:
                raise ValueError(
                    f"over {ranks} context-parallel ranks a padded sequence's length must be a multiple of "
                    f"{2 * ranks}, got {end - start}"
                )
            pieces = torch.arange(start, end, device=device).view(2, ranks, piece)
            held += [pieces[0], pieces[1].flip(0)]
        self._positions = torch.cat(held, dim=1)

    def own_ids(self, ids: Tensor) -> Tensor:
        """This rank's part of whole ids. Those that fall short of the full length are padded with -1."""
        if ids.shape[1] > self._length:
            raise ValueError(f"the ids cover {ids.shape[1]} positions, but the logits only {self._length}")
        padding = ids.new_full((len(ids), self._length - ids.shape[1], *ids.shape[2:]), -1)
        ids = torch.cat([ids, padding], dim=1)
        return ids if self._positions is None else ids[:, self._positions[dist.get_rank(self._group)]]

    def gathered(self, values: Tensor) -> Tensor:
        """All ranks' values in natural order. One collective each way, however many sequences there are."""
        if self._positions is None:
            return values
        in_rank_order = _AllGather.apply(values, self._group).movedim(0, 1).flatten(1, 2)
        return in_rank_order.index_select(1, self._positions.flatten().argsort())


def joined_sequence(hidden: Tensor, group: Any) -> Tensor:
    """Undoes Megatron's sequence parallelism, under which a tensor-parallel group splits axis 0."""
    return _JoinRows.apply(hidden, group)


class _JoinRows(torch.autograd.Function):
    """Backward sums nothing, because a sharded head's gradient of hidden is the ranks' sum already."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.own = slice(dist.get_rank(group) * len(values), (dist.get_rank(group) + 1) * len(values))
        return Place.in_group(group, 0).gather(values).flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream[ctx.own], None


class _AllGather(torch.autograd.Function):
    """Backward sums over the ranks, so a loss repeated on n of them gives n times the gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.place, ctx.rank = Place.in_group(group, 0), dist.get_rank(group)
        return ctx.place.gather(values)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.place.reduce(upstream.clone(memory_format=torch.contiguous_format), "sum")[ctx.rank], None
