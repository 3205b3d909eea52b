"""What a verdict adds when a side is a bare list of logprobs, as a server gives them."""

import math
from collections.abc import Iterator

from logitcheck.logits.gates import ChosenLimits
from logitcheck.logits.rows import Errors, Rows
from logitcheck.report.text import counted
from logitcheck.verdict.coverage import blank_row_gaps
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.noise import allowance

_ENOUGH_TARGETS = 16
_TYPICAL_GAP = 1 / 8  # of the largest that a profile allows
_LEAST_GAP = 2e-4


def blank_rows(rows: Rows) -> int:
    return 0 if rows.is_blank is None else int(rows.is_blank.sum())


def missing_row_gaps(rows: Rows, limits: Limits) -> list[str]:
    return blank_row_gaps(blank_rows(rows), int(rows.counted.sum()), limits)


def omissions(rows: Rows) -> Iterator[str]:
    if blank := blank_rows(rows):
        yield f"The figures leave out {counted(blank, 'row')} for which a side has no logprobs."
    if lost := 0 if rows.left_out is None else int(rows.left_out.sum()):
        yield f"The lists had {counted(lost, 'token')} with no value or no certain id, now left out."


def target_gates(usable: Rows, chosen: ChosenLimits, limits: Limits) -> list[Gate]:
    """An unlikely target adds nothing to the KL bound, and the limit on the largest gap is wide."""
    gap, floor = (_mean_target_gap(errors) for errors in (usable.errors, usable.baseline))
    limit = limits.get("mean_target_gap")
    if gap is None:
        if limit is not None and len(usable.counted) >= _ENOUGH_TARGETS:
            raise ValueError(
                f"mean_target_gap needs a list with the logprobs of {_ENOUGH_TARGETS} or more targets"
            )
        return []
    derived = [] if chosen.profile is None else [_TYPICAL_GAP * chosen.limits.get("logprob_gap", math.inf)]
    if floor is not None and chosen.noise_factor is not None:
        # The factor is one on the KL, which grows as the square of a gap.
        times = chosen.noise_factor * allowance("median", len(usable.counted), "kl")
        derived.append(max(math.sqrt(times) * floor, _LEAST_GAP))
    limit = min(derived, default=math.inf) if limit is None else limit
    return [Gate("mean_target_gap", gap, limit)] if limit < math.inf else []


def _mean_target_gap(errors: Errors | None) -> float | None:
    if errors is None or errors.target_gap is None or (~errors.target_gap.isnan()).sum() < _ENOUGH_TARGETS:
        return None
    return float(errors.target_gap.double().nanmean())
