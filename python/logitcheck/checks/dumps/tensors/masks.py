"""Telling a finite mask from values that are merely very negative."""

import math

import numpy as np

# Masks are -1e4 (-9984 in bfloat16) or lower.
HIGHEST_MASK = -9000.0

_SAME_VALUE = 1e-3  # a mask that was added to scores is only near one value
_FEWEST_UNMASKED = 8


def mask_level(sample: np.ndarray) -> float:
    """The values at or below this are masks; -inf if there are none."""
    low = sample[np.isfinite(sample) & (sample <= HIGHEST_MASK)] / 2  # halved, so no sum overflows
    if not len(low) or np.count_nonzero(sample > HIGHEST_MASK) < _FEWEST_UNMASKED:
        return -math.inf
    half = float(np.median(low))
    return half if np.median(np.abs(low - half)) < _SAME_VALUE * -half else -math.inf
