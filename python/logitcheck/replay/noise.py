"""Each point's error as a multiple of its rounding noise."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from logitcheck.replay.baseline import Floors
from logitcheck.replay.matching import RADIUS
from logitcheck.replay.points import Point
from logitcheck.replay.precision import LEAST_FLOORS, Precision
from logitcheck.traces.recording import Site
from logitcheck.verdict.noise import against_floor, rms

# A rotary angle is a position times a float32 frequency, so its rounding grows with the position.
_FLOAT32_FLOOR = min(LEAST_FLOORS.values())
_POSITIONS_PER_FLOOR = 64
# A fused backward pass recomputes what autograd keeps, so its rounding cancels less than the baseline's.
GRADIENT_HEADROOM = 2
_ENOUGH_ROWS = 8


class Score(NamedTuple):
    ratio: float
    error: float  # relative: the root mean square over the rows
    floor: float  # infinite where this run cannot judge the point
    is_wrong: np.ndarray  # for each row
    # Makes shares of the tensor's size of the error and floor. A pooled row's size includes the mean row's.
    unit: float = 1.0

    @property
    def shares(self) -> tuple[float, float]:
        """The error and the floor, as a report gives them."""
        return self.unit * self.error, self.unit * self.floor


@dataclass(frozen=True)
class Noise:
    precision: Precision
    limit: float  # on the ratio
    positions: Sequence[np.ndarray]  # for each step, those of its tokens
    # For each step, the higher floors of actual's sites that a quantised or 16-bit module's rounding reaches.
    raised: Sequence[Mapping[Site, float | np.ndarray]]
    floors: Floors = field(default_factory=dict)
    assumed: Mapping[Site, float] = field(default_factory=dict)  # for a point that has no floor of its own
    jitter: Floors = field(default_factory=dict)  # actual's own rounding, where that had to be measured
    _exact_scores: dict[tuple[Any, ...], Score] = field(default_factory=dict, init=False)

    @cached_property
    def pooled(self) -> dict[Site, float]:
        """Each site's floor over all steps."""
        by_site = defaultdict(list)
        for (_, site), floors in self.floors.items():
            by_site[site].append(floors)
        return {site: rms(np.concatenate(floors)) for site, floors in by_site.items()}

    def score(self, point: Point) -> Score:
        assert point.errors is not None
        if self.floors or self.jitter or self.raised[point.step] or np.count_nonzero(point.errors):
            return self._score(point)
        # Most tensors of two float32 models are equal, and their scores differ in nothing but these.
        site = point.site
        kind = point.kind, point.is_per_token, site.edge, site.is_gradient
        key = point.step, point.shape, kind, self.assumed.get(site)
        if key not in self._exact_scores:
            self._exact_scores[key] = self._score(point)
        return self._exact_scores[key]

    def _score(self, point: Point) -> Score:
        assert point.errors is not None
        errors, positions = point.errors, self.positions[point.step]
        if point.kind == "indices":
            return Score(math.inf if errors.any() else 0.0, rms(errors), 0.0, errors > 0)
        sites = point.counterpart.link.sites if point.counterpart else ()
        own: Any = self.precision.least_floor
        for site in sites if self.raised[point.step] else ():
            own = np.maximum(own, self.raised[point.step].get(site, 0))
        if (measured := self.floors.get(point.key)) is None:
            measured = np.full(len(errors), self.assumed.get(point.site, 0.0))
        is_noise = point.site.edge == "weight" and measured.max() > RADIUS  # as a key's bias's gradient is
        if (is_noise or (own.max() if isinstance(own, np.ndarray) else own) == math.inf) and np.isfinite(
            errors
        ).all():
            return Score(0.0, rms(errors), math.inf, np.zeros(len(errors), bool))

        headroom = GRADIENT_HEADROOM if point.site.is_gradient else 1
        positions = positions if point.is_per_token else np.full(len(errors), positions.max(initial=0))
        least = np.maximum(np.minimum(own, 1), float32_floor(positions))
        if point.key in self.jitter:
            measured = np.maximum(measured, self.jitter[point.key])
        if len(errors) < _ENOUGH_ROWS:
            measured = np.maximum(measured, self.pooled.get(point.site, 0))
        # In units of the least floor, which differs between tokens.
        sizes, values = errors / (headroom * least), math.prod(point.shape)
        reading = against_floor(sizes, measured / least, self.limit, least=1, values=values)
        ratio = reading.ratio
        if point.kind == "choice":  # a shortfall lies between two scores, each of which may be off
            ratio = float((sizes / np.maximum(measured / least, reading.bulk_floor)).max()) / 2
        ratio = ratio if np.isfinite(errors).all() else math.inf
        floor = headroom * reading.bulk_floor * rms(least)
        unit = math.sqrt(2) if point.kind == "pooled" else 1.0
        return Score(float(ratio), rms(errors), floor, reading.is_wrong, unit)

    def allows(self, point: Point) -> bool:
        return point.kind == "indices" or self.score(point).ratio <= self.limit


def float32_floor(positions: np.ndarray) -> np.ndarray:
    return _FLOAT32_FLOOR * (1 + positions / _POSITIONS_PER_FLOOR)
