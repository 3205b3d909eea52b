"""The scored points of one run of actual, in the order in which they were computed."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from logitcheck.checks.live.scoring import Noise, Score
from logitcheck.checks.live.trace.following import Follower, Key, Point
from logitcheck.checks.live.trace.places import Call, Site

# Releasing a harmless difference lowers the error behind it by at least this factor.
_MENDED = 1.5
# A difference has no effect if one this much smaller would have shown behind it.
_INERT = 1000


class Trail:
    def __init__(self, run: Follower, noise: Noise) -> None:
        self.run, self.noise = run, noise
        self.points = list(run.points.values())
        self.scores: dict[Key, Score] = {}
        since, has_flips = 0, False
        for point in self.points:
            if point.record is None or point.record.is_index or (has_flips and point.site.edge == "weight"):
                continue
            score = noise.score(point, since) if point.first is None else self.scores[point.first.key]
            self.scores[point.key] = score
            has_flips |= score.has_flips
            if point.first is None:
                since = point.record.order if point.site.module else 0

    def agrees(self, point: Point) -> bool:
        return point.key in self.scores and self.scores[point.key].ratio <= self.noise.limit

    @cached_property
    def failures(self) -> list[Point]:
        return [point for point in self.points if point.key in self.scores and not self.agrees(point)]

    def enclosing(self, point: Point) -> list[Point]:
        """The results of the nearest call around the point in which a fault in it would show.

        One that was made earlier cannot, such as a residual that a block returns beside its output.
        """
        for call in point.call.caller.outwards() if point.call.caller else ():
            results = self._results[point.step, call, point.site.is_gradient]
            later = [result for result in results if self._is_made_after(result, point)]
            if later and all(result.record is not point.record for result in results):
                return later
        return []

    def harmless_sites(self, forced: "Trail") -> set[Site]:
        """Where actual only holds another quantity, such as a norm's output without the gain.

        In this run, unlike in `forced`, a point that failed went on with its own value. A fault can only
        add to the errors behind it. A reparametrisation lowers them, since what follows was made for it.
        """
        return {point.site for point in self.failures if self._is_harmless(point, forced)}

    def between(self, start: Point, end: Point) -> Iterator[Point]:
        """After `start`, and up to and with `end`."""
        return iter(self.points[self.index[start] + 1 : self.index[end] + 1])

    @cached_property
    def index(self) -> dict[Point, int]:
        return {point: index for index, point in enumerate(self.points)}

    def _is_made_after(self, result: Point, point: Point) -> bool:
        first = result.first or result
        is_beside = (first.call, first.site.edge) == (point.call, point.site.edge)
        return self.index[first] > self.index[point] and not is_beside

    def _is_harmless(self, point: Point, forced: "Trail") -> bool:
        results = self.enclosing(point)
        if not results or not all(map(self.agrees, results)):
            return False
        largest_unseen = self.noise.limit * max(self.scores[result.key].floor for result in results)
        return _INERT * largest_unseen < self.scores[point.key].error < 1 or any(
            self._is_mended(later, forced) for later in self.between(point, results[-1])
        )

    def _is_mended(self, point: Point, forced: "Trail") -> bool:
        if not self.agrees(point) or point.key not in forced.run.points:
            return False
        before, now = forced.scores.get(point.key), self.scores[point.key]
        least = self.noise.precision.least_floor
        return before is None or before.error > _MENDED * max(now.error, least)

    @cached_property
    def _results(self) -> dict[tuple[int, Call, bool], list[Point]]:
        found = defaultdict(list)
        for point in self.points:
            if point.site.is_result and point.key in self.scores:
                found[point.step, point.call, point.site.is_gradient].append(point)
        return found
