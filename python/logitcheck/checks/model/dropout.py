"""Judging a training step in which the two sides draw different random numbers.

The reference is patched with actual's value at each boundary, however far off that is. A module that draws no
random numbers is then judged as usual. One that does must have the reference's mean and spread over ten runs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.model.replaying import ProbeReplayer, Recorded, Replayed
from logitcheck.replay.blame import Event, Fault
from logitcheck.replay.links import Link
from logitcheck.replay.noise import Score
from logitcheck.replay.outcome import Replay
from logitcheck.replay.points import Key, Plan, Point
from logitcheck.runners.module import Outputs
from logitcheck.traces.recording import Recording, Site
from logitcheck.verdict.noise import rms

_RUNS = 10
_SIGMAS = 6.0
_RANDOM = 20  # a module that varies by more than so many least floors draws random numbers
_OTHER_SEEDS = 100
_CPU, _NONE = torch.device("cpu"), np.zeros(0, bool)


class OtherPathsError(Exception):
    """The random numbers decide which modules run."""


class DropoutVerdict(NamedTuple):
    fault: Fault | None
    resolution: float = 0.0  # the relative error that would show in the mean of every module that draws


def random_sides(replays: ProbeReplayer, recorded: Recorded) -> list[str]:
    """Those whose outputs depend on the seed."""
    probe, request, trace = recorded
    other = replays.again(recorded, variation=request.variation._replace(seed=1)).trace
    ours = [[one.value.load() for one in run.recordings[0].outputs().values()] for run in (trace, other)]
    theirs: list[Outputs] = []
    for seed in (0, 1):
        variation = replays.variations(probe)[1]._replace(seed=seed)
        replays.models.expected.run(probe.steps[:1], training=True, variation=variation, keep=theirs.append)
    runs = {"actual": ours, "expected": [list(outputs.values()) for outputs in theirs]}
    return [side for side, (first, second) in runs.items() if not all(map(torch.equal, first, second))]


def by_spread(replays: ProbeReplayer, training: Recorded, in_eval: Replayed) -> DropoutVerdict:
    """`in_eval` is the same step in eval mode, which has passed. It says which tensors are counterparts."""
    plan = _plan(replays, training, in_eval.replay)
    replay = replays.replayer(training, baseline_seed=_OTHER_SEEDS).measured(plan)
    least = replay.noise.precision.least_floor
    scored = {
        one.key: one for one in replay.points if one.key in replay.scores and one.entry and not one.first
    }
    random = {key for key in scored if _RANDOM * least < replay.scores[key].floor < math.inf}
    random -= {key for key in random if scored[key].kind == "choice"}
    samples, resolution = _samples(replays, training, plan, random), 0.0
    for key, point in scored.items():
        if key not in random or not math.isfinite(replay.scores[key].error):
            if not replay.agrees(point):
                return DropoutVerdict(_fault(point, replay.scores[key], replay))
            continue
        slopes, ours, theirs = np.stack(samples[key], 1)
        if np.isnan(slopes).any():
            return DropoutVerdict(_fault(point, Score(math.inf, math.inf, least, _NONE), replay))
        bias, chance = abs(slopes.mean()), max(_chance(slopes), replay.noise.limit * least)
        if bias > chance:
            return DropoutVerdict(
                _fault(point, Score(replay.noise.limit * bias / chance, bias, chance, _NONE), replay, "bias")
            )
        gap, chance_of_gap = (
            abs((ours - theirs).mean()),
            max(_chance(ours - theirs), _RANDOM * least * theirs.mean()),
        )
        if gap > chance_of_gap:
            sizes = (rms(np.sqrt(one.ravel())) for one in (ours, theirs))
            score = Score(replay.noise.limit * gap / chance_of_gap, next(sizes), next(sizes), _NONE)
            return DropoutVerdict(_fault(point, score, replay, "dropout"))
        resolution = max(resolution, chance if point.site.edge != "weight" else 0)
    return DropoutVerdict(_other_mask_in_backward(replays, replay), resolution)


def _plan(replays: ProbeReplayer, training: Recorded, in_eval: Replay) -> Plan:
    sites = _boundaries(in_eval.points)
    replayer = replays.replayer(training)
    unpatched = replayer.run_reference(Plan(never_patched=sites), stores=False).points
    # The reference's tensors that are handed on unchanged in eval mode, but meet a dropout in training.
    dropped = {
        point.first.site
        for point in in_eval.points
        if point.first and point.key in unpatched and not unpatched[point.key].first
    }
    patches = dict(_certain_links(in_eval, training.trace.recordings[0], dropped))
    # In eval mode a dropout hands its input back, so no gradient was seen to cross it.
    search, classes = replayer.searches[0], replays.models.expected.facts.classes
    for site in (point.site for point in unpatched.values() if point.site.is_gradient):
        output = search.entry_named(Site(*site[:2], "output", "0"))
        if output and classes.get(site.module) == "Dropout":
            crossing = (
                one for one in search.recording.entries if one[:2] == output.site[:2] and one.is_gradient
            )
            if own := next((one for one in crossing if one.edge == site.edge), None):
                patches[site] = Link((own,))
    return Plan(patches, (sites | _boundaries(unpatched.values())) - patches.keys())


def _boundaries(points: Iterable[Point]) -> set[Site]:
    return {point.site for point in points if point.kind != "choice"}


def _certain_links(in_eval: Replay, training: Recording, dropped: Set[Site]) -> Iterator[tuple[Site, Link]]:
    """The counterparts in eval mode that hold in training too: there a dropout's input equals its output."""
    search = in_eval.run.searches[0]
    for point in in_eval.points:
        if point.counterpart is None or point.is_final or point.kind in ("indices", "choice"):
            continue
        namesake, forward = (
            search.namesake(point.site, point.shape),
            in_eval.run.points[0, point.site.forward],
        )
        if namesake and namesake.holds_the_same(point.counterpart):
            yield point.site, namesake.link
        elif not point.first and forward.counterpart and (forward.first or forward).site not in dropped:
            groups = (search.holders[value] for value in forward.counterpart.values)
            held = (
                {getattr(training.entries.get(one.site), "value", None) for one in group} for group in groups
            )
            if all(len(values) == 1 for values in held):
                yield point.site, point.counterpart.link


def _samples(
    replays: ProbeReplayer, training: Recorded, plan: Plan, keys: Set[Key]
) -> dict[Key, list[np.ndarray]]:
    """The `_statistics` of each run. Both sides have one seed, in case that gives equal masks."""
    samples, path = defaultdict(list), [call.module for call in training.trace.recordings[0].calls]
    for seed in range(1, _RUNS + 1):
        run = replays.again(training, variation=training.request.variation._replace(seed=seed))
        same, other = (
            replays.replayer(run, seed=one).run_reference(plan, stores=True).points
            for one in (seed, seed + _OTHER_SEEDS)
        )
        if [call.module for call in run.trace.recordings[0].calls] != path:
            raise OtherPathsError
        for key in keys:
            first, second = same.get(key), other.get(key)
            if not (first and second and first.counterpart and first.own and second.own):
                raise OtherPathsError
            tensors = first.counterpart.load(_CPU), first.own(), second.own()
            width = min(one.shape[1] for one in tensors)
            samples[key].append(_statistics(*(one[:, :width].cpu().float() for one in tensors)))
    return samples


def _statistics(actual: Tensor, reference: Tensor, third: Tensor) -> np.ndarray:
    """`[3, rows]`: the two sides' difference along a third run, and each side's squared distance from it."""
    if actual.isnan().any():  # below, NaN is only what a masked logit gives
        return np.full((3, len(actual)), np.nan)
    size = third.square().sum(1).mean().clamp(min=1e-30)
    products = (actual - reference) * third, (actual - third).square(), (reference - third).square()
    return (torch.stack([one.sum(1) for one in products]) / size).nan_to_num(0, 0, 0).double().numpy()


def _chance(values: np.ndarray) -> float:
    """How far from 0 their mean may lie. Rows need not be independent, so the runs' own means count too."""
    errors = (one.std(ddof=1) / math.sqrt(len(one)) for one in (values.ravel(), values.mean(1)))
    return float(_SIGMAS * max(next(errors), next(errors) / 1.5))


def _other_mask_in_backward(replays: ProbeReplayer, replay: Replay) -> Fault | None:
    """A new mask has the right mean and spread. But what a dropout has dropped can get no gradient."""
    classes = replays.models.expected.facts.classes
    for point in replay.points:
        if not (point.site.is_gradient and point.site.edge == "input" and point.entry and point.counterpart):
            continue
        sites = point.site.forward, Site(*point.site[:2], "output", "0")
        given, made = (getattr(replay.run.points.get((0, site)), "counterpart", None) for site in sites)
        if classes.get(point.site.module) == "Dropout" and given and made:
            is_dropped = (given.load(_CPU) != 0) & (made.load(_CPU) == 0)
            if point.counterpart.load(_CPU)[is_dropped].any():
                return _fault(point, Score(math.inf, 1.0, 0.0, _NONE), replay, "mask")
    return None


def _fault(point: Point, score: Score, replay: Replay, event: Event | None = None) -> Fault:
    assert point.entry is not None
    call, calls = point.entry.maker, replay.run.searches[0].recording.calls
    if point.site.edge == "weight":
        call = next((one for one in calls if one.module == point.site.module.rpartition(".")[0]), call)
    return Fault(call, point.entry, point, score, replay, event)
