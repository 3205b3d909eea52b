"""A row that has a support, as that support's columns alone. Its statistics then read nothing else."""

from math import nan
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from logitcheck.ops.collectives import can_raise_on, is_traced, is_transformed, outside_vocabulary
from logitcheck.ops.copies import put, take
from logitcheck.ops.filters import Filter, filtered
from logitcheck.ops.operand import Operand
from logitcheck.ops.results import Query


class _Gathered(torch.autograd.Function):
    """torch's own gather would take a 16-bit gradient through two more copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(logits, columns)
        return take(logits, columns)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        logits, columns = ctx.saved_tensors
        put(gradient := torch.zeros_like(logits), columns, upstream)
        return gradient, None


def can_gather(side: Operand, query: Query) -> bool:
    """The ids of dropped tokens are lost, so a top-k list needs the whole row."""
    if side.support is None or len(side.tensors) > 1 or side.place is not None or query.k:
        return False
    if is_traced(side.tensors[0]) or is_transformed():
        return False
    return (1 if query.ids is None else query.ids.shape[-1]) * side.support.shape[-1] < side.vocab_size


def gathered(side: Operand, chosen: Filter | None, query: Query) -> tuple[Operand, Query]:
    """The first column is -inf, and stands for every id that the support lacks."""
    assert side.support is not None
    ordered = pad(side.support, (2, 0), value=-1).sort().values
    ids, size = ordered[..., 1:], side.vocab_size
    values = _Gathered.apply(side.tensors[0], torch.where(ids == ordered[..., :-1], -1, ids))
    is_checked, width = can_raise_on(ids), ids.shape[-1]
    values = values if is_checked else torch.where(ids < size, values, nan)
    if query.ids is not None:
        columns = (ids.unsqueeze(-2) == query.ids.unsqueeze(-1)).max(-1).indices
        # Padding stays negative, and an id that is outside the vocabulary stays outside.
        is_special = query.ids < 0 if is_checked else query.ids.clamp(0, size - 1) != query.ids
        if is_checked:
            outside_vocabulary(query.ids, size)
        query = Query(torch.where(is_special, query.ids, columns), *query[1:])
    if chosen is not None and chosen.top_k > width:
        chosen = Filter(width, *chosen[1:])
    return filtered(Operand((values,), None, width, side.transform, None), chosen), query
