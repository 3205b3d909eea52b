"""Judging a training step in which the two sides draw other random numbers.

The reference is given actual's value at each boundary, however far off that is. A module that draws nothing
is then judged as ever. One that does must lie as far from the reference as a second run of the reference
does.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace

import numpy as np
import torch

from logitcheck.checks.model.passes import Pass, Passes, Recorded
from logitcheck.replay.blame import Fault
from logitcheck.replay.links import Link
from logitcheck.replay.noise import Score
from logitcheck.replay.outcome import Replay
from logitcheck.replay.points import Plan, Point
from logitcheck.runners.module import Outputs
from logitcheck.traces.recording import Recording, Site
from logitcheck.verdict.noise import rms

_RUNS = 12
_SIGMAS = 6.0
_RANDOM = 20  # least floors: a module that varies by more draws random numbers


class OtherPathsError(Exception):
    """The random numbers decide which modules run."""


def random_sides(passes: Passes, recorded: Recorded) -> list[str]:
    """Those whose outputs depend on the seed."""
    probe, request, trace = recorded
    other = passes.again(recorded, variation=request.variation._replace(seed=1)).trace
    ours = [[one.value.load() for one in run.recordings[0].outputs().values()] for run in (trace, other)]
    theirs: list[Outputs] = []
    for seed in (0, 1):
        variation = passes.variations(probe)[1]._replace(seed=seed)
        passes.subjects.expected.run(probe.steps[:1], training=True, variation=variation, keep=theirs.append)
    runs = {"actual": ours, "expected": [list(outputs.values()) for outputs in theirs]}
    return [side for side, (first, second) in runs.items() if not all(map(torch.equal, first, second))]


def fault_by_spread(passes: Passes, training: Recorded, calm: Pass) -> Fault | None:
    """`calm` is the same step in eval mode, which has passed. It says which tensors are counterparts."""
    sites = {point.site for point in calm.replay.points if point.kind != "choice"}
    unpatched = passes.replayer(training).follow(Plan(released=sites), keeps=False).points
    # The reference's tensors that its dropout changes on their way, and that are handed on in eval mode.
    dropped = {
        point.first.site
        for point in calm.replay.points
        if point.first and point.key in unpatched and not unpatched[point.key].first
    }
    forced = dict(_certain_links(calm.replay, training.trace.recordings[0], dropped))
    plan = Plan(forced, sites - forced.keys())
    repeated = passes.again(training, steps=[training.probe.steps[0]] * _RUNS, backward=False)
    forward = passes.replayer(repeated, seed=1, baseline_seed=2).measured(plan)
    by_site: dict[Site, list[Point]] = defaultdict(list)
    for point in forward.points:
        if point.key in forward.scores and not point.first and point.entry:
            by_site[point.site].append(point)
    paths = {tuple(call.module for call in one.calls) for one in repeated.trace.recordings}
    if len(paths) > 1 or any(len(points) < _RUNS for points in by_site.values()):
        raise OtherPathsError
    for points in by_site.values():
        if fault := _fault_at(points, forward):
            return fault
    backward = passes.replayer(training, seed=1, baseline_seed=2).measured(plan)
    for point in backward.failures:
        # The largest of a few random errors says nothing, so the bulk alone is judged.
        score = backward.scores[point.key]
        if point.site.is_gradient and point.entry and not score.error <= backward.noise.limit * score.floor:
            return Fault(point.entry.maker, point.entry, point, score, backward)
    return None


def _certain_links(calm: Replay, training: Recording, dropped: Set[Site]) -> Iterator[tuple[Site, Link]]:
    """Without a namesake, it is open whether a tensor stands before a dropout or behind it."""
    search = calm.run.searches[0]
    for point in calm.points:
        if point.counterpart is None or point.is_final or point.kind in ("indices", "choice"):
            continue
        if (namesake := search.namesake(point.site, point.shape)) and namesake.holds_the_same(
            point.counterpart
        ):
            yield point.site, namesake.link
        elif not (point.first or point.site.is_gradient or point.site in dropped):
            groups = (search.holders[value] for value in point.counterpart.values)
            held = (
                {getattr(training.entries.get(one.site), "value", None) for one in group} for group in groups
            )
            if all(len(values) == 1 for values in held):
                yield point.site, point.counterpart.link


def _fault_at(points: list[Point], replay: Replay) -> Fault | None:
    noise, first = replay.noise, points[0]
    assert first.entry is not None
    scores = [replay.scores[point.key] for point in points]
    errors = np.stack([point.errors for point in points if point.errors is not None])
    floors = np.stack([noise.floors.get(point.key, np.zeros(errors.shape[1])) for point in points])
    if scores[0].floor == math.inf:
        return None
    if first.kind == "choice" or rms(floors.ravel()) < _RANDOM * noise.precision.least_floor:
        wrong = next((point for point in points if not replay.agrees(point)), None)
        return (
            Fault(first.entry.maker, wrong.entry, wrong, replay.scores[wrong.key], replay) if wrong else None
        )
    # Rows need not be independent, as when whole sequences are dropped, so the runs must say the same.
    gaps = errors**2 - floors**2
    sigmas = min(_sigmas(gaps.ravel()), 1.5 * _sigmas(gaps.mean(1)))
    score = Score(noise.limit * sigmas / _SIGMAS, rms(errors.ravel()), rms(floors.ravel()), np.zeros(0, bool))
    fault = Fault(first.entry.maker, first.entry, first, score, replay, "dropout")
    if not np.isfinite(errors).all():
        return replace(fault, score=score._replace(ratio=math.inf), event=None)
    return fault if sigmas > _SIGMAS else None


def _sigmas(values: np.ndarray) -> float:
    """How many standard errors their mean lies from 0."""
    return float(abs(values.mean()) * math.sqrt(len(values)) / max(values.std(ddof=1), 1e-30))
