"""The error depends on the position: it starts at one, or grows from nothing."""

from torch import Tensor

from logitcheck.logits.diagnosis.evidence import NEGLIGIBLE_KL, Evidence
from logitcheck.logits.diagnosis.places import CONTRAST, steps
from logitcheck.report.text import number
from logitcheck.verdict.gate import Cause

_FEWEST_POSITIONS, _FEWEST_EARLY_ROWS = 16, 6
_MOST_SEQUENCES = 0.7
# The gap in the first eighth and in the next, as shares of that in the second half. A wrong rotary base stays
# below both. Other bugs in attention also spare the first positions, but reach half their size within a few.
_EARLY_SHARE, _NEXT_SHARE = 0.3, 0.62
_FIRST_SHARE = 0.03
_KL_GROWTH = 3.0
_WORST_ROWS, _LEFT_WITHOUT_THEM = 0.1, 0.1


def position(evidence: Evidence) -> Cause | None:
    return _onset(evidence) or _growth(evidence)


def _onset(evidence: Evidence) -> Cause | None:
    kl = evidence.usable.errors.kl.double() + NEGLIGIBLE_KL
    start = next((start for start, is_rise in steps(evidence, kl) if is_rise), None)
    if start is None:
        return None
    late = evidence.position >= start
    before, after = float(kl[~late].mean()), float(kl[late].mean())
    # Position 0 may have a spike of noise.
    calm = ~late & (evidence.position > 0)
    if after < CONTRAST / 2 * kl[calm].mean() or not evidence.holds_the_error(late):
        return None
    if not evidence.gap[late].median() > evidence.gap[calm].quantile(0.9):
        return None
    sequences = evidence.sequence[late]
    worse = sequences.bincount(kl[late]) > 2 * kl[~late].median() * sequences.bincount()
    if worse.sum() < _MOST_SEQUENCES * len(sequences.unique()):
        return None
    message = (
        f"the error starts at position {start}: mean KL is {number(before)} before it and {number(after)} "
        "from there on. Look for an attention window, a chunk size, a rotary limit or a cache of that "
        "length."
    )
    return Cause("position", message, {"position": start, "kl_before": before, "kl_after": after})


def _growth(evidence: Evidence) -> Cause | None:
    # Counted from each sequence's first row, so that left padding plays no part.
    first = evidence.position.new_zeros(len(evidence.layout.lengths))
    first.scatter_reduce_(0, evidence.sequence, evidence.position, "amin", include_self=False)
    place = evidence.position - first[evidence.sequence]
    length = int(place.max()) + 1
    early, late = (place > 0) & (place <= length // 8), place >= length // 2
    if length < _FEWEST_POSITIONS or early.sum() < _FEWEST_EARLY_ROWS:
        return None
    # Noise grows with the position too, beside a fault in a few rows.
    kl = evidence.usable.errors.kl[late].double()
    if kl[kl <= kl.quantile(1 - _WORST_ROWS)].sum() < _LEFT_WITHOUT_THEM * kl.sum():
        return None
    final = _excess_gap(evidence, late)
    # An error in half of the rows, wherever they are, makes any median jump.
    if evidence.gap[late].quantile(0.25) < _EARLY_SHARE * final:
        return None
    following = (place > length // 8) & (place <= length // 4)
    if not (
        _excess_gap(evidence, early) < _EARLY_SHARE * final
        and _excess_gap(evidence, following) < _NEXT_SHARE * final
    ):
        return None
    if _excess_gap(evidence, following) < _EARLY_SHARE * _excess_gap(evidence, early):  # a spike, and no rise
        return None
    if (start := evidence.position == 0).any() and not _is_rounding(evidence, start, final):
        return None
    before, after = (float(evidence.usable.errors.kl[rows].double().mean()) for rows in (early, late))
    if not after > _KL_GROWTH * before:
        return None
    message = (
        f"the error grows with the position: mean KL is {number(before)} at the first {length // 8} after "
        f"the start and {number(after)} from {length // 2} on. Look at the rotary base and scaling, and the "
        "position ids."
    )
    return Cause(
        "position",
        message,
        {"early_positions": length // 8, "late_from": length // 2, "kl_before": before, "kl_after": after},
    )


def _excess_gap(evidence: Evidence, rows: Tensor) -> float:
    """The typical gap in these rows beyond the baseline's, as independent errors add in squares."""
    baseline = evidence.usable.baseline
    floor = 0.0 if baseline is None else float(baseline.logprob_gap[rows].median())
    return max(float(evidence.gap[rows].median()) ** 2 - floor**2, 0) ** 0.5


def _is_rounding(evidence: Evidence, start: Tensor, final: float) -> bool:
    """Position 0 attends to nothing else, so no fault in positions can reach it."""
    gap, baseline = float(evidence.gap[start].median()), evidence.usable.baseline
    if baseline is not None:
        return gap <= max(_FIRST_SHARE * final, 2 * float(baseline.logprob_gap[start].median()))
    is_float32 = set(evidence.setting.dtypes.values()) == {"float32"}
    return gap <= (_FIRST_SHARE * final if is_float32 else evidence.chosen.limits.get("logprob_gap", final))
