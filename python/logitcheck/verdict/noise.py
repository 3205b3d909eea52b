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

# The next two are ratios of distances.
_OUTLYING = 6.0  # of a row's error to the upper quartile; rounding alone stays below it
_WORST_ROW_HEADROOM = 2.0  # two maxima differ more than two means do
_ENOUGH_VALUES, _MOST_LUCK = 128, 4 / 3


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
) -> Reading:
    """`floors` are the trusted run's errors in the same rows, each taken as `least` or more.

    `values` is how many independent numbers the errors rest on; by default, one for each row.
    """
    power, floors = 2 if unit == "kl" else 1, np.maximum(floors, least)
    is_outlier = floors > _OUTLYING**power * _upper_quartile(floors)
    usual = floors[~is_outlier]
    typical, headroom = _bulk(usual, unit), _WORST_ROW_HEADROOM**power
    is_excused = errors > factor * headroom * usual.max()
    outliers = int(is_outlier.sum())
    if is_excused.sum() > (factor * outliers if outliers > 1 else outliers):
        is_excused[:] = False
    is_excused |= is_outlier & (errors > factor * typical)  # a row that is sensitive is so in every run
    is_excused &= errors <= factor * headroom * floors.max()
    counted = np.where(is_excused, typical, errors)
    luck = _MOST_LUCK if (values or len(errors)) < _ENOUGH_VALUES else 1
    is_wrong = counted > factor * np.maximum(floors, typical)
    return Reading(
        _bulk(counted, unit),
        luck * typical,
        float(counted.max()),
        headroom * usual.max(),
        is_wrong,
        is_excused,
    )


def rms(values: np.ndarray) -> float:
    return math.sqrt(values @ values / len(values))


def _bulk(errors: np.ndarray, unit: Unit) -> float:
    return float(errors.mean()) if unit == "kl" else rms(errors)


def _upper_quartile(values: np.ndarray) -> float:
    """Of fewer than four values it is the largest, since none of them can be told to be an outlier."""
    return float(np.sort(values)[3 * (len(values) - 1) // 4 if len(values) > 3 else -1])
