"""Only some of the rows are wrong."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from logitcheck.logits.diagnosis.evidence import MOST_LEFT, NEGLIGIBLE_KL, Evidence
from logitcheck.logits.noise import MILD_OUTLIER
from logitcheck.report.text import counted, number
from logitcheck.verdict.gate import Cause

CONTRAST = 10.0  # how much worse than the other rows a faulty region must be
_MEDIAN_CONTRAST = 4.0
_STARK_CONTRAST = 50.0  # where the other rows fail too
_FEW_ROWS = 0.05
_STEP_WINDOW = 4  # positions on each side of a step
_DENSE = 0.8  # the share of a stretch's rows that must be faulty
_LISTED = 3
_ROWS_IN_EVIDENCE = 32


def localized(evidence: Evidence) -> Cause | None:
    """Some region holds the error, and the other rows pass or are far better."""
    measured = evidence.usable.errors.kl.double()
    kl = measured + NEGLIGIBLE_KL
    for regions in (_sequences, _positions, _few_rows, _stretches):
        for description, inside in regions(evidence, kl):
            bad, good = kl[inside], kl[~inside]
            # The median keeps one bad row from being blamed on its whole sequence.
            if bad.mean() < CONTRAST * good.mean() or bad.median() < _MEDIAN_CONTRAST * good.median():
                continue
            if evidence.would_pass(~inside):
                verb, rest = "is confined to", "which pass"
            elif (
                regions is _few_rows
                and evidence.usable.baseline is not None
                and bad.max() < MILD_OUTLIER["max_kl"]
            ):
                continue  # a fault in all rows also tips a router or two
            elif bad.mean() > _STARK_CONTRAST * good.mean() and good.sum() < MOST_LEFT * kl.sum():
                verb, rest = "is mostly in", "which fail too"
            else:
                continue
            there, elsewhere = (float(measured[rows].mean()) for rows in (inside, ~inside))
            error = "the error in the listed tokens" if evidence.setting.lists - {"baseline"} else "the error"
            return Cause(
                "localized",
                f"{error} {verb} {description}: mean KL is {number(there)} there and {number(elsewhere)} "
                f"in the other {counted(len(good), 'row')}, {rest}.",
                {"rows": evidence.usable_rows[inside][:_ROWS_IN_EVIDENCE].tolist(), "row_count": len(bad)}
                | {"kl_inside": there, "kl_outside": elsewhere, "other_rows": len(good)},
            )
    return None


def _sequences(evidence: Evidence, kl: Tensor) -> Iterator[tuple[str, Tensor]]:
    ids, group = evidence.sequence.unique(return_inverse=True)
    means = group.bincount(kl) / group.bincount()
    if (faulty := _above_widest_gap(means, len(ids) - 1)) is not None:
        # A fault in all sequences may hardly show in a predictable one.
        others = means.index_fill(0, faulty, 0).max()
        if len(faulty) > len(ids) / 2 and means[faulty].median() < _STARK_CONTRAST * others:
            return
        labels = [evidence.layout.sequence_label(int(i)) for i in ids[faulty[:_LISTED]]]
        yield _listed(labels, len(faulty), f"of {len(ids)} sequences"), torch.isin(group, faulty)


def _positions(evidence: Evidence, kl: Tensor) -> Iterator[tuple[str, Tensor]]:
    for start, is_rise in steps(evidence, kl):
        if is_rise:
            yield f"position {start} and all after it", evidence.position >= start
        else:
            yield "position 0" if start == 1 else f"the positions before {start}", evidence.position < start


def steps(evidence: Evidence, kl: Tensor) -> Iterator[tuple[int, bool]]:
    """The position at which the error steps up or down, if it does, and whether up."""
    ids, group = evidence.position.unique(return_inverse=True)
    if len(ids) < 2 * _STEP_WINDOW:
        return
    level = (group.bincount(kl) / group.bincount()).log()
    # The best fit of two levels: least squares picks the split with the largest score.
    count = torch.arange(1, len(ids))
    score = (level - level.mean()).cumsum(0)[:-1].square() / (count * (len(ids) - count))
    split = int(score.argmax()) + 1
    step = level[split : split + _STEP_WINDOW].mean() - level[max(split - _STEP_WINDOW, 0) : split].mean()
    if step < -math.log(CONTRAST) and split <= len(ids) - _STEP_WINDOW:
        yield int(ids[split]), False
    # Most bugs in attention spare the first few positions, which says nothing about where they are.
    if step <= 0 or split < _STEP_WINDOW:
        return
    # An error that builds up begins before the middle of its rise, where it leaves the early level.
    early = level[: max(split // 2, _STEP_WINDOW)]
    while split > len(early) and level[split - 1] > early.max() + math.log(1.5):
        split -= 1
    if split < 2 * _STEP_WINDOW and not evidence.would_pass(group < split):
        return  # the first tokens of a text have little context, and show little of any fault
    if step > math.log(CONTRAST) or split >= max(len(early) + _STEP_WINDOW, len(ids) // 4):
        yield int(ids[split]), True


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
    return order[:count].sort().values if ratios[count - 1] > CONTRAST / 2 else None


def _listed(labels: list[str], count: int, noun: str) -> str:
    if count == 1:
        return labels[0]
    return f"{count} {noun} ({'; '.join(labels)}{'; ...' if count > len(labels) else ''})"
