"""What reads two sides together: KL, Jensen-Shannon, total variation and `pair_stats`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.ops.autograd import all_gradients, needs_gradient, restore, save, stats_upstream
from logitcheck.ops.checking import compare_whole
from logitcheck.ops.collectives import is_transformed
from logitcheck.ops.columnwise import (
    local_divergence_gradients,
    local_kl_gradients,
    local_pair_stats_gradients,
)
from logitcheck.ops.counted import CountedRows
from logitcheck.ops.filters import without_dropped_gradient
from logitcheck.ops.func import transformed
from logitcheck.ops.functional import (
    TopK,
    checked_query,
    logprobs,
    named_stats,
    stats_of,
)
from logitcheck.ops.logits import Logits, LogitsLike, as_logits
from logitcheck.ops.native import describe, operators
from logitcheck.ops.operand import Operand, Operands, place_of
from logitcheck.ops.reduction import logprobs_of_picked, pick, reduce_rows
from logitcheck.ops.results import Query, TokenStats
from logitcheck.ops.tangents import summed_over_ranks, tangent_tiles
from logitcheck.ops.tiling import tiling_of
from logitcheck.ops.tracing import composite_operator, opaque_operator
from logitcheck.ops.transform import rows_of

describe("divergence_sums", lambda p, *_: p.new_empty((*p.shape[:-1], 2), dtype=torch.float64))
describe("divergence_gradient_into", lambda *_: None)
describe("pair_stats_gradient_into", lambda *_: None)


class PairStats(NamedTuple):
    """What `pair_stats` returns.

    Attributes:
        kl: KL(p || q) for each row.
        p: The first side's `TokenStats`.
        q: The second side's.
        q_at_p_top: q's logprobs of p's likeliest tokens, `[..., k]`. None without `top_k`.
        p_at_q_top: p's logprobs of q's likeliest tokens, likewise.
    """

    kl: Tensor
    p: TokenStats
    q: TokenStats
    q_at_p_top: Tensor | None
    p_at_q_top: Tensor | None


def divergence_of(p: Logits, q: Logits, beta: float | None) -> Tensor:
    """KL(p || q) for a beta of 0, total variation for None, and otherwise Jensen-Shannon."""
    sides = differentiable_pair(p, q)
    if beta is not None and beta > 0.5:
        sides, beta = sides[::-1], 1 - beta
    if not is_transformed():
        return _divergence(sides, beta)[0]
    return transformed(
        lambda both, _: _divergence(both, beta),
        lambda both, _, tangents: _divergence_tangents(both, tangents, beta),
        sides,
    )[0]


def _divergence(sides: Operands, beta: float | None) -> list[Tensor]:
    return differentiable_kl(sides) if beta == 0 else differentiable_divergence(sides, beta)


def pair_stats(
    p: LogitsLike, q: LogitsLike, targets: Tensor | None = None, *, top_k: int = 0, rank: bool = False
) -> PairStats:
    """KL(p || q) together with both sides' `token_stats`, from one read.

    Backward is one more read, however many of the results the loss uses.

    Args:
        p: Logits `[..., V]`, in any form that `token_stats` takes.
        q: Logits of the same shape, on the same device. The dtype may differ.
        targets: Token ids for both sides, `[...]` or, without `rank`, `[..., m]`. Negative ids are padding.
        top_k: How many of each side's likeliest tokens to list.
        rank: Whether to give each target's rank on each side.

    Returns:
        A `PairStats`.

    Examples:
        >>> policy = torch.tensor([[0.5, 0.5]]).log().requires_grad_()
        >>> stats = lc.pair_stats(policy, torch.tensor([[0.2, 0.8]]).log(), torch.tensor([0]))
        >>> (-stats.p.logprob - 0.01 * stats.p.entropy + 0.1 * stats.kl).sum().backward()
        >>> policy.grad
        tensor([[-0.4653,  0.4653]])
    """
    if any(isinstance(side, TopK) or hasattr(side, "logprobs") for side in (p, q)):
        raise TypeError("pair_stats needs logits on both sides; kl_divergence takes a list of logprobs")
    p, q = as_logits(p), as_logits(q)
    if p.mask is not None or q.mask is not None:
        rows = CountedRows(p, q)
        return rows.spread(pair_stats(rows.of(p), rows.of(q), rows.of_ids(targets), top_k=top_k, rank=rank))
    sides = differentiable_pair(p, q)
    query, one_a_row = checked_query(sides[0], targets, top_k, rank)
    if is_transformed():
        return _pair_stats_in_parts(p, q, query, one_a_row)
    return pair_stats_of(sides, query, one_a_row)


def _pair_stats_in_parts(p: Logits, q: Logits, query: Query, one_a_row: bool) -> PairStats:
    """From the operators that `torch.func` can transform."""
    p_stats, q_stats = (stats_of(side.operand, query, one_a_row) for side in (p, q))
    q_at_p_top = None if p_stats.top_ids is None else logprobs(q, p_stats.top_ids)
    p_at_q_top = None if q_stats.top_ids is None else logprobs(p, q_stats.top_ids)
    return PairStats(divergence_of(p, q, 0.0), p_stats, q_stats, q_at_p_top, p_at_q_top)


def pair_stats_of(sides: Operands, query: Query, one_a_row: bool) -> PairStats:
    """Differentiable by autograd, but not by `torch.func`."""
    kl, *results = differentiable_pair_stats(sides, query.ids, query.k, query.rank)
    rest = iter(results)
    p, q = [named_stats(side, query, rest, one_a_row) for side in sides]
    if query.k == 0:
        return PairStats(kl, p, q, None, None)
    q_at_p_top = without_dropped_gradient(sides[1], results[-2])
    return PairStats(kl, p, q, q_at_p_top, without_dropped_gradient(sides[0], results[-1]))


@composite_operator("")
def differentiable_kl(sides: Operands) -> list[Tensor]:
    p, q = sides
    if needs_gradient(p) or needs_gradient(q):
        return [_Kl.apply(sides, *p.tensors, *q.tensors)]
    return reduce_rows(sides, Query(stats=False))[1:]


@composite_operator("float? beta")
def differentiable_divergence(sides: Operands, beta: float | None) -> list[Tensor]:
    p, q = sides
    if needs_gradient(p) or needs_gradient(q):
        return [_Divergence.apply(sides, beta, *p.tensors, *q.tensors)]
    return [_sums(sides, beta)[1][..., 0].float()]


@composite_operator("Tensor? ids, SymInt k, bool rank")
def differentiable_pair_stats(sides: Operands, ids: Tensor | None, k: int, rank: bool) -> list[Tensor]:
    (p, q), query = sides, Query(ids, k, rank)
    if needs_gradient(p) or needs_gradient(q):
        return list(_PairStats.apply(sides, query, *p.tensors, *q.tensors))
    return _pair_results(sides, query)[0][1:]


class _Kl(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, *_: Tensor) -> Tensor:
        records, kl = reduce_rows(sides, Query(stats=False))
        # A copy, so that callers may mask the result in place.
        save(ctx, sides, records, kl.clone())
        return kl

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        sides, needed, (records, kl) = restore(ctx)
        gradients = local_kl_gradients(sides, needed, records, kl, upstream.contiguous())
        return None, *all_gradients(sides, needed, gradients)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, beta: float | None, *_: Tensor) -> Tensor:
        records, sums = _sums(sides, beta)
        save(ctx, sides, records, sums)
        ctx.beta = beta
        return sums[..., 0].float()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        sides, needed, (records, sums) = restore(ctx)
        gradients = local_divergence_gradients(sides, needed, ctx.beta, records, sums, upstream.contiguous())
        return None, None, *all_gradients(sides, needed, gradients)


class _PairStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, query: Query, *_: Tensor) -> tuple[Tensor, ...]:
        (records, kl, *results), p_top, q_top = _pair_results(sides, query)
        # A copy, so that callers may mask the result in place.
        save(ctx, sides, records, kl.clone(), query.ids, p_top, q_top)
        ctx.k, ctx.rank = query.k, query.rank
        ctx.set_materialize_grads(False)
        return kl, *results

    @staticmethod
    def backward(ctx: Any, of_kl: Tensor | None, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        sides, needed, (records, kl, ids, p_top, q_top) = restore(ctx)
        query, rest, zeros = Query(ids, ctx.k, ctx.rank), iter(upstream), torch.zeros_like(kl)
        of_p, of_q = query.named(rest), query.named(rest)
        of_p, of_q = (each._replace(entropy=zeros) if each.entropy is None else each for each in (of_p, of_q))
        of_q_at_p_top, of_p_at_q_top = next(rest, None), next(rest, None)
        gradients = local_pair_stats_gradients(
            sides,
            needed,
            records,
            kl,
            zeros if of_kl is None else of_kl.contiguous(),
            *stats_upstream(of_p, zeros, ids, p_top, (q_top, of_p_at_q_top)),
            *stats_upstream(of_q, zeros, ids, q_top, (p_top, of_q_at_p_top)),
        )
        return None, None, *all_gradients(sides, needed, gradients)


def _pair_results(sides: Operands, query: Query) -> tuple[list[Tensor], Tensor | None, Tensor | None]:
    """What `reduce_rows` gives, then q at p's top ids and p at q's; and both sides' top ids."""
    is_fused = query.k > 0 and sides[0].is_one_tensor() and sides[1].is_one_tensor()
    results = compare_whole(sides, query)[:-1] if is_fused else reduce_rows(sides, query)
    rest = iter(results[2:])
    p_top, q_top = query.named(rest).top_ids, query.named(rest).top_ids
    if is_fused or p_top is None or q_top is None:
        return results, p_top, q_top
    picked = pick(sides, [q_top, p_top])
    across = [
        logprobs_of_picked(sides, side, results[0], ids, picked) for side, ids in ((1, p_top), (0, q_top))
    ]
    return [*results, *across], p_top, q_top


def _sums(sides: Operands, beta: float | None) -> tuple[Tensor, Tensor]:
    """The records from the first read, and from the second the value with what its gradient needs."""
    records = reduce_rows(sides, Query(stats=False))[0]
    (sums,), place = local_divergence_sums(sides, beta, records), place_of(sides)
    return records, sums if place is None else place.gather(sums).sum(0)


def _sum_shapes(sides: Operands, _: float | None, records: Tensor) -> list[Tensor]:
    return [records.new_empty((*records.shape[:-1], 2), dtype=torch.float64)]


@opaque_operator("float? beta, Tensor records", _sum_shapes)
def local_divergence_sums(sides: Operands, beta: float | None, records: Tensor) -> list[Tensor]:
    tiling, total = tiling_of(sides), _sum_shapes(sides, beta, records)[0].zero_()
    for tile in tiling.tiles():
        arguments = [value for source in tiling.sources for value in source.arguments(tile)]
        rows = rows_of(records, tile.block, arguments[0].device)
        total[tile.block].add_(operators.divergence_sums.default(*arguments, rows, beta).to(total))
    return [total]


def _divergence_tangents(sides: Operands, tangents: Sequence[Tensor], beta: float | None) -> list[Tensor]:
    if beta == 0:
        write, settings = operators.kl_gradient_into.default, []
        records, found = reduce_rows(sides, Query(stats=False))
    else:
        write, settings = operators.divergence_gradient_into.default, [beta]
        records, found = _sums(sides, beta)
    total = records.new_zeros(records.shape[:-1], dtype=torch.float32)
    per_row = records, found, torch.ones_like(total)
    for tile, arguments, both in tangent_tiles(sides, tangents):
        gradients = [torch.empty_like(tangent) for tangent in both]
        write(
            *arguments,
            *[rows_of(each, tile.block, both[0].device) for each in per_row],
            *settings,
            *gradients,
        )
        for gradient, tangent in zip(gradients, both, strict=True):
            # A side that stands still adds nothing, even where its gradient is infinite.
            total[tile.block] += gradient.mul_(tangent).where(tangent != 0, 0).sum(-1).to(total.device)
    return [summed_over_ranks(sides, total)]


def differentiable_pair(p: Logits, q: Logits) -> list[Operand]:
    sides = checked_pair(p, q)
    for side, other in (sides, sides[::-1]):
        if side.place is None and other.place is not None and needs_gradient(side):
            raise ValueError(
                "a whole tensor compared with a sharded one gets no gradient; shard or detach it"
            )
    return sides


def checked_pair(p: Logits, q: Logits) -> list[Operand]:
    first, second = p.operand, q.operand
    if first.leading() != second.leading():
        raise ValueError(f"the shapes {list(p.shape)} and {list(q.shape)} differ, and nothing broadcasts")
    if first.vocab_size != second.vocab_size:
        raise ValueError(
            f"the vocabularies differ in width, {first.vocab_size} against {second.vocab_size}; if the extra "
            "columns are padding, give the real size as Logits(..., vocab_size=)"
        )
    if p.device != q.device:
        raise ValueError(f"the two sides are on different devices, {p.device} and {q.device}")
    if p.shard is not None and q.shard is not None and p.shard is not q.shard:
        if p.shard._place.group_name != q.shard._place.group_name:
            raise ValueError("two sharded sides need one process group")
        ends = p.shard._ends(first.vocab_size), q.shard._ends(second.vocab_size)
        if ends[0] != ends[1]:
            raise ValueError(
                f"two sharded sides need the same columns on each rank; theirs end at {ends[0]} and {ends[1]}"
            )
    return [first, second]
