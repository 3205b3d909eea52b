"""Telling a weight that is only rounded from one that was converted wrongly."""

import math

import torch
from torch import Tensor

from logitcheck.replay.matching import row_errors, spread_places
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.report.text import counted, number
from logitcheck.verdict.noise import NOISE_FACTOR, against_floor, rms

_SIGMAS = 5
_LEAST = LEAST_FLOORS[torch.bfloat16]
_MOST_ALONG = 2  # times the whole error of a plain rounding
_OFF_THE_LEVEL, _MOST_LEVELS, _SAMPLED_BLOCKS = 0.1, 256, 256
ALIKE = 0.75  # the cosine of a row and its rounding to two bits is larger
SMALLEST_BLOCK = 32  # of weights that share a scale


def rounding_fault(ours: Tensor, theirs: Tensor, plain: Tensor) -> tuple[str, str] | None:
    """Its kind, and words. `plain` is a plain rounding of `theirs` to as many bits."""
    errors, honest = (row_errors(one, theirs, pooled=True) for one in (ours, plain))
    if words := _bias(ours, theirs):
        return words
    if not against_floor(errors, honest, NOISE_FACTOR, least=_LEAST).ratio <= NOISE_FACTOR:
        return "values", f"is off by {number(rms(errors))}, where rounding gives {number(rms(honest))}"
    return _scaled_lines(ours, theirs, plain, "row") or _scaled_lines(ours.T, theirs.T, plain.T, "column")


def _scaled_lines(ours: Tensor, theirs: Tensor, plain: Tensor, unit: str) -> tuple[str, str] | None:
    """A rounding error points anywhere, so little of it lies along the line that was rounded."""
    sizes, honest = theirs.norm(dim=1).clamp(min=1e-30), (plain - theirs).norm(dim=1)
    along = ((ours - theirs) * theirs).sum(1) / sizes
    usual = sizes * float((honest / sizes).median().clamp(min=_LEAST))
    wrong = (along.abs() > _MOST_ALONG * honest.maximum(usual).maximum(honest.median())).nonzero().flatten()
    if not len(wrong):
        return None
    factor = 1 + float(along[wrong[0]] / sizes[wrong[0]])
    return (
        "rows",
        f"has {counted(len(wrong), unit)} of the wrong size, the first {factor:.2g} times expected's",
    )


def _bias(ours: Tensor, theirs: Tensor) -> tuple[str, str] | None:
    """Rounding neither scales nor shifts a weight, but for a little clipping of its largest values."""
    size = theirs.square().mean().sqrt()
    slope, shift = float((ours * theirs).mean() / size**2), float((ours - theirs).mean() / size)
    noise = float((ours - slope * theirs).std() / size)
    chance = _SIGMAS * noise / math.sqrt(ours.numel()) + 2 * _LEAST
    if abs(slope - 1) > chance + 3 * noise**2:
        return "scaled", f"is {slope:.3g} times expected's, which rounding does not explain; check its scale"
    if abs(shift) > chance + noise / 4:
        return "values", f"is shifted by {shift:.2g} of its size; check its zero point and how it is rounded"
    return None


def rounded(rows: Tensor, bits: int, *, per_row: bool) -> Tensor:
    largest = rows.abs().amax(1, keepdim=True) if per_row else rows.abs().max()
    step = largest.clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return (rows / step).round() * step


def rounded_alike(ours: Tensor, theirs: Tensor) -> Tensor | None:
    """If the matrix `ours` is like `theirs` but lies on evenly spaced levels: `theirs` in steps as large."""
    if not _has_levels(ours) or _has_levels(theirs):
        return None
    if not (ours * theirs).sum() > ALIKE * ours.norm() * theirs.norm():
        return None
    steps = _steps(ours.unflatten(1, (-1, SMALLEST_BLOCK)).sort().values.diff())
    # A block of one value shows no step, so it gets the largest in its row, or the usual one.
    steps = steps.where(steps > 0, steps.amax(1, keepdim=True))
    steps = steps.where(steps > 0, steps[steps > 0].median())
    return ((theirs.unflatten(1, (-1, SMALLEST_BLOCK)) / steps).round() * steps).flatten(1)


def _has_levels(matrix: Tensor) -> bool:
    """In most blocks of its rows, the values lie whole steps apart."""
    if matrix.shape[1] % SMALLEST_BLOCK:
        return False
    blocks = matrix.unflatten(1, (-1, SMALLEST_BLOCK))
    rows, columns = divmod(spread_places(blocks.shape[:2].numel(), _SAMPLED_BLOCKS), blocks.shape[1])
    gaps = blocks[rows, columns].sort().values.diff()
    gaps = gaps[gaps.any(1)]
    counts = gaps / _steps(gaps)
    is_even = ((counts - counts.round()).abs() < _OFF_THE_LEVEL).all(1) & (counts.sum(1) < _MOST_LEVELS)
    return 2 * int(is_even.sum()) > len(gaps)


def _steps(gaps: Tensor) -> Tensor:
    """The least gap between two values of each block, or 0 if it has only one value."""
    return gaps.where(gaps > 0, math.inf).amin(-1, keepdim=True).nan_to_num(posinf=0)
