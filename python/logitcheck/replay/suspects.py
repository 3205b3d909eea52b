"""Guessing which tensor before a failure is at fault.

A gross fault leaves tensors that match nothing, and so do harmless things such as another rotary layout. They
are told apart by trial: once the reference is given a faulty tensor, what follows agrees.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import groupby, islice

from logitcheck.replay.links import Counterpart, Link
from logitcheck.replay.outcome import Replay
from logitcheck.replay.points import Point
from logitcheck.replay.search import Search
from logitcheck.traces.recording import Call, Entry, Site

Trial = dict[Site, Link]

_GUESSES = 3
_RELATED = 1.0  # a distance; unrelated tensors lie near 1.4


class Suspects:
    """The points before the failure at which actual holds something else than the reference does."""

    def __init__(self, replay: Replay, failure: Point, search: Search) -> None:
        self._replay, self._failure, self._search = replay, failure, search
        self.points = [
            point
            for point in replay.points[: replay.index[failure]]
            if (point.step, point.site.is_gradient) == (failure.step, failure.site.is_gradient)
            if not (point.first or point.is_final or point.site in replay.run.plan.always_patched)
            if (point.counterpart is None or self.named(point)) and not replay.is_excused(point, failure)
        ]

    def named(self, point: Point) -> Counterpart | None:
        """What the point's name stands for in actual, unless that is what it was compared with."""
        found = next(self._search.named(point.site, point.shape), None)
        return None if found is None or found.holds_the_same(point.counterpart) else found

    def trials(self) -> Iterator[Trial]:
        """In the order of the run. The outputs of one call, such as cos and sin, are tried together."""
        yield from islice(self._unnoticed_in_forward(), 2 * _GUESSES)
        yield from islice(self._changed_on_the_way_out(), _GUESSES)
        siblings: Trial = {}
        caller = None
        guessed = ((point, links) for point in self.points if (links := self._guesses(point)))
        for (call, is_result), group in groupby(
            guessed, lambda found: (found[0].call, found[0].site.is_result)
        ):
            guesses = {point.site: links for point, links in group}
            if len(guesses) > 1:
                yield _distinct(guesses, {})
            yield from ({site: link} for site, links in guesses.items() for link in links)
            # Siblings may be wrong together, as when two of them are swapped.
            siblings = siblings if is_result and call.caller is caller else {}
            is_first, caller, siblings = not siblings, call.caller, _distinct(guesses, siblings)
            if not is_first:
                yield siblings

    def _unnoticed_in_forward(self) -> Iterator[Trial]:
        """For a wrong gradient: namesakes that differed to no effect, as before a layer of zeros."""
        for point in self._replay.points if self._failure.site.is_gradient else ():
            if not (point.site.is_gradient or point.first or point.counterpart) and point.kind == "tokens":
                yield from (
                    {point.site: one.link} for one in [self._search.namesake(point.site, point.shape)] if one
                )

    def _changed_on_the_way_out(self) -> Iterator[Trial]:
        """Where the reference hands a child's output on, and actual's call returns something else."""
        replay = self._replay
        for point in replay.points[: replay.index[self._failure]]:
            is_handed_on = point.first and point.site.edge == "output" and not point.site.is_gradient
            if not (
                is_handed_on and point.step == self._failure.step and point.entry and replay.agrees(point)
            ):
                continue
            caller = point.entry.call.caller
            if point.entry.site.is_result and not replay.is_excused(point, self._failure):
                changed = [one for one in self._unexplained if one.call is caller and one.site.is_result]
                changed = self.unexplained_from(point)[:1] if self._search.recording.is_graph else changed
                if entry := next((one for one in changed if one.value.shape == point.shape), None):
                    yield {point.site: Link((entry.site,))}

    def is_mended(self, trial: Trial, tried: Replay) -> bool:
        """Whether one more of actual's tensors agrees, and so was made from the patched ones."""
        replay, failure = self._replay, self._failure
        patched = [tried.run.points.get((failure.step, site)) for site in trial]
        known = {value for one in patched if one and one.counterpart for value in one.counterpart.values}
        for before in replay.between(replay.run.points[failure.step, next(iter(trial))], failure):
            now = tried.run.points.get(before.key)
            if now and tried.agrees(now) and not replay.agrees(before):
                values = set(now.counterpart.values if now.counterpart else ())
                if before is failure or not values <= known | replay.verified:
                    return True
        return False

    def _guesses(self, point: Point) -> list[Link]:
        named = self.named(point)
        if self._search.has_idle_namesake(point.site):
            return [point.guess] if point.guess else []
        if named and self._search.namesake(point.site, point.shape):
            return [named.link]
        links = [named.link] if named else []
        links += [point.guess] if point.guess else []
        if point.sample is None:
            return links
        free = [entry for entry in self.unexplained_from(point) if entry.value.shape == point.shape]
        nearest, distance = self._search.nearest(
            point.shape, point.sample, {one.value for one in free[: 4 * _GUESSES]}
        )
        related = [one for one in free if nearest and distance < _RELATED and one.value is nearest.values[0]]
        alike = [entry for entry in free if entry.site.is_result == point.site.is_result]
        entries = dict.fromkeys([*related[:1], *alike[:1], *free[:_GUESSES]])
        ordered = sorted(entries, key=lambda entry: (entry not in related[:1], free.index(entry)))
        return list(dict.fromkeys([*links, *(Link((entry.site,)) for entry in ordered)]))

    def unexplained_from(self, point: Point) -> list[Entry]:
        """A graph has many tensors that the reference lacks, so those after the last right one lead."""
        replay, order = self._replay, self._search.order
        if not self._search.recording.is_graph:
            return self._unexplained
        earlier = reversed(replay.points[: replay.index[point]])
        right = (one.counterpart for one in earlier if one.step == point.step and replay.agrees(one))
        last = next((order.get(one.values[0], -1) for one in right if one), -1)
        later = [one for one in self._unexplained if order[one.value] > last]
        beside = [one for one in self._unexplained if last - _GUESSES <= order[one.value] < last]
        return [*later[:_GUESSES], *beside, *later[_GUESSES:]]

    @cached_property
    def _unexplained(self) -> list[Entry]:
        """Where actual made a tensor that nothing accounts for, or handed back what it was given."""
        search, verified, found = self._search, self._replay.verified, []
        made = {holders[0] for holders in search.holders.values()}
        results: dict[Call, list[bool]] = {}
        for holders in search.holders.values():
            for entry in holders:
                is_given = any(one.call is entry.call and one.site.edge == "input" for one in holders)
                if entry.site.edge == "output" and not is_given:
                    results.setdefault(entry.call, []).append(entry.value in verified)
                if (entry.site.edge == "output" and is_given) or (
                    entry in made and entry.value not in verified
                ):
                    found.append(entry)
        cleared = {call for call, agreeing in results.items() if all(agreeing)}
        if self._failure.entry:  # those around it agree only since the reference was patched there
            cleared -= set(self._failure.entry.call.outwards())
        order = {site: index for index, site in enumerate(search.recording.entries)}
        return sorted(
            (
                entry
                for entry in found
                if entry.value.dtype.is_floating_point and entry.site.edge in ("input", "output")
                if cleared.isdisjoint(entry.maker.outwards())
            ),
            key=lambda entry: order[entry.site],
        )


def _distinct(guesses: Mapping[Site, list[Link]], taken: Trial) -> Trial:
    """`taken`, and for each site its best guess that no other has."""
    trial = dict(taken)
    for site, links in guesses.items():
        trial[site] = next((link for link in links if link not in trial.values()), links[0])
    return trial
