"""Telling a weight that is only rounded from one that was converted wrongly."""

import math

import numpy as np
import torch
from torch import Tensor

from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.tensors.matching import row_errors
from logitcheck.report.text import number
from logitcheck.verdict.noise import NOISE_FACTOR, against_floor, rms

_SIGMAS = 5


def rounding_fault(ours: Tensor, theirs: Tensor, honest: np.ndarray) -> tuple[str, str] | None:
    """Its kind, and words. `honest` are each row's errors under a plain rounding to as many bits."""
    errors = row_errors(ours, theirs, pooled=True)
    reading = against_floor(errors, honest, NOISE_FACTOR, least=LEAST_FLOORS[torch.bfloat16])
    words = "values", f"is off by {number(rms(errors))}, where rounding gives {number(rms(honest))}"
    return _bias(ours, theirs) or (words if not reading.ratio <= NOISE_FACTOR else None)


def _bias(ours: Tensor, theirs: Tensor) -> tuple[str, str] | None:
    """Rounding neither scales nor shifts a weight, but for a little clipping of its largest values."""
    size = theirs.square().mean().sqrt()
    slope, shift = float((ours * theirs).mean() / size**2), float((ours - theirs).mean() / size)
    noise = float((ours - slope * theirs).std() / size)
    chance = _SIGMAS * noise / math.sqrt(ours.numel()) + 2 * LEAST_FLOORS[torch.bfloat16]
    if abs(slope - 1) > chance + 3 * noise**2:
        return "scaled", f"is {slope:.3g} times expected's, which rounding does not explain; check its scale"
    if abs(shift) > chance + noise / 4:
        return "values", f"is shifted by {shift:.2g} of its size; check its zero point and how it is rounded"
    return None


def rounded(rows: Tensor, bits: int, *, per_row: bool) -> Tensor:
    largest = rows.abs().amax(1, keepdim=True) if per_row else rows.abs().max()
    step = largest.clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return (rows / step).round() * step
