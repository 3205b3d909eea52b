"""Limits from a baseline's error, by the rule in verdict/noise.py.

Rounding moves all rows' logprobs by much the same amount. A row far beyond that is an *outlier*: a fault of
the baseline, or a token for which a mixture of experts chose another expert.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.logits.rows import Errors
from logitcheck.report.text import counted, number
from logitcheck.verdict.limits import PROFILES, USELESS_FLOOR, Limits
from logitcheck.verdict.noise import NOISE_FACTOR, against_floor, allowance, allowed_outliers

ENOUGH_ROWS = 16
MILD_OUTLIER = PROFILES["bfloat16"]  # a token that goes to another expert seldom changes more
_MOST_PER_TOKEN_KL = 1.0
# A float32 baseline may happen to match expected far better than other correct runs do, or bit for bit.
_LEAST_LIMITS = {"mean_kl": 1e-9, "median_kl": 1e-9, "max_kl": 1e-7, "logprob_gap": 1.5e-3}
# As multiples of the upper quartile's gap and of the KL's 90th percentile; dense models stay below both.
_OUTLYING_GAP, _OUTLYING_KL = 4.0, 50.0
_GAP_STEADINESS = 0.75  # a row's gap is itself a maximum over tokens, so the worst needs less headroom
_FEWEST_ROWS = 4
# If the baseline has fewer outliers, they may be its own faults, and excuse only mild ones.
_FEWEST_TRUSTED_OUTLIERS = 3


class BaselineLimits(NamedTuple):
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


def noise_limits(actual: Errors, baseline: Errors, given: Limits) -> BaselineLimits:
    factor, rows = given.get("noise_factor", NOISE_FACTOR), len(baseline.kl)
    if not rows:
        return BaselineLimits({}, factor, [])
    errors, floors, is_outlier = _as_kl(actual), _as_kl(baseline), outliers(baseline).numpy()
    mild, warnings = _per_row(MILD_OUTLIER), []
    if not floors[0].any():
        warnings.append(
            "The baseline equals expected, so it measures no noise and only float32 rounding passes. "
            "Use a trusted run that rounds differently."
        )
    is_gross = is_outlier & (floors > mild[:, None]).any(0)
    if 0 < is_gross.sum() < _FEWEST_TRUSTED_OUTLIERS:
        warnings.append(
            f"The baseline is far from expected in {counted(int(is_gross.sum()), 'row')} (KL up to "
            f"{number(floors[0].max())}), left out of the noise floor. Check that it is the same "
            "model on the same input."
        )
        floors[:, is_gross], is_outlier = np.median(floors, 1, keepdims=True), is_outlier & ~is_gross

    floors[1] *= _GAP_STEADINESS
    kl, gap = (
        against_floor(own, floor, factor, least=0.0, unit="kl", is_outlier=is_outlier)
        for own, floor in zip(errors, floors, strict=True)
    )
    limits = {"mean_kl": max(factor * kl.bulk_floor, _LEAST_LIMITS["mean_kl"])}
    if rows >= ENOUGH_ROWS:
        median = factor * allowance("median", rows, "kl") * baseline.statistics["median_kl"]
        limits["median_kl"] = max(median, _LEAST_LIMITS["median_kl"])
    # Whoever accepts a far baseline accepts its far rows too.
    most = _MOST_PER_TOKEN_KL * max(given.get("baseline_mean_kl", 0) / USELESS_FLOOR, 1), math.inf
    worst = np.clip(factor * np.array([kl.worst_floor, gap.worst_floor]), _per_row(_LEAST_LIMITS), most)

    allowed = allowed_outliers(int(is_outlier.sum()), factor, "kl")
    ceilings = np.minimum(factor * allowance("worst", rows, "kl") * floors.max(1), most)
    if "outlier_rows" in given:
        allowed, ceilings = given.outlier_rows, mild
    elif is_outlier.sum() < _FEWEST_TRUSTED_OUTLIERS:
        ceilings = np.minimum(ceilings, mild)
    is_excused = (errors > worst[:, None]).any(0)
    if 0 < is_excused.sum() <= allowed:
        worst = np.maximum(worst, ceilings)
    is_excused &= (errors <= worst[:, None]).all(0)
    # Excused rows raise the limit, and stay in the mean, so that the limit also serves without the baseline.
    limits["mean_kl"] += float(errors[0, is_excused].sum()) / rows
    limits |= {"max_kl": float(worst[0]), "logprob_gap": math.sqrt(worst[1])}
    return BaselineLimits(limits, factor, warnings, is_excused.nonzero()[0].tolist())


def limits_above(floor: Mapping[str, float], rows: int) -> dict[str, float]:
    """The same limits where only a trusted run's mean KL, max KL and logprob gap are known."""
    bulk, worst = (NOISE_FACTOR * allowance(statistic, rows, "kl") for statistic in ("bulk", "worst"))
    times = {"mean_kl": bulk, "max_kl": worst, "logprob_gap": math.sqrt(_GAP_STEADINESS * worst)}
    return {name: times[name] * value for name, value in floor.items()}


def _per_row(limits: Mapping[str, float]) -> np.ndarray:
    return np.array([limits["max_kl"], limits["logprob_gap"] ** 2])


def _as_kl(errors: Errors) -> np.ndarray:
    """Each row's KL and its squared gap, which grow alike with an error."""
    return np.stack([errors.kl.numpy(), errors.logprob_gap.numpy()]).astype(float) ** [[1], [2]]
