"""The scored points of one replay, in the order in which the reference computed them."""

from collections import defaultdict
from functools import cached_property

from logitcheck.replay.noise import Noise, Score
from logitcheck.replay.points import Key, Point
from logitcheck.replay.reference_run import ReferenceRun
from logitcheck.traces.recording import Call, Site, Value

# Not patching a harmless difference lowers the error behind it by at least this factor.
MENDED = 1.5
# A difference has no effect if one this much smaller would have shown behind it.
_INERT = 1000


class Replay:
    def __init__(self, run: ReferenceRun, noise: Noise) -> None:
        self.run, self.noise = run, noise
        self.points = list(run.points.values())
        self.index = {point: index for index, point in enumerate(self.points)}
        self.scores: dict[Key, Score] = {}
        for point in self.points:
            if point.errors is not None and (point.kind != "indices" or point.is_final):
                self.scores[point.key] = self.scores[point.first.key] if point.first else noise.score(point)

    def agrees(self, point: Point | None) -> bool:
        score = self.scores.get(point.key) if point else None
        return score is not None and score.ratio <= self.noise.limit

    @cached_property
    def failures(self) -> list[Point]:
        return [
            one for one in self.points if one.key in self.scores and not one.first and not self.agrees(one)
        ]

    @cached_property
    def verified(self) -> set[Value]:
        """Actual's tensors that agree with one of the reference's."""
        return {
            value
            for one in self.points
            if one.counterpart and self.agrees(one)
            for value in one.counterpart.values
        }

    @cached_property
    def found(self) -> set[Value]:
        """Actual's tensors that were compared."""
        return {value for one in self.points if one.counterpart for value in one.counterpart.values}

    def enclosing(self, point: Point) -> list[Point]:
        """The results of the nearest call around the point in which a fault in it would show.

        One that was made earlier cannot, such as a residual that a block returns beside its output.
        """
        start = point.call if point.site.edge == "choice" else point.call.caller
        for call in start.outwards() if start else ():
            results = self._results[point.step, call, point.site.is_gradient]
            later = [result for result in results if self._is_made_after(result, point)]
            if later and all((result.first or result) is not point for result in results):
                return later
        return []

    def is_excused(self, point: Point, failure: Point) -> bool:
        """Whether all was right again between the point and the failure."""
        results = self.enclosing(point)
        return bool(results) and all(
            self.agrees(one) and self.index[one] < self.index[failure] for one in results
        )

    def harmless_sites(self, patched: "Replay") -> set[Site]:
        """Where actual only holds another quantity, such as a norm's output without the gain.

        In this replay, unlike in `patched`, the reference kept its own value at a point that failed. With a
        fault, what follows then fails too. With a reparametrisation it fits better, since it was made for
        that.
        """
        return {
            point.site for point in self.failures if not point.is_final and self._is_harmless(point, patched)
        }

    def padded_sites(self) -> set[Site]:
        """Failures without effect, in a tensor whose rows are not the tokens and may include padding."""
        return {
            point.site
            for point in self.failures
            if not point.is_per_token and not point.is_final and self._has_no_effect(point)
        }

    def between(self, start: Point, end: Point) -> list[Point]:
        """After `start`, and up to and with `end`."""
        return self.points[self.index[start] + 1 : self.index[end] + 1]

    def _is_made_after(self, result: Point, point: Point) -> bool:
        first = result.first or result
        is_beside = (first.call, first.site.edge) == (point.call, point.site.edge)
        return self.index[first] > self.index[point] and not is_beside

    def _has_no_effect(self, point: Point) -> bool:
        results = self.enclosing(point)
        return bool(results) and all(map(self.agrees, results))

    def _is_harmless(self, point: Point, patched: "Replay") -> bool:
        if not self._has_no_effect(point):
            return False
        results = self.enclosing(point)
        largest_unseen = self.noise.limit * max(self.scores[result.key].floor for result in results)
        return _INERT * largest_unseen < self.scores[point.key].error < 1 or any(
            self._is_mended(later, patched) for later in self.between(point, results[-1])
        )

    def _is_mended(self, point: Point, patched: "Replay") -> bool:
        if not self.agrees(point) or point.key not in patched.run.points:
            return False
        before, now = patched.scores.get(point.key), self.scores[point.key]
        return before is None or before.error > MENDED * max(now.error, self.noise.precision.least_floor)

    @cached_property
    def _results(self) -> dict[tuple[int, Call, bool], list[Point]]:
        found = defaultdict(list)
        root = self.points[0].call
        for point in self.points:
            root = point.call if point.call.caller is None and point.site.edge != "weight" else root
            if point.site.is_result and point.site.edge != "choice" and point.key in self.scores:
                call = root if point.site.edge == "weight" else point.call
                found[point.step, call, point.site.is_gradient].append(point)
        # Side outputs, such as an attention's keys, say nothing for a call whose main output matched nothing.
        for point in self.points:
            if point.site[2:] == ("output", "0", False) and point.key not in self.scores:
                found.pop((point.step, point.call, False), None)
        return found
