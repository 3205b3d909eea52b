"""From the first point that fails to the module that is at fault.

A gross fault leaves tensors that match nothing, and so do harmless things such as another rotary layout.
They are told apart by trial: the reference's value, put in place of a faulty tensor, mends what follows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from logitcheck.checks.live.scoring import Score
from logitcheck.checks.live.suspects import Suspects, Trial
from logitcheck.checks.live.trace.following import Point
from logitcheck.checks.live.trace.places import ROOT, Call, Event
from logitcheck.checks.live.trace.recording import Record
from logitcheck.checks.live.trail import Trail

_MOST_TRIALS = 24
_MOST_SHIELDS = 6


@dataclass(frozen=True)
class Fault:
    module: str
    point: Point
    score: Score
    agreeing: int  # how many modules agreed before it
    record: Record | None  # what the point should have held
    event: Event | None = None  # what the module did, if that is how it was found


class Rerun(Protocol):
    def __call__(self, imposed: Trial, shielded: Call | None = None) -> Trail | None:
        """Follow again, with these values put in and that call given copies. None if actual crashes."""


def find_fault(trail: Trail, rerun: Rerun, aliases: Mapping[str, str]) -> Fault:
    point = trail.failures[0]
    score, record = trail.scores[point.key], point.record
    event: Event | None
    if found := _nan_maker(trail, point) or _overwriter(trail, point, rerun):
        event, culprit = found
    else:
        point, score, record = _first_wrong(trail, rerun, aliases)
        event, culprit = _detacher(trail, point) or (None, _answerable_call(trail, point))
    earlier = [one for one in trail.points[: trail.index[point]] if one.step == point.step]
    agreeing = {one.call.module for one in earlier if one.site.is_result and trail.agrees(one)}
    return Fault(culprit.module, point, score, len(agreeing - {culprit.module}), record, event)


def _first_wrong(
    trail: Trail, rerun: Rerun, aliases: Mapping[str, str]
) -> tuple[Point, Score, Record | None]:
    failure = point = trail.failures[0]
    score, record = trail.scores[failure.key], failure.record
    suspects = Suspects(trail, failure, aliases)
    for trial in islice(suspects.trials(), _MOST_TRIALS):
        if (tried := rerun(trial)) and _mends(trial, tried, trail):
            wrong = [key for key in trial if key in tried.scores and not tried.agrees(tried.run.points[key])]
            point = trail.run.points[[*wrong, *trial][0]]
            score = tried.scores[wrong[0]] if wrong else score
            record = trial[point.key]
            break
    if (indices := suspects.other_count()) and trail.index[indices] < trail.index[point]:
        point, record = indices, None
    # If nothing of the embeddings' width ever agreed, all is wrong from there on, and no trial can mend it.
    earlier = [
        one for one in trail.points[: trail.index[point]] if one.site.edge == "output" and one.width > 1
    ]
    if earlier and not any(
        one.record for one in trail.points[: trail.index[point]] if one.width == earlier[0].width
    ):
        point, record = earlier[0], None
    return point, score, record


def _mends(trial: Trial, tried: Trail, trail: Trail) -> bool:
    failure, start = trail.failures[0], trail.run.points[next(iter(trial))]
    known = {*trial.values(), *(point.record for point in trail.points[: trail.index[start]])}
    for before in trail.between(start, failure):
        now = tried.run.points.get(before.key)
        is_news = now and (before is failure or now.record not in known)
        if now and is_news and tried.agrees(now) and not trail.agrees(before):
            return True
    return False


def _answerable_call(trail: Trail, point: Point) -> Call:
    """A wrong gradient is a call's own fault only if the one that it was given is known to be right."""
    if not point.site.is_gradient:
        return point.maker
    calls = (one.call for one in trail.points if one.call.module == point.maker.module)
    call = next(calls) if point.site.edge == "weight" else point.maker
    outputs = {one.call for one in trail.points if one.site.edge == "output" and not one.site.is_gradient}
    verified = {
        one.call for one in trail.points if one.site.edge == "output" and one.site.is_gradient and one.record
    }
    return next((outer for outer in call.outwards() if outer in verified or outer not in outputs), ROOT)


def _nan_maker(trail: Trail, failure: Point) -> tuple[Event, Call] | None:
    """NaN in the padding's rows shows only in the next module that mixes tokens."""
    calls = _calls_that(trail, "nan_in_padding", failure)
    return ("nan_in_padding", calls[0]) if calls and trail.scores[failure.key].error == float("inf") else None


def _overwriter(trail: Trail, failure: Point, rerun: Rerun) -> tuple[Event, Call] | None:
    """Writing to an argument is often meant, so it is the fault only if the failure goes with a copy."""
    for call in _calls_that(trail, "overwrites", failure)[-_MOST_SHIELDS:]:
        tried = rerun({}, call)
        if tried and failure.key in tried.scores and tried.agrees(tried.run.points[failure.key]):
            return "overwrites", call
    return None


def _detacher(trail: Trail, point: Point) -> tuple[Event, Call] | None:
    """A call inside the blamed one that cut the graph where the reference passes a gradient."""
    stage = trail.noise.stages[point.step]
    for call in _calls_that(trail, "detaches", point) if point.site.is_gradient else ():
        outputs = (one.record for one in trail.points if one.call == call and one.site.edge == "output")
        had_gradient = any(
            record and record.site._replace(is_gradient=True) in stage.at for record in outputs
        )
        if had_gradient and (point.maker in call.outwards() or point.site.edge == "weight"):
            return "detaches", call
    return None


def _calls_that(trail: Trail, event: Event, before: Point) -> list[Call]:
    return [call for count, one, call in trail.run.events if one == event and count <= trail.index[before]]
