"""Real differences that `rel_diff`, being one quadratic average, is too small to show."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from logitcheck.checks.dumps.tensors.floor import Floor
from logitcheck.checks.dumps.tensors.masks import HIGHEST_MASK
from logitcheck.checks.dumps.tensors.measure import Measurement, Stats
from logitcheck.verdict.gate import Cause
from logitcheck.verdict.noise import NOISE_FACTOR
from logitcheck.verdict.notes import Note

# Fewer elements than this fit any pattern by chance.
_MIN_ELEMENTS = 16
# bfloat16 rounds a constant factor by at most 0.4%, so five times that is no rounding.
_MIN_SCALE_ERROR = 0.02
_MIN_SHARE_EXPLAINED = 0.75
# Unrelated values have a rel_diff of 1.
_UNRELATED = 0.25
# Without their offset, values keep less of their precision.
_CENTRED_HEADROOM = 20.0


def find_hidden_errors(found: Measurement, limit: float) -> Iterator[Note]:
    """For a pair whose `rel_diff` is within `limit`."""
    if _is_telling(found):
        yield from _unrelated_around_offset(found, limit)
        yield from _hidden_by_mask(found, limit)


def find_scale_error(found: Measurement, floor: Floor | None, names: tuple[str, ...]) -> Cause | None:
    """A factor that explains most of the error, or most of what the `floor` does not."""
    if not _is_telling(found):
        return None
    xx, yy = (_mean_square(side, found.finite_pairs) for side in (found.expected, found.actual))
    if not 0 < xx < math.inf:
        return None
    error = (yy - xx - found.diff.rel_diff * (xx + yy)) / (2 * xx)  # the least-squares factor, less 1
    least, unexplained = _MIN_SCALE_ERROR, found.diff.rel_diff
    if floor:
        # Most of the noise can be one factor, as in a gradient that one token dominates.
        least = max(least, floor.factor / NOISE_FACTOR * math.sqrt(2 * floor.typical))
        unexplained -= min(floor.found.diff.rel_diff, floor.factor * floor.typical)
    if not abs(error) > least or error * error * xx < _MIN_SHARE_EXPLAINED * unexplained * (xx + yy):
        return None
    # An unrelated side that is much smaller fits a factor near 0, which says nothing about it.
    if yy and (1 + error) ** 2 * xx < _MIN_SHARE_EXPLAINED * yy:
        return None
    # One massive activation can set that factor alone, so the typical element must show it too.
    x, y = found.samples
    usable = np.isfinite(x) & np.isfinite(y) & (x != 0)
    if not (usable.any() and (np.median(y[usable] / x[usable]) - 1) / error > 0.5):
        return None
    factor = 1 + error if yy else 0.0
    return Cause("scale", f"the {names[1]} is the {names[0]} times {factor:.4g}", {"scale": factor})


def _is_telling(found: Measurement) -> bool:
    return found.diff.num_different > 0 and found.finite_pairs >= _MIN_ELEMENTS


def _mean_square(stats: Stats, count: int) -> float:
    return stats.mean * stats.mean + stats.std * stats.std * (count - 1) / count


def _unrelated_around_offset(found: Measurement, limit: float) -> Iterator[Note]:
    x, y = found.expected, found.actual
    rounding = max(1e-3, *(torch.finfo(dtype).eps for dtype in found.dtypes if dtype.is_floating_point), 0)
    if not min(x.std, y.std) > rounding * abs(x.mean):
        return  # a side is constant but for rounding, and rounding is unrelated by nature
    count, shift = found.finite_pairs, y.mean - x.mean
    squared_gap = found.diff.rel_diff * (_mean_square(x, count) + _mean_square(y, count))
    spread = x.std * x.std + y.std * y.std
    if squared_gap - shift * shift > max(_UNRELATED, _CENTRED_HEADROOM * limit) * spread:
        centred = (squared_gap - shift * shift) / spread
        yield Note(
            "offset", f"without their shared offset of {x.mean:.4g}, the sides have rel_diff {centred:.2g}"
        )


def _hidden_by_mask(found: Measurement, limit: float) -> Iterator[Note]:
    lowest = found.expected.min, found.actual.min
    if max(lowest) > HIGHEST_MASK:
        return
    x, y = found.samples
    # A mask that was added to scores, not written over them, is only near its lowest value.
    masked = (x < lowest[0] / 2) & (y < lowest[1] / 2)
    rest = ~masked & np.isfinite(x) & np.isfinite(y)
    with np.errstate(all="ignore"):
        rel_diff = np.square(x[rest] - y[rest]).sum() / (np.square(x[rest]) + np.square(y[rest])).sum()
    if rel_diff > limit:
        yield Note("mask", f"without the mask value {lowest[0]:.4g}, the sides have rel_diff {rel_diff:.2g}")
