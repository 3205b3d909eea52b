"""From the points that fail to the modules of actual that are at fault."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from logitcheck.replay.engine import Replayer
from logitcheck.replay.links import Link
from logitcheck.replay.noise import Score
from logitcheck.replay.outcome import Replay
from logitcheck.replay.points import Key, Plan, Point
from logitcheck.replay.search import Search
from logitcheck.replay.suspects import Suspects
from logitcheck.traces.names import outwards, owner_of
from logitcheck.traces.outputs import main_output
from logitcheck.traces.recording import Call, Entry

Event = Literal["overwrites", "detaches", "nan_in_padding", "routing", "dropout", "bias", "mask"]

_MOST_FAULTS, _MOST_ROUNDS = 3, 8
_MOST_TRIALS = 24
_MOST_OVERWRITES = 6
_TRIAL_LENGTH = 96  # in points: what a faulty tensor feeds is near


@dataclass(frozen=True)
class Fault:
    call: Call  # actual's, that answers for it
    entry: Entry | None  # actual's first wrong tensor; None for a gradient that never came
    point: Point  # the reference's, that it should equal
    score: Score
    replay: Replay  # in which it was found
    event: Event | None = None  # what the module did, if that is how it was found
    is_certain: bool = True  # what the call was given is known to be right
    unchecked: tuple[str, ...] = ()  # its further arguments that nothing vouches for


def find_faults(replayer: Replayer, replay: Replay) -> tuple[list[Fault], Replay]:
    """The first fault and those behind it that are other modules' own, with the replay that got furthest."""
    faults: dict[str, Fault] = {}
    explained: set[Key] = set()
    skipped = replayer.precision.skipped
    for _ in range(_MOST_ROUNDS + len(skipped)):
        failure = next((one for one in replay.failures if one.key not in explained), None)
        if failure is None or len(faults) == _MOST_FAULTS:
            break
        fault, plan = _Blame(replayer, replay, failure).explanation()
        if fault.call.module in skipped and plan:
            replay = replayer.judged(plan)
            continue
        if not faults or _is_beyond_doubt(fault, replayer.searches[failure.step]):
            faults.setdefault(fault.call.module, fault)
        is_output = fault.point.is_final and not fault.point.site.is_gradient
        if is_output or not fault.is_certain or fault.event in ("detaches", "nan_in_padding"):
            break  # no patch makes the reference agree again, so what follows says nothing
        if plan:
            replay = replayer.judged(plan)
        sites = {fault.point.site, *(plan.always_patched if plan else [failure.site])}
        explained |= {one.key for one in replay.failures if one.site in sites}
    return list(faults.values()), replay


def _is_beyond_doubt(fault: Fault, search: Search) -> bool:
    """What a further fault must be, since the first may have caused it."""
    namesake = search.namesake(fault.point.site, fault.point.shape)
    is_mismatched = namesake is not None and not namesake.holds_the_same(fault.point.counterpart)
    return fault.is_certain and not fault.unchecked and not is_mismatched


class _Blame:
    def __init__(self, replayer: Replayer, replay: Replay, failure: Point) -> None:
        self._replayer, self._replay, self._failure = replayer, replay, failure
        self._search: Search = replayer.searches[failure.step]
        self._recording, self._plan = self._search.recording, replay.run.plan
        self._score = replay.scores[failure.key]

    def explanation(self) -> tuple[Fault, Plan | None]:
        """The fault, and how a replay gets past it if that takes more than the usual patch."""
        suspects, failure = Suspects(self._replay, self._failure, self._search), self._failure
        if found := self._non_finite() or self._overwriter():
            return found
        found = self._by_trial(suspects) or self._first_unmatched(suspects)
        fault, plan = found or (self._fault(failure, self._score), None)
        return fault if fault.is_certain else self._first_differing(suspects, fault.point) or fault, plan

    def _by_trial(self, suspects: Suspects) -> tuple[Fault, Plan] | None:
        failure = self._failure
        for trial in islice(suspects.trials(), _MOST_TRIALS):
            plan, last = (
                replace(self._plan, always_patched={**self._plan.always_patched, **trial}),
                [*trial][-1],
            )
            is_near = last.is_gradient == failure.site.is_gradient
            tried = self._tried(
                replace(plan, stop_at=(failure.step, last), stop_after=_TRIAL_LENGTH) if is_near else plan
            )
            if tried and (
                suspects.is_mended(trial, tried)
                if is_near
                else tried.agrees(tried.run.points.get(failure.key))
            ):
                points = [tried.run.points[failure.step, site] for site in trial]
                point = next(
                    (one for one in points if one.errors is not None and not tried.agrees(one)), points[0]
                )
                return self._fault(point, tried.scores.get(point.key, self._score)), plan
        return None

    def _first_unmatched(self, suspects: Suspects) -> tuple[Fault, None] | None:
        """A graph holds nearly all of the reference's tensors, so the trouble starts where one is missing."""
        if not self._recording.is_graph or self._failure.site.is_gradient:
            return None
        for point in self._since_last_agreement(suspects, self._failure):
            unexplained = suspects.unexplained_from(point) if point.kind == "tokens" else []
            entry = next((one for one in unexplained if one.value.shape == point.shape), None)
            if entry and (fault := self._uncertain_fault(point, Link((entry.site,)))):
                return fault, None
        return None

    def _first_differing(self, suspects: Suspects, end: Point) -> Fault | None:
        """Where nothing agrees any more and no trial helps: the first namesake that differs."""
        for point in self._since_last_agreement(suspects, end):
            if (named := suspects.named(point)) and (fault := self._uncertain_fault(point, named.link)):
                return fault
        return None

    def _since_last_agreement(self, suspects: Suspects, end: Point) -> list[Point]:
        replay = self._replay
        earlier = replay.points[: replay.index[replay.run.points[end.key]]]
        last = max((replay.index[one] for one in earlier if replay.agrees(one)), default=-1)
        return [point for point in suspects.points if replay.index[point] > last]

    def _uncertain_fault(self, point: Point, link: Link) -> Fault | None:
        """At a point that matched nothing, measured against the tensor that it is guessed to be."""
        tried = self._tried(replace(self._plan, always_patched={point.site: link}, stop_at=point.key))
        if tried and (now := tried.run.points.get(point.key)) and now.entry:
            return replace(self._fault(now, tried.scores.get(now.key, self._score)), is_certain=False)
        return None

    def _tried(self, plan: Plan) -> Replay | None:
        return self._replayer.trial(plan, self._replay)

    def _fault(self, point: Point, score: Score) -> Fault:
        entry = self._first_appearance(point)
        if point.site.is_gradient:
            return self._gradient_fault(point, entry, score)
        if entry is None:  # a choice that had to be found by trial, and is too far from the best
            module = self._replayer.reference.renaming.to_actual.get(point.site.module, "")
            call = next(
                (one for one in self._recording.calls if one.module == module), self._recording.calls[0]
            )
            return Fault(call, None, point, score, self._replay, "routing")
        if argument := self._wrong_argument(point, entry):
            point, entry = argument
        call, is_certain = self._answerable(entry.maker)
        events: dict[str, Event] = {"choice": "routing", "overwritten": "overwrites"}
        event = events.get(point.site.edge)
        return Fault(call, entry, point, score, self._replay, event, is_certain, self._unchecked(call))

    def _first_appearance(self, point: Point) -> Entry | None:
        """One value passes several boundaries. If it was right at an earlier one, it is wrong only here."""
        entry = point.entry
        if entry is None or entry.site.is_gradient:
            return entry
        holders = self._search.holders[entry.value]
        if entry.value not in self._replay.verified or point.counterpart.link.columns is not None:  # type: ignore[union-attr]
            return holders[0] if point.kind != "indices" or not self._was_equal(entry) else entry
        inner = self._replayer.reference.renaming.to_actual.get("") if point.is_final else None
        return next((one for one in holders if one.site.module == inner and one.site.is_result), entry)

    def _was_equal(self, entry: Entry) -> bool:
        return entry.value in self._replay.found or not self._search.holders[entry.value][0].site.module

    def _wrong_argument(self, point: Point, entry: Entry) -> tuple[Point, Entry] | None:
        """The call may be right, and have been given another tensor, or indices of another number."""
        if not (point.site.is_result and entry.site.is_result):
            return None
        place = point.step, *point.site[:2], "input", False
        ours = [
            one for one in self._replay.points if (one.step, *one.site[:3], one.site.is_gradient) == place
        ]
        for given in ours:
            namesake = self._search.entry_named(given.site)
            if namesake and given.kind == "indices" and namesake.value.shape[1] != given.shape[1]:
                return given, self._search.holders[namesake.value][0]
        given = next((one for one in ours if one.kind != "indices"), None)  # type: ignore[assignment]
        theirs = self._main_input(entry.call)
        if not (given and theirs and given.counterpart and theirs.value in self._replay.verified):
            return None
        if theirs.value in given.counterpart.values or theirs.value.shape != given.shape:
            return None
        tried = self._tried(
            replace(
                self._plan, always_patched={**self._plan.always_patched, given.site: Link((theirs.site,))}
            )
        )
        now = tried and tried.run.points.get(point.key)
        if not (tried and now and now.entry and now.entry.value is entry.value and tried.agrees(now)):
            return None
        holders = {one.call: one for one in self._search.holders[theirs.value] if one.site.edge == "input"}
        passed_on = [holders[call] for call in entry.call.outwards() if call in holders]
        is_right_before = [one for one in passed_on if self._is_given_rightly(one)]
        return given, next(one for one in reversed(passed_on) if one not in is_right_before or one is theirs)

    def _is_given_rightly(self, entry: Entry) -> bool:
        """Whether the call also hands this argument to one that agrees, as a block does to its norm."""
        return any(
            one.call.caller is entry.call and one.site.edge == "input" and self._has_right_output(one.call)
            for one in self._search.holders[entry.value]
        )

    def _has_right_output(self, call: Call) -> bool:
        return any(one.value in self._replay.verified for one in self._entries(call, "output"))

    def _answerable(self, call: Call) -> tuple[Call, bool]:
        """A call answers for a wrong value only if what it was given is right. Else one around it does."""
        is_certain = True
        while (given := self._main_input(call)) and call.caller and given.value not in self._replay.found:
            source = self._search.holders[given.value][0].maker
            call, is_certain = (
                next(outer for outer in call.caller.outwards() if outer in source.outwards()),
                False,
            )
        return call, is_certain

    def _unchecked(self, call: Call) -> tuple[str, ...]:
        """An argument is also vouched for by another call that got it and agrees."""
        return tuple(
            entry.site.slot
            for entry in self._entries(call, "input")
            if entry.value.dtype.is_floating_point
            and entry.value.is_per_token
            and entry.value not in self._replay.found
            if not any(
                self._has_right_output(one.call)
                for one in self._search.holders[entry.value]
                if one.call is not call
            )
        )

    def _gradient_fault(self, point: Point, entry: Entry | None, score: Score) -> Fault:
        calls = self._recording.calls
        call = entry.maker if entry else calls[0]
        if self._recording.is_graph:
            if point.site.edge == "weight":
                call = Call(owner_of(point.site.module), 0, calls[0])
            elif entry:
                call = entry.call
            return Fault(call, entry, point, score, self._replay)
        if entry and (returned := self._as_returned(entry)):
            return Fault(calls[0], returned, point, score, self._replay)
        if point.site.edge == "weight":
            by_module = {one.module: one for one in reversed(calls)}
            call = next(
                by_module[name] for name in outwards(owner_of(point.site.module)) if name in by_module
            )
        # A wrong gradient is a call's own fault only if the one that it was given is known to be right.
        entries, found = self._recording.entries, self._replay.found
        checked = {
            entries[site.forward].value
            for site, one in entries.items()
            if site.is_gradient and site.edge == "output" and one.value in found
        }
        for outer in call.outwards():
            outputs = self._entries(outer, "output")
            if outer.caller is None or not outputs or any(one.value in checked for one in outputs):
                break
        for cut in reversed(calls):
            if cut.is_detaching and outer in cut.outwards() and self._should_have_gradient(cut):
                return Fault(self._innermost_detaching(cut), entry, point, score, self._replay, "detaches")
        return Fault(outer, entry, point, score, self._replay)

    def _as_returned(self, gradient: Entry) -> Entry | None:
        """A side output, such as a router's logits, gets its gradient from the model's own loss."""
        forward, outputs = self._recording.entries.get(gradient.site.forward), self._recording.outputs()
        if forward is None or gradient.site.edge != "output" or not any("_loss" in name for name in outputs):
            return None
        sides = (one for name, one in outputs.items() if name != main_output(outputs))
        return next((one for one in sides if one.value is forward.value), None)

    def _should_have_gradient(self, call: Call) -> bool:
        outputs = {one.value for one in self._entries(call, "output")}
        return any(
            one.site.edge == "output" and (one.step, one.site.gradient) in self._replay.run.points
            for one in self._replay.points
            if one.counterpart and not outputs.isdisjoint(one.counterpart.values)
        )

    def _innermost_detaching(self, call: Call) -> Call:
        value = self._entries(call, "output")[0].value
        return next(
            one.call for one in self._search.holders[value] if one.site.is_result and one.call.is_detaching
        )

    def _non_finite(self) -> tuple[Fault, None] | None:
        """NaN matches nothing and spreads, so it is blamed on the call in which it first appears."""
        if self._score.error < math.inf or self._failure.remark or self._failure.site.is_gradient:
            return None
        for holders in self._search.holders.values():
            entry, value = holders[0], holders[0].value
            has_nan = value.dtype.is_floating_point and bool(value.load().isnan().any())
            if has_nan or entry.maker.has_nan_in_padding:
                event: Event | None = None if has_nan else "nan_in_padding"
                fault = Fault(
                    entry.maker, entry, self._failure, self._score, self._replay, event, is_certain=False
                )
                return fault, None
        return None

    def _overwriter(self) -> tuple[Fault, Plan] | None:
        """Writing to an argument is often meant. It is the fault if the reference agrees on doing so."""
        for point, entry in list(self._overwritten_arguments())[-_MOST_OVERWRITES:]:
            plan = replace(self._plan, overwritten={**self._plan.overwritten, point.site: entry.site})
            tried = self._tried(plan)
            if tried and tried.agrees(tried.run.points.get(self._failure.key)):
                return Fault(entry.call, entry, self._failure, self._score, self._replay, "overwrites"), plan
        return None

    def _overwritten_arguments(self) -> Iterator[tuple[Point, Entry]]:
        entries, replay = self._recording.entries, self._replay
        for site, entry in entries.items():
            if site.edge == "overwritten" and self._search.holders[entry.value][0] is entry and site.module:
                before = entries[site._replace(edge="input")].value
                points = [
                    one
                    for one in replay.points[: replay.index[self._failure]]
                    if one.step == self._failure.step and one.site.edge == "input" and one.call.caller
                    if one.counterpart and one.counterpart.values == (before,) and one.shape == before.shape
                ]
                if points and points[-1].site not in self._plan.overwritten:
                    named = [
                        one
                        for one in points
                        if self._search.entry_named(one.site) is entries[site._replace(edge="input")]
                    ]
                    yield (named or points)[-1], entry

    def _main_input(self, call: Call) -> Entry | None:
        return next((one for one in self._entries(call, "input") if one.value.dtype.is_floating_point), None)

    def _entries(self, call: Call, edge: str) -> list[Entry]:
        entries = self._recording.entries.values()
        return [
            one for one in entries if one.call is call and one.site.edge == edge and not one.site.is_gradient
        ]
