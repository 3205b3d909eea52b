"""Real differences that `rel_diff`, being one quadratic average, is too small to show."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from logitcheck.tensors.measure import Measurement, Stats
from logitcheck.verdict.notes import Note

# Fewer elements than this fit any pattern by chance.
_MIN_ELEMENTS = 16
# bfloat16 rounds a constant factor by at most 0.4%, so five times that is no rounding.
_MIN_SCALE_ERROR = 0.02
_MIN_SHARE_EXPLAINED = 0.75
# Unrelated values have a rel_diff of 1.
_UNRELATED = 0.25
# Masks are -1e4 (-9984 in bfloat16) or lower.
_MASK_LEVEL = -9000.0


def find_blind_spots(found: Measurement, limit: float, names: tuple[str, str]) -> Iterator[Note]:
    """For a tensor whose `rel_diff` passed. `limit` is what the rest of a masked tensor must meet."""
    if found.diff.num_different == 0 or found.finite_pairs < _MIN_ELEMENTS:
        return
    yield from _scale_error(found, names)
    yield from _unrelated_around_offset(found)
    yield from _hidden_by_mask(found, limit)


def find_wrong_tokens(found: Measurement) -> Iterator[Note]:
    """A few unrelated rows among thousands. Padding looks the same, so this is only ever a warning."""
    if found.token_sums is None or not len(found.token_sums) or found.diff.num_different == 0:
        return
    gaps, energies = found.token_sums.T
    wrong = np.flatnonzero((gaps > _UNRELATED * energies) & (energies > 0.1 * energies.mean()))
    if len(wrong) and found.finite_pairs >= _MIN_ELEMENTS * len(gaps):
        first = wrong[0]
        yield Note(
            "wrong_tokens",
            f"{len(wrong):,} of {len(gaps):,} tokens differ far more than the average shows; "
            f"the first is token {first}, with rel_diff {gaps[first] / energies[first]:.2g}",
        )


def _mean_square(stats: Stats, count: int) -> float:
    return stats.mean * stats.mean + stats.std * stats.std * (count - 1) / count


def _scale_error(found: Measurement, names: tuple[str, str]) -> Iterator[Note]:
    xx, yy = (_mean_square(side, found.finite_pairs) for side in (found.expected, found.actual))
    squared_gap = found.diff.rel_diff * (xx + yy)
    if not 0 < xx < math.inf:
        return
    error = (yy - xx - squared_gap) / (2 * xx)  # the least-squares factor, less 1
    if abs(error) <= _MIN_SCALE_ERROR or error * error * xx < _MIN_SHARE_EXPLAINED * squared_gap:
        return
    # One massive activation can set that factor alone, so the typical element must show it too.
    x, y = found.samples
    usable = np.isfinite(x) & np.isfinite(y) & (x != 0)
    if usable.any() and (np.median(y[usable] / x[usable]) - 1) / error > 0.5:
        yield Note("scale", f"the {names[1]} is the {names[0]} times {1 + error:.4g}")


def _unrelated_around_offset(found: Measurement) -> Iterator[Note]:
    x, y = found.expected, found.actual
    rounding = max(1e-3, *(torch.finfo(dtype).eps for dtype in found.dtypes if dtype.is_floating_point), 0)
    if not min(x.std, y.std) > rounding * abs(x.mean):
        return  # a side is constant but for rounding, and rounding is unrelated by nature
    count, shift = found.finite_pairs, y.mean - x.mean
    squared_gap = found.diff.rel_diff * (_mean_square(x, count) + _mean_square(y, count))
    spread = x.std * x.std + y.std * y.std
    if squared_gap - shift * shift > _UNRELATED * spread:
        centred = (squared_gap - shift * shift) / spread
        yield Note(
            "offset", f"without their shared offset of {x.mean:.4g}, the sides have rel_diff {centred:.2g}"
        )


def _hidden_by_mask(found: Measurement, limit: float) -> Iterator[Note]:
    lowest = found.expected.min, found.actual.min
    if max(lowest) > _MASK_LEVEL:
        return
    x, y = found.samples
    # A mask that was added to scores, not written over them, is only near its lowest value.
    masked = (x < lowest[0] / 2) & (y < lowest[1] / 2)
    rest = ~masked & np.isfinite(x) & np.isfinite(y)
    with np.errstate(all="ignore"):
        rel_diff = np.square(x[rest] - y[rest]).sum() / (np.square(x[rest]) + np.square(y[rest])).sum()
    if rel_diff > limit:
        yield Note("mask", f"without the mask value {lowest[0]:.4g}, the sides have rel_diff {rel_diff:.2g}")
