"""The one rule for noise, for logits, activations, gradients and dumps.

Each row's error is set beside the errors of a trusted run: one at the same precision, on the same values. The
bulk may be `noise_factor` times as large as that run's, and the outliers about as many.

The error of a row of logits is its KL. That of any other row is its distance, relative to its size.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

NOISE_FACTOR = 3.0

Unit = Literal["distance", "kl"]  # a KL grows with the square of a distance
_POWERS = {"distance": 1, "kl": 2}

# The next three are ratios of distances.
_OUTLYING = 6.0  # of a row's error to the upper quartile; rounding alone stays below it
_WORST_ROW_HEADROOM = 2.0  # two maxima differ more than two means do
# A trusted run at expected's own precision repeats much of its rounding, which lowers the median most.
_MEDIAN_HEADROOM = math.sqrt(2)
# Below so many values, chance can make the trusted run look better than it is, so more is allowed.
_ENOUGH_VALUES, _MOST_LUCK, _LUCK_POWER = 128, 4 / 3, 0.25


class Reading(NamedTuple):
    """Errors against a noise floor. They agree if `ratio` is at most the `noise_factor`."""

    bulk: float  # the mean KL, or the root mean square distance, without the excused rows
    bulk_floor: float  # with the allowance for few values
    worst: float
    worst_floor: float  # with its headroom
    is_wrong: np.ndarray  # for each row: it is beyond the factor, and not excused
    is_excused: np.ndarray  # for each row: it is an outlier, and the trusted run has as many

    @property
    def ratio(self) -> float:
        return max(self.bulk / self.bulk_floor, self.worst / self.worst_floor)


def against_floor(
    errors: np.ndarray,
    floors: np.ndarray,
    factor: float,
    *,
    least: float,
    unit: Unit = "distance",
    values: int | None = None,
    is_outlier: np.ndarray | None = None,
) -> Reading:
    """`floors` are the trusted run's errors in the same rows, each taken as `least` or more.

    `values` is how many independent numbers the errors rest on; by default, one for each row.
    `is_outlier` marks the trusted run's outliers, for a caller who has a steadier measure of them.
    """
    floors, values = np.maximum(floors, least), values or len(errors)
    if is_outlier is None:
        is_outlier = floors > _OUTLYING ** _POWERS[unit] * _upper_quartile(floors)
    usual = floors[~is_outlier]
    typical, headroom = _bulk(usual, unit), allowance("worst", values, unit)
    is_excused = errors > factor * headroom * usual.max()
    if is_excused.sum() > allowed_outliers(int(is_outlier.sum()), factor, unit):
        is_excused[:] = False
    is_excused |= is_outlier & (errors > factor * typical)  # a row that is sensitive is so in every run
    is_excused &= errors <= factor * headroom * floors.max()
    counted = np.where(is_excused, typical, errors)
    is_wrong = counted > factor * np.maximum(floors, typical)
    return Reading(
        _bulk(counted, unit),
        allowance("bulk", values, unit) * typical,
        float(counted.max()),
        headroom * usual.max(),
        is_wrong,
        is_excused,
    )


def allowance(statistic: Literal["bulk", "median", "worst"], values: int, unit: Unit) -> float:
    """How many times the trusted run's statistic is still noise, before `noise_factor` is applied."""
    headroom = {"bulk": 1.0, "median": _MEDIAN_HEADROOM, "worst": _WORST_ROW_HEADROOM}[statistic]
    if unit == "kl":  # a row's KL rests on its few likely tokens, and a distance on all of the row
        return headroom**2 * max(_ENOUGH_VALUES / values, 1) ** _LUCK_POWER
    return headroom * (_MOST_LUCK if statistic == "bulk" and values < _ENOUGH_VALUES else 1)


def allowed_outliers(trusted: int, factor: float, unit: Unit) -> float:
    """How many outliers a run may have, if the trusted run has `trusted` of them."""
    return factor * trusted if trusted > 1 or unit == "kl" else trusted


def rms(values: np.ndarray) -> float:
    return math.sqrt(values @ values / len(values))


def _bulk(errors: np.ndarray, unit: Unit) -> float:
    return float(errors.mean()) if unit == "kl" else rms(errors)


def _upper_quartile(values: np.ndarray) -> float:
    """Of fewer than four values it is the largest, since none of them can be told to be an outlier."""
    return float(np.sort(values)[3 * (len(values) - 1) // 4 if len(values) > 3 else -1])
