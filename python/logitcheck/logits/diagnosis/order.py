"""The rows are right but in the wrong places: shifted, with two axes swapped, or with sequences reordered."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from logitcheck.logits.bound import top_token_kl
from logitcheck.logits.diagnosis.evidence import Evidence, Finding
from logitcheck.logits.rows import TopTokens
from logitcheck.logits.sampling import spread
from logitcheck.report.text import counted, some_of

_LARGEST_SHIFT = 64
_MOST_SEQUENCES = 1024
_POSITIONS_MATCHED = 64
_MOST_LEFT_IN_LISTS = 0.02


def misplaced_rows(evidence: Evidence) -> Finding | None:
    """The plainest account comes first, since a shift and a swap of axes are also orders of some kind."""
    if not evidence.has_top_tokens:
        return None
    return _shift(evidence) or next(filter(None, _axes(evidence)), None) or _sequence_order(evidence)


def _shift(evidence: Evidence) -> Finding | None:
    """Actual at position t is expected at position t - n."""
    rows, layout, here = evidence.rows, evidence.layout, evidence.some_rows
    usable = rows.usable

    def pairs(by: int) -> tuple[Tensor, Tensor]:
        there = (here - by).clamp(0, len(usable) - 1)
        valid = (there == here - by) & (layout.sequence[there] == layout.sequence[here]) & usable[there]
        return here[valid], there[valid]

    def matches(by: int) -> int:
        mine, theirs = pairs(by)
        return int((rows.actual.top_ids[mine, :2] == rows.expected.top_ids[theirs, :2]).sum())

    reach = min(_LARGEST_SHIFT, max(layout.lengths) // 2)
    by = max(sorted(range(-reach, reach + 1), key=abs), key=matches)
    if by == 0:
        return None
    claim = (
        f"actual is {counted(abs(by), 'position')} {'late' if by > 0 else 'early'}: its position t is "
        f"expected's t {'-' if by > 0 else '+'} {abs(by)}"
    )
    return _tested(evidence, "shift", claim, *pairs(by), shift=by)


def _axes(evidence: Evidence) -> Iterator[Finding | None]:
    """Axes of unequal length can be swapped too, if the result is then reshaped."""
    shape = evidence.layout.shape
    rows = torch.arange(len(evidence.rows.counted))
    for first, second in combinations([axis for axis, size in enumerate(shape) if size > 1], 2):
        swapped = rows.view(shape).transpose(first, second).flatten()
        claim = f"actual has axes {first} and {second} of the rows {list(shape)} swapped"
        for source in (swapped, swapped.argsort()):
            yield _tested(evidence, "axis", claim, *_usable_pairs(evidence, source), axes=[first, second])


def _sequence_order(evidence: Evidence) -> Finding | None:
    lengths, noun = evidence.layout.lengths, "sequences"
    if len(lengths) == 1:  # such as each sequence's last logits, or context-parallel pieces
        lengths, noun = [1] * lengths[0], "rows"
    if len(set(lengths)) > 1 or not 1 < len(lengths) <= _MOST_SEQUENCES:
        return None
    rows = torch.arange(sum(lengths)).view(len(lengths), -1)
    matched = rows[:, spread(torch.arange(lengths[0]), _POSITIONS_MATCHED)]
    cost = _distances(evidence.rows.actual[matched], evidence.rows.expected[matched])
    cost.diagonal().sub_(1e-6)  # equal sequences stay where they are
    order = []
    for own in cost:
        order.append(int(own.argmin()))
        cost[:, order[-1]] = torch.inf
    if order == sorted(order):
        return None
    claim = f"actual holds expected's {noun} in the order [{some_of(list(map(str, order)), 16)}]"
    return _tested(
        evidence, "sequence_order", claim, *_usable_pairs(evidence, rows[order].flatten()), order=order
    )


def _distances(actual: TopTokens, expected: TopTokens) -> Tensor:
    """Between each sequence of one side and each of the other, by their two likeliest tokens."""
    width = min(2, actual.top_ids.shape[-1], expected.top_ids.shape[-1])
    ids = [side.top_ids[..., :width].flatten(1).double() for side in (actual, expected)]
    logprobs = [
        side.top_logprobs[..., :width].flatten(1).double().nan_to_num(0, 0, 0) for side in (actual, expected)
    ]
    return torch.cdist(ids[0], ids[1], p=0) + torch.cdist(logprobs[0], logprobs[1], p=1)


def _usable_pairs(evidence: Evidence, source: Tensor) -> tuple[Tensor, Tensor]:
    here = evidence.some_rows
    here = here[evidence.rows.usable[source[here]]]
    return here, source[here]


def _tested(
    evidence: Evidence, kind: str, claim: str, mine: Tensor, theirs: Tensor, **facts: Any
) -> Finding | None:
    """Test the claim that actual's rows `mine` are expected's rows `theirs`."""
    q = evidence.rows.actual[mine]
    before, after = (
        float(top_token_kl(p.top_ids, p.top_logprobs, q.top_ids, q.top_logprobs).mean())
        for p in (evidence.rows.expected[mine], evidence.rows.expected[theirs])
    )
    # Short lists that share no token bound the KL so loosely that a wrong order may seem to help.
    if evidence.setting.lists and after > max(
        _MOST_LEFT_IN_LISTS * before, evidence.chosen.limits.get("mean_kl", 0)
    ):
        return None
    return evidence.finding(kind, claim, before, after, on_top_tokens=True, **facts)
