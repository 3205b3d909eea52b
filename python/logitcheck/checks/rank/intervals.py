"""95% intervals for a mean over tokens whose errors go together within a sequence."""

import math
from collections.abc import Sequence

import numpy as np

FEWEST_SEQUENCES = 4

_STRETCHES = 8
# Student's 97.5% quantile as a series in 1 / degrees of freedom; within 0.2% from 3 degrees on.
_T_SERIES = (1.959964, 2.372271, 2.822499, 2.555850, 1.589534)


def independent_groups(lengths: Sequence[int]) -> np.ndarray:
    """Where each group of tokens starts: at every sequence, or at long stretches if those are too few."""
    if len(lengths) >= FEWEST_SEQUENCES:
        return np.cumsum([0, *lengths[:-1]])
    return np.unique(np.arange(_STRETCHES) * sum(lengths) // _STRETCHES)


def margin(values: np.ndarray, starts: np.ndarray) -> float:
    """Half the interval's width, from how the groups' sums scatter about the mean."""
    groups = len(starts)
    if groups < FEWEST_SEQUENCES or not np.isfinite(values).all():
        return math.inf
    sums, sizes = np.add.reduceat(values, starts, dtype=np.float64), np.diff([*starts, len(values)])
    # A group that is much of the text pulls the mean to itself, which hides its own scatter.
    residuals = (sums - sizes * sums.sum() / len(values)) / np.sqrt(1 - sizes / len(values))
    quantile = sum(term / (groups - 1) ** power for power, term in enumerate(_T_SERIES))
    return quantile * math.sqrt(np.square(residuals).sum()) / len(values)


def positive_interval(values: np.ndarray, starts: np.ndarray) -> tuple[float, float]:
    """Symmetric in the logarithm, since KL is never negative and has a long upper tail."""
    mean, half = float(values.mean(dtype=np.float64)), margin(values, starts)
    if half == 0:
        return mean, mean
    factor = math.exp(half / mean) if half < 700 * mean else math.inf
    return (mean / factor, mean * factor) if factor < math.inf else (0.0, math.inf)


def differ(first: np.ndarray, second: np.ndarray, starts: np.ndarray) -> bool:
    """Paired on the same tokens, which is far sharper than asking whether two intervals overlap."""
    if (broken := [not np.isfinite(values).all() for values in (first, second)]) != [False, False]:
        return broken[0] != broken[1]
    change = first - second
    return abs(float(change.mean(dtype=np.float64))) > margin(change, starts)
