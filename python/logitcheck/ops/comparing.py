"""All that a comparison keeps of each row, as one float32 table on the device, so that one copy fetches it.

kernels/common/comparison.h lays the table out.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.ops.across import Across
from logitcheck.ops.checking import compare_whole
from logitcheck.ops.functional import checked_query
from logitcheck.ops.logits import Logits
from logitcheck.ops.operand import Operands
from logitcheck.ops.pairs import PairStats, checked_pair
from logitcheck.ops.reduction import logprobs_of_picked, reduce_rows
from logitcheck.ops.results import Query

# Below this a float32 probability is 0, so masks of -1e4, finfo.min and -inf all mean the same.
NO_MASS = -100.0


class SideColumns(NamedTuple):
    logsumexp: Any
    entropy: Any
    target_logprob: Any  # 0 without a target
    top_ids: Any  # the bits of int32
    top_logprobs: Any
    other_logprobs: Any  # the other side's, at these ids


class Columns(NamedTuple):
    """Views of a table, which is a tensor or a NumPy array."""

    kl: Any  # NaN where either side is not finite
    logprob_gap: Any  # the largest over both sides' top tokens, less the relative tolerance
    gap_token: Any  # the bits of int32
    p: SideColumns
    q: SideColumns

    @staticmethod
    def of(table: Any) -> "Columns":
        stored = (table.shape[1] - 9) // 6

        def side(start: int) -> SideColumns:
            lists = (table[:, start + 3 + i * stored : start + 3 + (i + 1) * stored] for i in range(3))
            return SideColumns(table[:, start], table[:, start + 1], table[:, start + 2], *lists)

        return Columns(table[:, 0], table[:, 1], table[:, 2], side(3), side(6 + 3 * stored))


def comparison_table(
    p: Logits, q: Logits, targets: Tensor | None, top_k: int, stored: int, rtol: float
) -> Tensor:
    """`[rows, columns]`. Gaps are taken over `top_k` tokens a side, of which the table holds `stored`."""
    sides = checked_pair(p, q)
    query = checked_query(sides[0], targets, top_k, False)[0]
    if sides[0].is_one_tensor() and sides[1].is_one_tensor():
        return compare_whole(sides, query, stored, rtol)[-1].view(-1, 9 + 6 * stored)
    both: Any = _stats_of_pieces(sides, query)
    expected = torch.cat([both.p.top_logprobs, both.p_at_q_top], -1).clamp_(min=NO_MASS)
    actual = torch.cat([both.q_at_p_top, both.q.top_logprobs], -1).clamp_(min=NO_MASS)
    gap, place = actual.sub_(expected).abs_().add_(expected, alpha=rtol).max(-1, keepdim=True)
    is_finite = (both.p.logsumexp.isfinite() & both.q.logsumexp.isfinite())[..., None]
    columns = [each.where(is_finite, math.nan) for each in (both.kl[..., None], gap.clamp_(min=0))]
    columns.append(_bits(torch.cat([both.p.top_ids, both.q.top_ids], -1).gather(-1, place)))
    for own, other in ((both.p, both.q_at_p_top), (both.q, both.p_at_q_top)):
        target = torch.zeros_like(own.entropy) if own.logprob is None else own.logprob
        columns.append(torch.stack([own.logsumexp, own.entropy, target], -1))
        columns += [_bits(own.top_ids[..., :stored]), own.top_logprobs[..., :stored], other[..., :stored]]
    return torch.cat(columns, -1).view(-1, 9 + 6 * stored)


def _stats_of_pieces(sides: Operands, query: Query) -> PairStats:
    """One read, and one collective."""
    across = Across(sides, query)
    records, kl, *results = reduce_rows(sides, query, across)
    rest, picked = iter(results), across.logits.flip(0)
    p, q = (query.named(rest, query.ids is not None) for _ in sides)
    assert p.top_ids is not None
    assert q.top_ids is not None
    q_at_p_top = logprobs_of_picked(sides, 1, records, p.top_ids, picked)
    return PairStats(kl, p, q, q_at_p_top, logprobs_of_picked(sides, 0, records, q.top_ids, picked))


def _bits(ids: Tensor) -> Tensor:
    return ids.int().view(torch.float32)
