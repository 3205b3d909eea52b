"""How far a tensor of the ranks is from the one-device step's, and how many times its noise that is."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.ops.native import operators
from logitcheck.replay.matching import RADIUS, middle, on_kernel_device, row_errors
from logitcheck.replay.noise import GRADIENT_HEADROOM, Score
from logitcheck.verdict.noise import against_floor, rms


class Deviation(NamedTuple):
    errors: np.ndarray  # relative, for each row
    values: int
    slope: float | None = None  # for a gradient, the multiple of expected's that fits it best

    @classmethod
    def of(cls, actual: Tensor, expected: Tensor, *, is_gradient: bool) -> "Deviation":
        errors = row_errors(actual, expected, pooled=is_gradient)
        return cls(errors, actual.numel(), slope_between(actual, expected) if is_gradient else None)

    @property
    def is_near(self) -> bool:
        """Whether it is the same quantity. Rows that have no gradient on either side say nothing."""
        informative = self.errors[self.errors != 0] if self.slope is not None else self.errors
        return not len(informative) or middle(informative) <= RADIUS

    def score(self, floors: np.ndarray, least: float, factor: float) -> Score:
        """A gradient gets headroom for the order of its sums. Its scale gets none, as order leaves it."""
        headroom = 1 if self.slope is None else GRADIENT_HEADROOM
        floors = np.where(np.isfinite(floors), floors, 0)  # an overflow excuses nothing
        measured = against_floor(self.errors / headroom, floors, factor, least=least, values=self.values)
        scale = 0 if self.slope is None else abs(self.slope - 1) / max(measured.bulk_floor, rms(floors))
        ratio = max(measured.ratio, scale) if np.isfinite(self.errors).all() else math.inf
        return Score(float(ratio), rms(self.errors), headroom * measured.bulk_floor, measured.is_wrong)


def slope_between(actual: Tensor, expected: Tensor) -> float:
    """By least squares. It is 1 if expected is all zeros, or if either is not finite."""
    actual = on_kernel_device(actual).detach().contiguous()
    expected = expected.detach().to(actual.device).contiguous()
    (gaps, squares), (_, doubled) = (_sums(one, expected) for one in (actual, expected))
    slope = (squares - gaps) / doubled if doubled else 1.0
    return slope if math.isfinite(slope) else 1.0


def squared_norm(tensor: Tensor) -> float:
    rows = on_kernel_device(tensor).detach().reshape(1, -1).contiguous()
    return _sums(rows, rows)[1] / 2


def _sums(one: Tensor, other: Tensor) -> list[float]:
    """Of the squared gaps, and of both sides' squares."""
    return operators.difference(one, other, True)[1].sum(0, dtype=torch.float64).tolist()
