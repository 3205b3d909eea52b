"""Gradients. Forward keeps the inputs and a record a row; backward reads the logits once and writes once.

Each function takes the sides' tensors a second time, last, because autograd does not look into a side.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.columnwise import local_log_softmax, local_stats_gradients
from logitcheck.ops.native import operators
from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.reduction import reduce_rows
from logitcheck.ops.results import Query, TokenStats
from logitcheck.ops.tracing import composite_operator, flatten, unflatten


def needs_gradient(side: Operand) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in side.tensors)


@composite_operator("Tensor? ids, SymInt k, bool rank")
def differentiable_stats(sides: Operands, ids: Tensor | None, k: int, rank: bool) -> list[Tensor]:
    query = Query(ids, k, rank)
    if needs_gradient(sides[0]):
        return list(_TokenStats.apply(sides, query, *sides[0].tensors))
    return reduce_rows(sides, query)[1:]


@composite_operator("ScalarType dtype")
def differentiable_log_softmax(sides: Operands, dtype: torch.dtype) -> list[Tensor]:
    if needs_gradient(sides[0]):
        return list(_LogSoftmax.apply(sides, dtype, *sides[0].tensors))
    return local_log_softmax(sides, reduce_rows(sides, Query())[0], dtype)


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, query: Query, *_: Tensor) -> tuple[Tensor, ...]:
        records, *results = reduce_rows(sides, query)
        save(ctx, sides, records, query.ids, query.named(results).top_ids)
        ctx.k, ctx.rank = query.k, query.rank
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        sides, needed, (records, ids, top_ids) = restore(ctx)
        given = Query(ids, ctx.k, ctx.rank).named(upstream)
        zeros = (
            records.new_zeros(records.shape[:-1], dtype=torch.float32) if given.logsumexp is None else None
        )
        per_row = (records, *stats_upstream(given, zeros, ids, top_ids))
        return None, None, *all_gradients(sides, needed, local_stats_gradients(sides, needed, [], *per_row))


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, dtype: torch.dtype, *_: Tensor) -> tuple[Tensor, ...]:
        records = reduce_rows(sides, Query())[0]
        save(ctx, sides, records)
        return tuple(local_log_softmax(sides, records, dtype))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        sides, needed, (records,) = restore(ctx)
        sums = [operators.row_sum.default(piece).to(records.device) for piece in upstream]
        total = sum(sums[1:], start=sums[0])
        if sides[0].place is not None:
            total = sides[0].place.reduce(total, "sum")
        per_row = (records, -total.float(), None, None, None)
        gradients = local_stats_gradients(sides, needed, list(upstream), *per_row)
        return None, None, *all_gradients(sides, needed, gradients)


def save(ctx: Any, sides: Operands, *per_row: Tensor | None) -> None:
    """Every tensor goes through autograd, which then frees it, offloads it and notices writes to it."""
    tensors, row_temperatures, *ctx.description = flatten(sides)
    ctx.counts = len(tensors), len(row_temperatures)
    ctx.save_for_backward(*tensors, *row_temperatures, *per_row)


def restore(ctx: Any) -> tuple[list[Operand], list[bool], tuple[Any, ...]]:
    """The sides, which of their tensors need a gradient, and what else was saved."""
    # once_differentiable would stay silent where the upstream gradient is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "logitcheck has no second derivatives, so create_graph=True cannot pass through it"
        )
    saved, (tensors, sides) = ctx.saved_tensors, ctx.counts
    restored = unflatten(saved[:tensors], saved[tensors : tensors + sides], *ctx.description)
    return restored, list(ctx.needs_input_grad[-tensors:]), saved[tensors + sides :]


def all_gradients(sides: Operands, needed: Sequence[bool], local: Sequence[Tensor]) -> list[Tensor | None]:
    """A gradient or None for each tensor. That of a head's hidden is summed over the ranks, then rounded."""
    remaining = iter(local)
    gradients = [next(remaining) if is_needed else None for is_needed in needed]
    first = 0
    for side in sides:
        hidden = gradients[first]
        if side.head_dtype is not None and hidden is not None:
            total = hidden if side.place is None else side.place.reduce(hidden, "sum")
            gradients[first] = total.to(side.tensors[0].dtype)
        first += len(side.tensors)
    return gradients


def stats_upstream(given: TokenStats, zeros: Any, ids: Any, top_ids: Any, *more: Any) -> tuple[Any, ...]:
    """One side's upstream gradients as the kernels take them: logsumexp's, entropy's, sorted ids and theirs.

    `more` are further pairs of ids and their upstream gradients. Padding ids get none, whatever was sent.
    """
    total = zeros if given.logsumexp is None else given.logsumexp
    entropy = None if given.entropy is None else given.entropy.contiguous()
    lists: list[Any] = [
        each for each in ((ids, given.logprob), (top_ids, given.top_logprobs), *more) if each[1] is not None
    ]
    if not lists:
        return total.contiguous(), entropy, None, None
    ids, upstream = (
        lists[0] if len(lists) == 1 else (torch.cat(each, -1) for each in zip(*lists, strict=True))
    )
    if ids.shape[-1] > 1:
        ids, order = ids.sort(dim=-1, stable=True)
        upstream = upstream.gather(-1, order)
    upstream = torch.where(ids < 0, 0.0, upstream).contiguous()
    return (total - upstream.sum(-1)).contiguous(), entropy, ids.contiguous(), upstream
