"""The scored boundaries of one replay of a step, and which was computed from which."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from logitcheck.replay.noise import Score
from logitcheck.replay.points import Key
from logitcheck.replay.ranks.patching import Boundary, StepPatcher
from logitcheck.traces.step import RankStep
from logitcheck.verdict.noise import rms

# "apart": the ranks have a tensor here, but not the same quantity. "unseen": they have none.
Agreement = Literal["right", "wrong", "apart", "unseen"]
Edges = Mapping[Boundary, list[Boundary]]

_ASSUMED_FLOOR = 4  # times the least, in an experiment, which has no baseline of its own


@dataclass(eq=False)
class StepReplay:
    run: StepPatcher
    reference: RankStep
    baseline: RankStep
    floors: Mapping[Key, np.ndarray]
    least: float
    factor: float
    is_skipped: Callable[[str], bool]
    harmless: frozenset[Key] = frozenset()  # where the ranks only hold another quantity
    scores: dict[Boundary, Score] = field(init=False)

    def __post_init__(self) -> None:
        self.boundaries, self.scores = list(self.run.boundaries.values()), {}
        for one in self.boundaries:
            if one.first:
                self.scores |= {one: self.scores[one.first]} if one.first in self.scores else {}
            elif one.deviation and (one.deviation.is_near or one.selection):
                self.scores[one] = self._score(one)

    def agreement(self, boundary: Boundary) -> Agreement:
        origin = boundary.first or boundary
        if origin.key in self.harmless or not (boundary.is_paired or boundary in self.scores):
            return "unseen"
        if boundary in self.scores and self.scores[boundary].ratio <= self.factor:
            return "right"
        if self.is_skipped(origin.maker):
            return "unseen"
        # A table of positions may start elsewhere, to no effect.
        return "wrong" if boundary in self.scores and not boundary.target.is_shared else "apart"

    @cached_property
    def failures(self) -> list[Boundary]:
        return [one for one in self.boundaries if not one.first and self.agreement(one) == "wrong"]

    @cached_property
    def sources(self) -> Edges:
        """A gradient is computed from the gradients of what its tensor fed."""
        found = {one: one.sources for one in self.boundaries}
        fed = _inverted(found)
        for one in self.boundaries:
            if one.site.is_gradient:
                forward = self.run.boundaries[one.key[0], one.site.forward]
                later = nearest(fed[forward], fed, lambda own: self.gradient_of(own) is not None)
                found[one] = list(filter(None, map(self.gradient_of, later)))
        return found

    @cached_property
    def users(self) -> Edges:
        return _inverted(self.sources)

    def gradient_of(self, boundary: Boundary) -> Boundary | None:
        return self.run.boundaries.get((boundary.key[0], boundary.site.gradient))

    def next_compared(self, boundary: Boundary) -> list[Boundary]:
        """The nearest tensors that are computed from it, and that the ranks have too."""
        origin = boundary.first or boundary
        return nearest(
            self.users[boundary], self.users, lambda one: one.is_paired and one.first is not origin
        )

    def _score(self, boundary: Boundary) -> Score:
        assert boundary.deviation is not None
        errors, floors = boundary.deviation.errors, self.floors.get(boundary.key, np.zeros(0))
        floors = floors if len(floors) == len(errors) else np.full(len(errors), _ASSUMED_FLOOR * self.least)
        if not boundary.selection:
            return boundary.deviation.score(floors, self.least, self.factor)
        floor = max(rms(floors), self.least)
        ratios = errors / np.maximum(floors, floor) / 2  # a shortfall lies between two scores
        return Score(float(ratios.max()), rms(errors), floor, ratios > self.factor)


def nearest(starts: Iterable[Boundary], edges: Edges, is_end: Callable[[Boundary], bool]) -> list[Boundary]:
    """The first on each path from these that is an end."""
    return [one for one in reached(starts, edges, is_end) if is_end(one)]


def reached(starts: Iterable[Boundary], edges: Edges, is_end: Callable[[Boundary], bool]) -> list[Boundary]:
    """All on the paths from these, up to and with the ends."""
    found, waiting = dict[Boundary, None](), list(starts)
    while waiting:
        if (one := waiting.pop()) not in found:
            found[one] = None
            waiting += [] if is_end(one) else edges[one]
    return list(found)


def _inverted(edges: Edges) -> Edges:
    found = defaultdict(list)
    for one, others in edges.items():
        for other in others:
            found[other].append(one)
    return found
