"""Tokens that rounding sent to other experts. They are known from the indices that both runs recorded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from logitcheck.replay.tensors.floor import Floor

_MOST_REROUTED = 0.1  # of the baseline's tokens; more than that is no accident of rounding
_TOKEN_AXES = (0,), (0, 1), (0, 2)  # packed; batch and sequence; the same with heads between them


class Rerouted(NamedTuple):
    """For each token, whether that run has chosen otherwise than expected, in any layer so far."""

    actual: np.ndarray
    baseline: np.ndarray

    def along(self, shape: Sequence[int], token_axis: int | None = None) -> "Rerouted | None":
        """For each row of a tensor with these leading axes; None if its rows are not these tokens."""
        for axes in _TOKEN_AXES:
            sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
            if math.prod(sizes) == len(self.actual) and token_axis in (None, *axes):
                return Rerouted(*(np.broadcast_to(own.reshape(sizes), shape).ravel() for own in self))
        return None


def other_choices(actual: Tensor, expected: Tensor, token_axis: int | None) -> np.ndarray:
    """The tokens whose indices differ in more than their order."""
    if actual.ndim < 2 or token_axis == actual.ndim - 1:
        actual, expected = actual[..., None], expected[..., None]
    ours, theirs = (side.double().sort().values for side in (actual, expected))
    return (ours != theirs).any(-1).flatten().numpy(force=True)


def excused_rows(errors: np.ndarray, floor: Floor, rerouted: Rerouted) -> tuple[np.ndarray, int]:
    """The rerouted rows that are far off, and how many may be. The baseline shows how far, and how many."""
    theirs = floor.errors[:, rerouted.baseline & (floor.errors[0] > floor.far)]
    count = theirs.shape[1] if theirs.shape[1] <= _MOST_REROUTED * errors.shape[1] else 0
    most = np.maximum(floor.factor**2 * theirs.max(1, initial=0, keepdims=True), floor.tokens.each)
    rows = rerouted.actual & (errors > floor.tokens.each).any(0) & (errors <= most).all(0)
    allowed = int(floor.factor * count)
    return rows & (rows.sum() <= allowed), allowed
