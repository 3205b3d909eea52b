"""Guessing which tensor before a failure is at fault, and what it should have been."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from logitcheck.checks.live.trace.following import Key, Point
from logitcheck.checks.live.trace.places import LOGITS, Call
from logitcheck.checks.live.trace.recording import Record
from logitcheck.checks.live.trail import Trail

Trial = Mapping[Key, Record]

_GUESSES = 3
_RELATED = 1.0  # a distance; unrelated tensors lie near 1.4


class Suspects:
    """The points before the failure that hold something else than they seem meant to."""

    def __init__(self, trail: Trail, failure: Point, aliases: Mapping[str, str]) -> None:
        self._aliases = aliases
        self._trail, self._failure, self._stage = trail, failure, trail.noise.stages[failure.step]
        self._points = [
            point
            for point in trail.points[: trail.index[failure]]
            if point.step == failure.step and point.site.is_gradient == failure.site.is_gradient
        ]
        self._claimed = {leaf for point in self._points if point.record for leaf in point.record.leaves}
        self._given: dict[Call, Point] = {}
        for point in self._points:
            if not point.site.is_result and not (point.record and point.record.is_index):
                self._given.setdefault(point.call, point)

    def trials(self) -> Iterator[Trial]:
        """In the order of the run. The outputs of one call, such as cos and sin, are tried together."""
        siblings: dict[Key, Record] = {}
        caller = None
        for (call, is_result), group in groupby(
            self._guessed(), lambda found: (found[0].call, found[0].site.is_result)
        ):
            guesses = dict(group)
            yield from self._wrong_argument(call, next(iter(guesses.values()))[0]) if is_result else ()
            if len(guesses) > 1:
                yield _distinct(guesses, {})
            yield from ({point.key: record} for point, records in guesses.items() for record in records)
            # Siblings may be wrong together, as when two of them are swapped.
            siblings = siblings if is_result and call.caller == caller else {}
            is_first, caller, siblings = not siblings, call.caller, _distinct(guesses, siblings)
            if not is_first:
                yield siblings

    def other_count(self) -> Point | None:
        """Indices of which the reference has more or fewer for each token, so that none can be tried."""
        for point in self._points:
            namesake = self._stage.at.get(point.site)
            if (
                namesake
                and namesake.is_index
                and namesake.width != point.width
                and not self._is_excused(point)
            ):
                return point
        return None

    def _guessed(self) -> Iterator[tuple[Point, list[Record]]]:
        since, suspected = 0, set()
        for point in self._points:
            is_new = (point.first or point) not in suspected and point.site.edge != "weight"
            if is_new and (guesses := self._guesses(point, since)) and not self._is_excused(point):
                suspected.add(point.first or point)
                yield point, guesses
            elif point.record and point.first is None and point.site.edge != "weight":
                since = point.record.order

    def _guesses(self, point: Point, since: int) -> list[Record]:
        namesake = self._stage.at.get(point.site)
        if namesake is not None and namesake.width == point.width:
            return [] if namesake is point.record else [namesake]
        module = self._aliases.get(point.site.module)
        alias = self._stage.at.get(point.site._replace(module=module)) if module else None
        if alias is None or alias.width != point.width:
            return self._guesses_by_value(point, since)
        return (
            []
            if alias is point.record
            else list(dict.fromkeys([alias, *self._guesses_by_value(point, since)]))
        )

    def _guesses_by_value(self, point: Point, since: int) -> list[Record]:
        given = self._given.get(point.call)
        does_nothing = point.site.is_result and given is not None and given.record is point.record
        if point.record is not None and not does_nothing:
            return []
        if point.site.is_result and given and (pieces := self._stage.cut(point.width, given.record)):
            taken = {other.record for other in self._points}
            if pieces := [piece for piece in pieces if piece not in taken]:
                return pieces
        free = [
            record
            for record in self._stage.records[since:]
            if record not in self._claimed and record.width == point.width and record.site != LOGITS
            if record.site.is_gradient == point.site.is_gradient and record.site.edge != "weight"
        ]
        alike = [record for record in free if record.site.is_result == point.site.is_result]
        # What the reference makes from the tensor that this call was given.
        akin = [one for one in alike if given and given.record and one.source is given.record][:1]
        if point.sample is None:
            return akin or [one for one in free[:1] if one.source is None]
        nearest, distance = self._stage.nearest(
            point.site, point.width, point.sample, set(free[: _GUESSES * 4])
        )
        if nearest is not None and distance < _RELATED:
            return list(dict.fromkeys([nearest, *akin]))
        return list(
            dict.fromkeys([*akin, *alike[: _GUESSES - 1], *free[:1], *self._stage.fused(point.width, since)])
        )

    def _is_excused(self, point: Point) -> bool:
        results, trail = self._trail.enclosing(point), self._trail
        return bool(results) and all(
            trail.agrees(result) and trail.index[result] < trail.index[self._failure] for result in results
        )

    def _wrong_argument(self, call: Call, output: Record) -> Iterator[Trial]:
        """The call may be right, and have been given one of the reference's other tensors."""
        given = self._given.get(call)
        if given and given.record and output.source not in (None, given.record):
            for outer in call.outwards():
                if outer in self._given and self._given[outer].record is given.record:
                    given = self._given[outer]
            if output.source is not None and output.source.width == given.width:
                yield {given.key: output.source}


def _distinct(guesses: Mapping[Point, list[Record]], taken: Trial) -> dict[Key, Record]:
    """`taken`, and for each point its best guess that no other has."""
    trial = dict(taken)
    for point, records in guesses.items():
        trial[point.key] = next((record for record in records if record not in trial.values()), records[0])
    return trial
