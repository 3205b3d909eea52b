"""The rows are out of step, or only some of them are wrong."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from logitcheck.checks.bound import top_token_kl
from logitcheck.checks.diagnosis.evidence import MOST_LEFT, NEGLIGIBLE_KL, Evidence, Finding
from logitcheck.report.text import counted, number
from logitcheck.verdict.gate import Cause

_LARGEST_SHIFT = 64
_CONTRAST = 10.0  # how much worse than the other rows a faulty region must be
_MEDIAN_CONTRAST = 4.0
_STARK_CONTRAST = 50.0  # where the other rows fail too
_FEW_ROWS = 0.05
_STEP_WINDOW = 4  # positions on each side of a step
_DENSE = 0.8  # the share of a stretch's rows that must be faulty
_LISTED = 3
_ROWS_IN_EVIDENCE = 32


def shift(evidence: Evidence) -> Finding | None:
    """Actual at position t is expected at position t - n."""
    rows, layout, usable = evidence.rows, evidence.layout, evidence.rows.usable
    expected, actual, here = rows.expected, rows.actual, evidence.some_rows

    def pairs(by: int) -> tuple[Tensor, Tensor]:
        there = (here - by).clamp(0, len(usable) - 1)
        valid = (there == here - by) & (layout.sequence[there] == layout.sequence[here]) & usable[there]
        return here[valid], there[valid]

    def matches(by: int) -> int:
        mine, theirs = pairs(by)
        return int((actual.top_ids[mine, :2] == expected.top_ids[theirs, :2]).sum())

    def kl(mine: Tensor, theirs: Tensor) -> float:
        p, q = expected[theirs], actual[mine]
        return float(top_token_kl(p.top_ids, p.top_logprobs, q.top_ids, q.top_logprobs).mean())

    reach = min(_LARGEST_SHIFT, max(layout.lengths) // 2)
    by = max(sorted(range(-reach, reach + 1), key=abs), key=matches)
    if by == 0:
        return None
    mine, theirs = pairs(by)
    claim = (
        f"actual is {counted(abs(by), 'position')} {'late' if by > 0 else 'early'}: its position t is "
        f"expected's t {'-' if by > 0 else '+'} {abs(by)}"
    )
    return evidence.finding("shift", claim, kl(mine, mine), kl(mine, theirs), on_top_tokens=True, shift=by)


def localized(evidence: Evidence) -> Cause | None:
    """Some region holds the error, and the other rows pass or are far better."""
    measured = evidence.usable.errors.kl.double()
    kl = measured + NEGLIGIBLE_KL
    for regions in (_sequences, _positions, _few_rows, _stretches):
        for description, inside in regions(evidence, kl):
            bad, good = kl[inside], kl[~inside]
            # The median keeps one bad row from being blamed on its whole sequence.
            if bad.mean() < _CONTRAST * good.mean() or bad.median() < _MEDIAN_CONTRAST * good.median():
                continue
            if evidence.would_pass(~inside):
                verb, rest = "is confined to", "which pass"
            elif bad.mean() > _STARK_CONTRAST * good.mean() and good.sum() < MOST_LEFT * kl.sum():
                verb, rest = "is mostly in", "which fail too"
            else:
                continue
            there, elsewhere = (float(measured[rows].mean()) for rows in (inside, ~inside))
            return Cause(
                "localized",
                f"the error {verb} {description}: mean KL is {number(there)} there and {number(elsewhere)} "
                f"in the other {counted(len(good), 'row')}, {rest}.",
                {"rows": evidence.usable_rows[inside][:_ROWS_IN_EVIDENCE].tolist(), "row_count": len(bad)}
                | {"kl_inside": there, "kl_outside": elsewhere, "other_rows": len(good)},
            )
    return None


def _sequences(evidence: Evidence, kl: Tensor) -> Iterator[tuple[str, Tensor]]:
    ids, group = evidence.layout.sequence[evidence.usable_rows].unique(return_inverse=True)
    means = group.bincount(kl) / group.bincount()
    if (faulty := _above_widest_gap(means, len(ids) // 2)) is not None:
        labels = [evidence.layout.sequence_label(int(i)) for i in ids[faulty[:_LISTED]]]
        yield _listed(labels, len(faulty), f"of {len(ids)} sequences"), torch.isin(group, faulty)


def _positions(evidence: Evidence, kl: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The error steps up, or down, at one position."""
    position = evidence.layout.position[evidence.usable_rows]
    ids, group = position.unique(return_inverse=True)
    if len(ids) < 2 * _STEP_WINDOW:
        return
    level = (group.bincount(kl) / group.bincount()).log()
    # The best fit of two levels: least squares picks the split with the largest score.
    count = torch.arange(1, len(ids))
    score = (level - level.mean()).cumsum(0)[:-1].square() / (count * (len(ids) - count))
    split = int(score.argmax()) + 1
    step = level[split : split + _STEP_WINDOW].mean() - level[max(split - _STEP_WINDOW, 0) : split].mean()
    if step < -math.log(_CONTRAST):
        end = int(ids[split])
        yield "position 0" if end == 1 else f"the positions before {end}", position < end
    # Most bugs in attention spare the first few positions, which says nothing about where they are.
    if step <= 0 or split < _STEP_WINDOW:
        return
    # An error that builds up begins before the middle of its rise, where it leaves the early level.
    early = level[: max(split // 2, _STEP_WINDOW)]
    while split > len(early) and level[split - 1] > early.max() + math.log(1.5):
        split -= 1
    if step > math.log(_CONTRAST) or split >= max(len(early) + _STEP_WINDOW, len(ids) // 4):
        yield f"position {int(ids[split])} and all after it", position >= ids[split]


def _few_rows(evidence: Evidence, kl: Tensor) -> Iterator[tuple[str, Tensor]]:
    faulty = _above_widest_gap(kl, min(max(int(_FEW_ROWS * len(kl)), 1), len(kl) - 1))
    if faulty is None:
        return
    rows = evidence.usable_rows[faulty]
    positions = evidence.layout.position[rows].unique()
    if len(rows) > 1 and len(positions) == 1:
        description = f"position {int(positions[0])} of {len(rows)} sequences"
    else:
        description = _listed([evidence.layout.label(int(row)) for row in rows[:_LISTED]], len(rows), "rows")
    yield description, torch.zeros_like(kl, dtype=torch.bool).index_fill(0, faulty, True)


def _stretches(evidence: Evidence, kl: Tensor) -> Iterator[tuple[str, Tensor]]:
    """One run of positions in each faulty sequence, such as the end of the only long one."""
    faulty = _above_widest_gap(kl, len(kl) // 2)
    if faulty is None:
        return
    layout, rows = evidence.layout, evidence.usable_rows
    sequences, counts = layout.sequence[rows[faulty]].unique_consecutive(return_counts=True)
    lasts, firsts = faulty[counts.cumsum(0) - 1], faulty[counts.cumsum(0) - counts]
    if not (counts >= _DENSE * (lasts - firsts + 1)).all() or len(faulty) < _STEP_WINDOW * len(sequences):
        return
    labels = [
        f"positions {int(layout.position[rows[first]])} to {int(layout.position[rows[last]])}"
        + (f" of {layout.sequence_label(int(sequence))}" if len(layout.lengths) > 1 else "")
        for sequence, first, last in zip(sequences[:_LISTED], firsts, lasts, strict=False)
    ]
    inside = torch.zeros_like(kl, dtype=torch.bool).index_fill(0, faulty, True)
    yield _listed(labels, len(sequences), "stretches"), inside


def _above_widest_gap(values: Tensor, most: int) -> Tensor | None:
    """The indices of up to `most` of the largest values, if they stand clear of all the others."""
    if most < 1:
        return None
    largest, order = values.topk(most + 1)
    ratios = largest[:-1] / largest[1:]
    count = int(ratios.argmax()) + 1
    return order[:count].sort().values if ratios[count - 1] > _CONTRAST / 2 else None


def _listed(labels: list[str], count: int, noun: str) -> str:
    if count == 1:
        return labels[0]
    return f"{count} {noun} ({'; '.join(labels)}{'; ...' if count > len(labels) else ''})"
