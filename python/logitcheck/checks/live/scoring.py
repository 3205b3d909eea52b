"""Each point's error as a multiple of its rounding noise."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from logitcheck.checks.live.precision import LEAST_FLOORS, Precision
from logitcheck.checks.live.trace.following import Point
from logitcheck.checks.live.trace.places import Site
from logitcheck.checks.live.trace.recording import Stage
from logitcheck.checks.live.trace.twin import Floors
from logitcheck.replay.tensors.matching import RADIUS, middle

# A rotary angle is a position times a float32 frequency, so its rounding grows with the position.
_FLOAT32_FLOOR = min(LEAST_FLOORS.values())
_POSITIONS_PER_FLOOR = 64
# The worst row of noise varies more than its mean does.
_WORST_ROW_HEADROOM = 2
# A fused backward pass recomputes what autograd keeps, so its rounding does not cancel as the twin's does.
_GRADIENT_HEADROOM = 2
_TIE_WIDTH = 32  # in least floors
_ENOUGH_ROWS = 8


class Score(NamedTuple):
    ratio: float
    error: float  # relative: the root mean square over the tokens
    floor: float
    is_wrong: np.ndarray  # for each token
    has_flips: bool = False  # tokens were left out, because rounding may have routed them elsewhere


@dataclass(frozen=True)
class Noise:
    """`blurred` sites depend on weights whose own rounding the reference does not share, and cannot fail."""

    precision: Precision
    limit: float
    stages: Sequence[Stage]
    positions: np.ndarray
    tie_floor: float
    floors: Floors
    blurred: Set[Site]

    def score(self, point: Point, since: int = 0) -> Score:
        """`since` is the order of the last record at which actual was put right."""
        assert point.record is not None
        assert point.errors is not None
        tokens = self.stages[point.step].tokens[-len(point.errors) :]
        errors = point.errors
        least = np.maximum(self.precision.floor_of(point.maker.module), float32_floor(self.positions[tokens]))
        least = least * _GRADIENT_HEADROOM if point.site.is_gradient else least
        twins = [self.floors[leaf.site] for leaf in point.record.leaves if leaf.site in self.floors]
        twin = np.maximum.reduce(twins) if twins else np.zeros(len(self.positions))
        is_noise = point.site.edge == "weight" and twin.max() > RADIUS  # as the gradient of a key's bias is
        if (point.site in self.blurred or is_noise) and np.isfinite(errors).all():
            return Score(0.0, rms(errors), math.inf, np.zeros(len(errors), bool))

        is_tied = self._is_tied(point, since)
        floors = twin[tokens] * (_GRADIENT_HEADROOM if point.site.is_gradient else 1)
        if is_tied is not None:
            floors = np.where(is_tied, np.minimum(floors, self.limit * middle(floors)), floors)
        # In units of the least floor, which differs between tokens.
        sizes, floors = errors / least, np.maximum(floors / least, 1)
        typical = rms(floors)
        if len(tokens) < _ENOUGH_ROWS and is_tied is None and twin.any():
            typical = max(typical, rms(twin[twin > 0]) / least.max())
        is_wrong = sizes > self.limit * np.maximum(floors, typical)
        flips = is_wrong & np.isfinite(errors) & (False if is_tied is None else is_tied)
        has_flips = 0 < int(flips.sum()) <= max(len(tokens) // 2, _ENOUGH_ROWS - 1)
        if has_flips:
            sizes, errors, is_wrong = np.where(flips, 0, sizes), np.where(flips, 0, errors), is_wrong & ~flips
        ratio = max(rms(sizes) / typical, sizes.max() / max(floors.max(), typical) / _WORST_ROW_HEADROOM)
        return Score(float(ratio), rms(errors), typical * rms(least), is_wrong, has_flips)

    def allows(self, point: Point) -> bool:
        return self.score(point).ratio <= self.limit

    def _is_tied(self, point: Point, since: int) -> np.ndarray | None:
        """The tokens at which a selection that the point may depend on was nearly tied."""
        assert point.record is not None
        selections = [
            (order, margins)
            for order, margins in self.stages[point.step].margins
            if order <= point.record.order
        ]
        if not selections or point.site.edge == "weight":
            return None
        earliest = 0 if point.site.is_gradient else min(since, selections[-1][0])
        margins = np.minimum.reduce([margins for order, margins in selections if order >= earliest])
        return is_tie(margins, self.tie_floor)


def is_tie(margins: np.ndarray, floor: float) -> np.ndarray:
    return margins <= _TIE_WIDTH * floor


def float32_floor(positions: np.ndarray) -> np.ndarray:
    return _FLOAT32_FLOOR * (1 + positions / _POSITIONS_PER_FLOOR)


def rms(values: np.ndarray) -> float:
    return math.sqrt(values @ values / len(values))
