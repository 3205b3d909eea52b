"""The figures for two tensors of one shape: one pass of the kernel, and a sample for percentiles."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from logitcheck.ops.difference import Moments, difference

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
    token_sums: np.ndarray | None
    """For each token, the sum of squared gaps and the sum of both sides' squares."""

    def per_token_rel_diff(self) -> list[float] | None:
        if self.token_sums is None:
            return None
        with np.errstate(invalid="ignore"):
            return (self.token_sums[:, 0] / (self.token_sums[:, 1] + _TOKEN_EPSILON)).tolist()


def measure(expected: Tensor, actual: Tensor, token_axis: int | None = None) -> Measurement:
    x, y = as_real(expected, actual)
    found = difference(x, y, token_axis)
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
        max_diff_coord=list(found.worst_place),
        num_different=found.unequal + found.non_finite_mismatches,
        num_non_finite_mismatches=found.non_finite_mismatches,
    )
    token_sums = None if found.token_sums is None else found.token_sums.cpu().numpy()
    stats = _stats(found.x, samples[0]), _stats(found.y, samples[1])
    at_max = (x[found.worst_place].item() + 0, y[found.worst_place].item() + 0) if x.numel() else (0.0, 0.0)
    dtypes = expected.dtype, actual.dtype
    return Measurement(diff, *stats, at_max, dtypes, found.finite_pairs, samples, token_sums)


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
        bits = flat.view(getattr(torch, f"int{8 * flat.itemsize}"))  # older torch cannot index uint16
        flat = bits.index_select(0, _sample_places(len(flat)).to(flat.device)).view(flat.dtype)
    return flat.cpu().double().numpy()


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.dtype.itemsize == 1:
        tensor = tensor.bfloat16()
    return tensor.contiguous()


@lru_cache(maxsize=8)
def _sample_places(count: int) -> Tensor:
    """One element drawn from each of equal stretches: a fixed stride could see a single column."""
    edges = np.arange(SAMPLE_SIZE + 1) * count // SAMPLE_SIZE
    return torch.from_numpy(np.random.default_rng(0).integers(edges[:-1], edges[1:]))


def _percentiles(values: np.ndarray) -> dict[int, float]:
    finite = values[np.isfinite(values)]
    found = 2 * np.percentile(finite / 2 if len(finite) else 0, PERCENTILES)  # halved, so no step overflows
    return dict(zip(PERCENTILES, found.tolist(), strict=True))


def _stats(moments: Moments, values: np.ndarray) -> Stats:
    return Stats(
        *(moments.mean, moments.abs_mean, moments.std, moments.min, moments.max),
        _percentiles(values),
        *(moments.nan, moments.posinf, moments.neginf),
    )
