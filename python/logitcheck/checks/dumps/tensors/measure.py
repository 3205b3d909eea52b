"""The figures for two tensors of one shape: one pass of the kernel, and a sample for percentiles."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.dumps.tensors.folding import Folding
from logitcheck.ops.difference import Moments, difference
from logitcheck.replay.matching import spread_places

PERCENTILES = (1, 5, 50, 95, 99)
# Ranks within half a percentile, and too few elements for torch to wake its threads.
SAMPLE_SIZE = 1 << 15

_TOKEN_EPSILON = 1e-10


@dataclass(frozen=True)
class Stats:
    """One side. Everything but the counts is over its finite elements."""

    mean: float
    abs_mean: float
    std: float
    min: float
    max: float
    percentiles: dict[int, float]
    num_nan: int
    num_posinf: int
    num_neginf: int


@dataclass
class Diff:
    """Elements that hold the same non-finite value on both sides are left out of these figures.

    Any other non-finite element makes the first three NaN, and `max_diff_coord` points at the first such.
    """

    rel_diff: float
    max_abs_diff: float
    mean_abs_diff: float
    abs_diff_percentiles: dict[int, float]
    percentiles_exact: bool
    max_diff_coord: list[int]
    num_different: int
    num_non_finite_mismatches: int


@dataclass(frozen=True)
class Measurement:
    diff: Diff
    expected: Stats
    actual: Stats
    at_max: tuple[float, float]
    """Both values at `diff.max_diff_coord`. Pairs here are expected's, then actual's."""
    dtypes: tuple[torch.dtype, torch.dtype]
    finite_pairs: int
    samples: tuple[np.ndarray, np.ndarray]
    """The same elements of each side, as float64: all of a small tensor, else `SAMPLE_SIZE` of them."""
    rows: tuple[Tensor, Tensor]
    """Each side as a matrix, with a row for each token."""
    row_sums: np.ndarray
    """For each row, the sum of squared gaps and the sum of both sides' squares."""
    folding: Folding

    @property
    def is_of_integers(self) -> bool:
        """On either side: ids stay ids where the other side keeps them as floats."""
        return not all(dtype.is_floating_point or dtype.is_complex for dtype in self.dtypes)

    @property
    def rounding(self) -> float:
        """The relative step of the less precise side, which may be stored wider than it was computed."""
        steps = [
            torch.finfo(dtype).eps for dtype in self.dtypes if dtype.is_floating_point or dtype.is_complex
        ]
        fitting = (fitting_dtype(own[spread_places(len(own), 256)]) for own in self.samples)
        return max(*steps, *(torch.finfo(dtype).eps for dtype in fitting))

    def per_token_rel_diff(self) -> list[float] | None:
        """For each index of the token axis, over the whole batch."""
        if (axis := self.folding.token_axis) is None or not len(self.row_sums):
            return None
        sums = np.moveaxis(self.row_sums.reshape(*self.folding.leading, 2), self.folding.order.index(axis), 0)
        gaps, squares = sums.reshape(len(sums), -1, 2).sum(1).T
        with np.errstate(invalid="ignore"):
            return (gaps / (squares + _TOKEN_EPSILON)).tolist()


def measure(expected: Tensor, actual: Tensor, token_axis: int | None = None) -> Measurement:
    x, y = as_real(expected, actual)
    if x.shape != y.shape:
        raise ValueError(f"expected has shape {list(expected.shape)}, but actual {list(actual.shape)}")
    folding = Folding(x.shape, token_axis)
    rows = folding.fold(x), folding.fold(y)
    found = difference(*rows, token_axis=0)
    place = folding.place(*found.worst_place) if x.numel() else ()
    samples = sample(x), sample(y)
    mismatched = found.non_finite_mismatches > 0
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(samples[1] - samples[0])
    diff = Diff(
        rel_diff=math.nan if mismatched else found.rel_diff,
        max_abs_diff=math.nan if mismatched else found.max_gap,
        mean_abs_diff=math.nan if mismatched else found.mean_gap,
        abs_diff_percentiles=_percentiles(gaps),
        percentiles_exact=x.numel() <= SAMPLE_SIZE,
        max_diff_coord=list(place),
        num_different=found.unequal + found.non_finite_mismatches,
        num_non_finite_mismatches=found.non_finite_mismatches,
    )
    sums = np.zeros((0, 2)) if found.token_sums is None else found.token_sums.numpy(force=True)
    stats = _stats(found.x, samples[0]), _stats(found.y, samples[1])
    at_max = (x[place].item() + 0, y[place].item() + 0) if x.numel() else (0.0, 0.0)
    dtypes = expected.dtype, actual.dtype
    return Measurement(diff, *stats, at_max, dtypes, found.finite_pairs, samples, rows, sums, folding)


def describe_tensor(tensor: Tensor) -> Stats:
    return measure(tensor, tensor).expected


def as_real(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Both in a dtype that the kernel reads, without loss. Complex values gain a last axis of size 2."""
    if not (x.is_complex() or y.is_complex()):
        return _widened(x), _widened(y)
    x, y = (
        torch.view_as_real(side) if side.is_complex() else torch.stack([side, torch.zeros_like(side)], -1)
        for side in (x, y)
    )
    return _widened(x), _widened(y)


def sample(tensor: Tensor) -> np.ndarray:
    flat = tensor.reshape(-1)
    if len(flat) > SAMPLE_SIZE:
        flat = select(flat, spread_places(len(flat), SAMPLE_SIZE))
    return flat.cpu().double().numpy()


def select(tensor: Tensor, places: np.ndarray) -> Tensor:
    """A copy of these indices of the first axis."""
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))  # older torch cannot index uint16
    return bits.index_select(0, torch.from_numpy(places).to(tensor.device)).view(tensor.dtype)


def fitting_dtype(values: np.ndarray) -> torch.dtype:
    """The 16-bit dtype that holds these float64 values exactly, if one does."""
    finite = torch.from_numpy(values).nan_to_num(0, 0, 0)
    fitting = (own for own in (torch.bfloat16, torch.float16) if torch.equal(finite.to(own).double(), finite))
    return next(fitting, torch.float64)


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.dtype.itemsize == 1:
        tensor = tensor.bfloat16()
    return tensor.contiguous()


def _percentiles(values: np.ndarray) -> dict[int, float]:
    """As `np.percentile` gives them, which takes several times as long as sorting does."""
    halves = np.sort(values[np.isfinite(values)]) / 2  # so no step overflows
    if not len(halves):
        return dict.fromkeys(PERCENTILES, 0.0)
    places = np.array(PERCENTILES) / 100 * (len(halves) - 1)
    found = 2 * np.interp(places, np.arange(len(halves)), halves)
    return dict(zip(PERCENTILES, found.tolist(), strict=True))


def _stats(moments: Moments, values: np.ndarray) -> Stats:
    return Stats(
        *(moments.mean, moments.abs_mean, moments.std, moments.min, moments.max),
        _percentiles(values),
        *(moments.nan, moments.posinf, moments.neginf),
    )
