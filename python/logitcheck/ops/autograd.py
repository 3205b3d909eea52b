"""Gradients. Forward keeps the inputs and a record a row; backward reads the logits once and writes once.

Each function takes the sides' tensors a second time, last, because autograd does not look into a side.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.columnwise import local_kl_gradients, local_log_softmax, local_stats_gradients
from logitcheck.ops.native import operators
from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.reduction import reduce_rows
from logitcheck.ops.results import Query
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


@composite_operator("")
def differentiable_kl(sides: Operands) -> list[Tensor]:
    p, q = sides
    if needs_gradient(p) or needs_gradient(q):
        return [_Kl.apply(sides, *p.tensors, *q.tensors)]
    return reduce_rows(sides, Query(stats=False))[1:]


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, query: Query, *_: Tensor) -> tuple[Tensor, ...]:
        records, *results = reduce_rows(sides, query)
        _save(ctx, sides, records, query.ids, query.named(results).top_ids)
        ctx.k, ctx.rank = query.k, query.rank
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        sides, needed, (records, ids, top_ids) = _restore(ctx)
        given = Query(ids, ctx.k, ctx.rank).named(upstream)
        lists = ((ids, given.logprob), (top_ids, given.top_logprobs))
        sorted_ids, id_upstream = _sorted_by_id([(i, g) for i, g in lists if g is not None])
        total = given.logsumexp
        total = records.new_zeros(records.shape[:-1], dtype=torch.float32) if total is None else total
        if id_upstream is not None:
            total = total - id_upstream.sum(-1)
        entropy = None if given.entropy is None else given.entropy.contiguous()
        per_row = (records, total.contiguous(), entropy, sorted_ids, id_upstream)
        return None, None, *_completed(sides, needed, local_stats_gradients(sides, needed, [], *per_row))


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, dtype: torch.dtype, *_: Tensor) -> tuple[Tensor, ...]:
        records = reduce_rows(sides, Query())[0]
        _save(ctx, sides, records)
        return tuple(local_log_softmax(sides, records, dtype))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        sides, needed, (records,) = _restore(ctx)
        sums = [operators.row_sum.default(piece).to(records.device) for piece in upstream]
        total = sum(sums[1:], start=sums[0])
        if sides[0].place is not None:
            total = sides[0].place.reduce(total, "sum")
        per_row = (records, -total.float(), None, None, None)
        gradients = local_stats_gradients(sides, needed, list(upstream), *per_row)
        return None, None, *_completed(sides, needed, gradients)


class _Kl(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, *_: Tensor) -> Tensor:
        records, kl = reduce_rows(sides, Query(stats=False))
        # A copy, so that callers may mask the result in place.
        _save(ctx, sides, records, kl.clone())
        return kl

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        sides, needed, (records, kl) = _restore(ctx)
        gradients = local_kl_gradients(sides, needed, records, kl, upstream.contiguous())
        return None, *_completed(sides, needed, gradients)


def _save(ctx: Any, sides: Operands, *per_row: Tensor | None) -> None:
    """Every tensor goes through autograd, which then frees it, offloads it and notices writes to it."""
    tensors, row_temperatures, *ctx.description = flatten(sides)
    ctx.counts = len(tensors), len(row_temperatures)
    ctx.save_for_backward(*tensors, *row_temperatures, *per_row)


def _restore(ctx: Any) -> tuple[list[Operand], list[bool], tuple[Any, ...]]:
    """The sides, which of their tensors need a gradient, and what else was saved."""
    # once_differentiable would stay silent where the upstream gradient is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "logitcheck has no second derivatives, so create_graph=True cannot pass through it"
        )
    saved, (tensors, sides) = ctx.saved_tensors, ctx.counts
    restored = unflatten(saved[:tensors], saved[tensors : tensors + sides], *ctx.description)
    return restored, list(ctx.needs_input_grad[-tensors:]), saved[tensors + sides :]


def _completed(sides: Operands, needed: Sequence[bool], local: Sequence[Tensor]) -> list[Tensor | None]:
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


def _sorted_by_id(named: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor | None, Tensor | None]:
    """Joins lists of ids and their upstream gradients. Padding ids get none, whatever was sent."""
    if not named:
        return None, None
    ids, upstream = (
        named[0] if len(named) == 1 else (torch.cat(each, dim=-1) for each in zip(*named, strict=True))
    )
    if ids.shape[-1] > 1:
        ids, order = ids.sort(dim=-1, stable=True)
        upstream = upstream.gather(-1, order)
    return ids.contiguous(), torch.where(ids < 0, 0.0, upstream).contiguous()
