"""Limits from a baseline's error, which a few bad rows of the baseline cannot lift.

Rounding moves all rows' logprobs by much the same amount. A row far beyond that is an *outlier*: a fault of
the baseline, or a token for which a mixture of experts chose another expert. Outliers stay out of the noise
floor. They only earn the side under test about as many outliers of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.logits.rows import Errors
from logitcheck.report.text import counted, number
from logitcheck.verdict.limits import PROFILES, Limits

ENOUGH_ROWS, _MANY_ROWS = 16, 128
USELESS_FLOOR = 5e-2
MILD = PROFILES["bfloat16"]  # another expert seldom changes a row by more
_NOISE_FACTOR, _NOISE_FACTOR_ON_FEW_ROWS = 3.0, 4.0
# Two maxima over heavy-tailed noise differ far more than two means do.
_PER_TOKEN_HEADROOM = 4.0
# A baseline at expected's own precision repeats much of its rounding, which lowers the median most.
_MEDIAN_HEADROOM = 2.0
_MOST_PER_TOKEN_KL = 1.0
# A float32 baseline may happen to match expected far better than other correct runs do, or bit for bit.
_LEAST_LIMITS = {"mean_kl": 1e-9, "median_kl": 1e-9, "max_kl": 1e-7, "logprob_gap": 1.5e-3}
# As multiples of the upper quartile's gap and of the KL's 90th percentile; dense models stay below both.
_OUTLYING_GAP, _OUTLYING_KL = 4.0, 50.0
_FEWEST_ROWS = 4
_A_HABIT = 3  # fewer outliers than this may be faults, and excuse nothing gross


class Noise(NamedTuple):
    limits: dict[str, float]
    factor: float
    warnings: list[str]
    excused: Sequence[int] = ()  # the outliers of the side under test, for which the limits were raised


def outliers(errors: Errors) -> Tensor:
    kl, gap = errors.kl, errors.logprob_gap
    if len(kl) < _FEWEST_ROWS:
        return torch.zeros_like(kl, dtype=torch.bool)
    usual_gap = max(float(np.quantile(gap.numpy(), 0.75, method="lower")), _LEAST_LIMITS["logprob_gap"] / 12)
    usual_kl = float(np.quantile(kl.numpy(), 0.9, method="lower"))
    # Where most rows are nearly certain, their KL is tiny and an ordinary row's stands out. Its gap does not.
    return (gap > _OUTLYING_GAP * usual_gap) | (
        (gap > _OUTLYING_GAP / 2 * usual_gap) & (kl > _OUTLYING_KL * usual_kl)
    )


def noise_limits(actual: Errors, baseline: Errors, given: Limits) -> Noise:
    rows = len(baseline.kl)
    factor = given.get("noise_factor", _NOISE_FACTOR if rows >= _MANY_ROWS else _NOISE_FACTOR_ON_FEW_ROWS)
    # Whoever accepts a far baseline accepts its far rows too.
    most_kl = _MOST_PER_TOKEN_KL * max(given.get("baseline_mean_kl", 0) / USELESS_FLOOR, 1)
    is_outlier = outliers(baseline)
    limits = _times(baseline[~is_outlier] if is_outlier.any() else baseline, factor, most_kl)
    if not (is_outlier.any() or given.outlier_rows):
        return Noise(limits, factor, [])

    flips, warnings = baseline[is_outlier], []
    is_gross = (flips.kl > MILD["max_kl"]) | (flips.logprob_gap > MILD["logprob_gap"])
    if 0 < (gross := int(is_gross.sum())) < _A_HABIT:
        warnings.append(
            f"The baseline is far from expected in {counted(gross, 'row')} (KL up to "
            f"{number(float(flips.kl.max()))}), left out of the noise floor. Check that it is the same "
            "model on the same input."
        )
        flips = flips[~is_gross]
    allowed, ceilings = len(flips.kl) * (factor if len(flips.kl) > 1 else 1), _times(flips, factor, most_kl)
    if "outlier_rows" in given:
        allowed, ceilings = given.outlier_rows, dict(MILD)
    elif len(flips.kl) < _A_HABIT:
        ceilings = {name: min(ceilings[name], most) for name, most in MILD.items()}
    is_far = (actual.kl > limits["max_kl"]) | (actual.logprob_gap > limits["logprob_gap"])
    if not 0 < int(is_far.sum()) <= allowed:
        return Noise(limits, factor, warnings)
    limits |= {name: max(limits[name], ceilings[name]) for name in ("max_kl", "logprob_gap")}
    is_far &= (actual.kl <= limits["max_kl"]) & (actual.logprob_gap <= limits["logprob_gap"])
    if excused := is_far.nonzero()[:, 0].tolist():
        limits["mean_kl"] += float(actual.kl[is_far].sum()) / rows
        warnings.append(
            f"Actual has {counted(len(excused), 'row')} far above the rounding noise, and the baseline "
            f"{len(flips.kl)}, as when a mixture of experts routes a token otherwise. A fault in so few "
            "rows would pass."
        )
    return Noise(limits, factor, warnings, excused)


def _times(floor: Errors, factor: float, most_kl: float) -> dict[str, float]:
    found = floor.statistics
    limits = {
        "mean_kl": factor * found["mean_kl"],
        "max_kl": min(factor * _PER_TOKEN_HEADROOM * found["max_kl"], most_kl),
        "logprob_gap": factor * found["logprob_gap"],
    }
    if len(floor.kl) >= ENOUGH_ROWS:
        limits["median_kl"] = factor * _MEDIAN_HEADROOM * found["median_kl"]
    return {name: max(limit, _LEAST_LIMITS[name]) for name, limit in limits.items()}
