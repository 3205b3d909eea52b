"""`rel_diff` for each token and each channel, so that no large value can outweigh the others.

Every function gives `[2, n]`: each slice's error as it stands, and the error of its *core*. That is what is
left without masks, without the slice's median, and with its outer tenths clamped.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.dumps.tensors.masks import mask_level
from logitcheck.checks.dumps.tensors.measure import Measurement, select
from logitcheck.ops.difference import difference
from logitcheck.replay.matching import middle, spread_places

# A wrong channel is wrong in every token, and to read all of them would take a transposed copy.
_TOKENS_FOR_CHANNELS = 64
_PROBED_COLUMNS, _PROBED_VALUES = 96, 4096
_CHUNK_ELEMENTS = 1 << 19
_QUANTILES = (0.1, 0.5, 0.9)
_MEDIAN_DEVIATION_OF_A_NORMAL = 0.674
# A slice with less energy than this many ordinary ones is its own core.
_OUTWEIGHED = 4.0
# A slice's own offset is a value like any other, and carries the noise of a bfloat16 model.
_OFFSET_NOISE = 0.03
_FEWEST_FOR_A_CORE = 16
# Values within so many steps of 0 have lost most of their digits, as small gradients do in float16.
_UNDERFLOW_STEPS = 32


class _Ordinary(NamedTuple):
    """The ordinary element of a pair of tensors."""

    centre: float
    spread: float
    rounding: float  # relative
    underflow: float
    mask_level: float


class Slices:
    """The tokens and channels of a measured pair."""

    def __init__(self, found: Measurement) -> None:
        self._found, self._ordinary = found, _ordinary(found)
        self.tokens = self._errors(*found.rows, found.row_sums)

    def channels(self, left_out: np.ndarray | None = None) -> np.ndarray:
        """Over a sample of the tokens that are not `left_out`."""
        kept = np.arange(self.tokens.shape[1]) if left_out is None else np.flatnonzero(~left_out)
        if not len(kept):
            return np.zeros((2, self._found.rows[0].shape[1]))
        chosen = kept[spread_places(len(kept), _TOKENS_FOR_CHANNELS)]
        x, y = (select(side, chosen).T.contiguous() for side in self._found.rows)
        errors = self._errors(x, y, _sums(x, y), with_cores_of_the_worst=True)
        # One token can hold most of a gradient's channel. Whether it is wrong is for the tokens to say.
        errors[0] = errors.min(0)
        return errors

    @np.errstate(all="ignore")
    def _errors(
        self, x: Tensor, y: Tensor, sums: np.ndarray, with_cores_of_the_worst: bool = False
    ) -> np.ndarray:
        (gaps, energies), width = sums.T, x.shape[1]
        # A narrow slice may lie near 0 by chance, so it is also measured against the typical one.
        share = min(max(4 / width, 0.01), 1)
        # Where one side has exact zeros, the other may have what float32 leaves of a cancellation.
        residue = 1e-10 * _typical(energies[gaps != energies])
        underflow = width * self._ordinary.underflow**2
        least = max(share * _typical(energies[energies > 0]), residue, underflow)
        errors = np.stack([np.nan_to_num(gaps / (energies + least), nan=0)] * 2)
        if self._found.finite_pairs < _FEWEST_FOR_A_CORE:
            return errors
        ordinary = 2 * width * np.square(self._ordinary.spread)
        wanted = energies > _OUTWEIGHED * ordinary
        if with_cores_of_the_worst:
            wanted |= errors[0] > _OUTWEIGHED * _typical(errors[0])
        places, step = np.flatnonzero(wanted & (gaps > 0)), max(_CHUNK_ELEMENTS // width, 1)
        for start in range(0, len(places), step):
            chunk = places[start : start + step]
            sides = select(x, chunk), select(y, chunk)
            errors[1, chunk] = self._core_errors(*sides, max(share * ordinary, underflow))
        return np.nan_to_num(errors, nan=0, posinf=2)

    def _core_errors(self, x: Tensor, y: Tensor, least: float) -> np.ndarray:
        """Overwrites `x` and `y`."""
        wide = torch.float64 if max(x.itemsize, y.itemsize) == 8 else torch.float32
        x, y = x.to(wide), y.to(wide)
        if self._ordinary.mask_level > -math.inf:
            masked = torch.maximum(x, y) <= self._ordinary.mask_level
            x.masked_fill_(masked, math.nan)
            y.masked_fill_(masked, math.nan)
        (x_low, centre, x_high), (y_low, _, y_high) = _quantiles(x), _quantiles(y)
        low = np.nan_to_num(np.fmin(x_low, y_low), nan=-math.inf)
        high = np.nan_to_num(np.fmax(x_high, y_high), nan=math.inf)
        centre = np.nan_to_num(centre, nan=self._ordinary.centre)
        lows, highs, centres = x.new_tensor(np.stack([low, high, centre]))[..., None]
        gaps, energies = _sums(*(side.clamp_(lows, highs).sub_(centres) for side in (x, y))).T
        noise = np.hypot(
            4 * self._ordinary.rounding * centre, _OFFSET_NOISE * (centre - self._ordinary.centre)
        )
        return gaps / (energies + least + x.shape[1] * np.square(noise))


def _sums(x: Tensor, y: Tensor) -> np.ndarray:
    sums = difference(x, y, token_axis=0).token_sums
    assert sums is not None
    return sums.numpy(force=True)


def _typical(values: np.ndarray) -> float:
    return middle(values) if len(values) else 0.0


def _quantiles(matrix: Tensor) -> np.ndarray:
    """Of each row's finite values among a few columns; NaN where there is none."""
    columns = torch.from_numpy(spread_places(matrix.shape[1], _PROBED_COLUMNS)).to(matrix.device)
    probe = matrix.index_select(1, columns).numpy(force=True)
    finite = np.isfinite(probe)
    ranks = np.outer(np.maximum(finite.sum(1) - 1, 0), _QUANTILES).round().astype(int)
    return np.take_along_axis(np.sort(np.where(finite, probe, math.nan)), ranks, 1).T.astype(float)


def _ordinary(found: Measurement) -> _Ordinary:
    x, y = (values[spread_places(len(values), _PROBED_VALUES)] for values in found.samples)
    level = mask_level(x)
    usable = np.isfinite(x) & np.isfinite(y) & (x > level)
    centre = _typical(x[usable])
    # Zeros would leave a sparse tensor without a scale, and so would a side that is constant.
    deviations = np.abs(np.stack([x, y])[:, usable & (x != 0) & (y != 0)] - centre)
    spread = _typical(deviations[deviations > 0]) / _MEDIAN_DEVIATION_OF_A_NORMAL
    formats = [torch.finfo(dtype) for dtype in found.dtypes if dtype.is_floating_point]
    underflow = _UNDERFLOW_STEPS * max((own.smallest_normal * own.eps for own in formats), default=0)
    return _Ordinary(centre, spread, found.rounding, underflow, level)
