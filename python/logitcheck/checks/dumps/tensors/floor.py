"""A noise floor: how far a trusted run lies from expected, token by token and channel by channel.

`verdict.noise` has the rule. It takes distances, and a `rel_diff` is half the square of one.
"""

import math
from typing import NamedTuple

import numpy as np

from logitcheck.checks.dumps.tensors.measure import Measurement
from logitcheck.checks.dumps.tensors.slices import Slices
from logitcheck.verdict.noise import Reading, against_floor

# Unrelated values have a rel_diff of 1. No usable floor allows a token more than this.
UNRELATED = 0.25
# A trusted run that is further off than this is not just rounding.
WILD = 0.05

# The core of a nearly constant slice is only rounding, so its floor is never less.
_LEAST_FOR_A_CORE = 1e-3


class Allowance(NamedTuple):
    """One view of the slices against its limits, all as `rel_diff`."""

    errors: np.ndarray
    each: np.ndarray | float
    mean: float
    most_mean: float


class Floor:
    """`found` is the trusted run measured against expected. No `rel_diff` of it counts as below `least`."""

    def __init__(self, found: Measurement, factor: float, least: float) -> None:
        self.found, self.factor, self._least = found, factor, least
        slices = Slices(found)
        self.tokens = slices.tokens
        self.typical = rel_diff_of(self._read(self.tokens[0], self.tokens[0], least).bulk_floor)
        self._wild = max(WILD, factor**2 * self.typical)
        self.channels = slices.channels(self.tokens[0] > self._wild)

    @property
    def limit(self) -> float:
        """On the mean token's `rel_diff`."""
        return self.factor**2 * self.typical

    def allowances(self, errors: np.ndarray, *, of_channels: bool) -> list[Allowance]:
        """For the slices and for their cores.

        The rule lets any few outliers pass. Here one must be in the same slice as the trusted run's.
        """
        views, own = [], self.channels if of_channels else self.tokens
        for is_core, least in enumerate((self._least, _LEAST_FOR_A_CORE)):
            reading, floors = self._read(errors[is_core], own[is_core], least), own[is_core]
            sensitive = np.where(floors > (UNRELATED if is_core else self._wild), 0, floors)
            each = self.factor**2 * np.maximum(rel_diff_of(reading.worst_floor), sensitive)
            if self.typical <= WILD:
                each = np.minimum(each, 2 * UNRELATED if is_core or of_channels else UNRELATED)
            mean, most = rel_diff_of(reading.bulk), rel_diff_of(self.factor * reading.bulk_floor)
            views.append(Allowance(errors[is_core], each, mean, most))
        return views

    def excused_integers(self, judged: Measurement) -> int:
        """How many of those that differ are no more than rounding moves in the trusted run."""
        errors, floors = (
            (own.rows[0].double() != own.rows[1].double()).flatten().numpy(force=True).astype(float)
            for own in (judged, self.found)
        )
        return int(self._read(errors, floors, self._least).is_excused.sum())

    def _read(self, errors: np.ndarray, floors: np.ndarray, least: float) -> Reading:
        distances = np.sqrt(2 * errors), np.sqrt(2 * floors)
        return against_floor(
            *distances, self.factor, least=distance_of(least), values=self.found.finite_pairs
        )


def distance_of(rel_diff: float) -> float:
    return math.sqrt(2 * rel_diff)


def rel_diff_of(distance: float) -> float:
    return float(distance * distance / 2)
