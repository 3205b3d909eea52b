"""Judging actual's modules on one probe, at one precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from logitcheck.checks.live.blame import Fault, find_fault
from logitcheck.checks.live.precision import Precision
from logitcheck.checks.live.probes.probe import Probe, Step
from logitcheck.checks.live.scoring import Noise, rms
from logitcheck.checks.live.side import Values
from logitcheck.checks.live.stand_ins import StandIns
from logitcheck.checks.live.subjects import Subjects
from logitcheck.checks.live.suspects import Trial
from logitcheck.checks.live.trace.following import Follower, Point
from logitcheck.checks.live.trace.places import Call, Site
from logitcheck.checks.live.trace.recording import Stage
from logitcheck.checks.live.trace.tap import Visitor
from logitcheck.checks.live.trace.twin import Floors, Twin
from logitcheck.checks.live.trail import Trail
from logitcheck.replay.tensors.matching import RADIUS
from logitcheck.runners.models.insides import is_within

_MOST_RELEASES = 3
_LARGEST_RADIUS = 0.5
_CLEARLY_WITHIN = 0.75  # of the limit, on another probe's floors


@dataclass
class Lessons:
    """What one probe has shown about actual's sites, and the next need not find out again."""

    released: set[Site] = field(default_factory=set)
    blurred: set[Site] = field(default_factory=set)
    floors: dict[Site, float] = field(default_factory=dict)  # the twin's, on the last probe that it ran


@dataclass(frozen=True)
class Recording:
    probe: Probe
    reference: Sequence[Stage]  # by the reference's steps
    stages: Sequence[Stage]  # by actual's


class Pass:
    """Actual as it is."""

    def __init__(self, subjects: Subjects, recording: Recording, lessons: Lessons, limit: float) -> None:
        self._subjects, self._recording, self._lessons, self._limit = subjects, recording, lessons, limit
        self._probe = recording.probe
        self.precision = subjects.precision
        self._has_twin = subjects.has_twin

    def trail(self) -> Trail:
        trail = self._scored(self._follow())
        for _ in range(_MOST_RELEASES):
            if not trail.failures:
                break
            unforced = self._follow(may_force=trail.noise.allows)
            if not (harmless := self._scored(unforced).harmless_sites(trail)):
                break
            self._lessons.released |= harmless
            trail = self._scored(self._follow())
        return trail

    def fault(self, trail: Trail) -> Fault:
        def rerun(imposed: Trial, shielded: Call | None = None) -> Trail | None:
            try:
                return Trail(self._follow(imposed, shielded=shielded), trail.noise)
            except Exception:  # a wrong guess may be an index out of range
                return None

        fault = find_fault(trail, rerun, self._subjects.aliases)
        if not (unseen := self._unseen_inside(fault, trail)):
            return fault
        stand_ins = StandIns(
            self._subjects, self.precision.dtype, self._limit * self.precision.coarsest_floor
        )
        with stand_ins.replacing(unseen):
            tried = rerun({})
        is_mended = (
            tried and fault.point.key in tried.scores and tried.agrees(tried.run.points[fault.point.key])
        )
        return replace(fault, module=stand_ins.first_wrong) if is_mended and stand_ins.first_wrong else fault

    def _unseen_inside(self, fault: Fault, trail: Trail) -> list[str]:
        """The modules in the faulty one that gave nothing to compare, and that expected has too."""
        if self._subjects.is_alone or fault.point.site.is_gradient or fault.event:
            return []
        seen = {point.site.module for point in trail.points if point.site.edge == "output"}
        return [
            name
            for name, alias in self._subjects.aliases.items()
            if alias and name not in seen and name != fault.module and is_within(name, fault.module)
        ]

    def _values(self) -> Values:
        return {}

    def _twin_values(self) -> Values:
        return self._subjects.twin()

    def _follow(
        self,
        imposed: Trial | None = None,
        may_force: Callable[[Point], bool] | None = None,
        values: Values | None = None,
        shielded: Call | None = None,
    ) -> Follower:
        radius = min(max(RADIUS, self._limit * self.precision.coarsest_floor), _LARGEST_RADIUS)
        run = Follower(
            self._recording.stages,
            self._subjects.gradients,
            radius,
            self._lessons.released,
            imposed,
            may_force,
            shielded,
        )
        values = self._values() if values is None else values
        self._subjects.actual.run(self._probe.steps, values, run, backward=self._probe.backward)
        return run

    def _scored(self, run: Follower) -> Trail:
        """The twin runs only if the floors that are known do not clear actual."""
        noise, places = self._noise(), self._probe.counted.numel()
        if self.precision.weight_floors:
            noise = replace(noise, precision=replace(self.precision, put_right=run.forced_modules()))
        if not self._has_twin:
            if not (trail := Trail(run, noise)).failures:
                return trail
        elif self._lessons.floors and self._subjects.can_upcast and not self._probe.backward:
            known = {site: np.broadcast_to(floor, places) for site, floor in self._lessons.floors.items()}
            trail = Trail(run, replace(noise, floors=known))
            if all(score.ratio <= _CLEARLY_WITHIN * self._limit for score in trail.scores.values()):
                return trail
        floors = self._floors(run)
        if self._has_twin:
            self._lessons.floors = {
                site: rms(floor[floor > 0]) for site, floor in floors.items() if floor.any()
            }
        return Trail(run, replace(noise, floors=floors))

    def _noise(self) -> Noise:
        stages, positions = self._recording.stages, self._probe.positions
        return Noise(self.precision, self._limit, stages, positions, self.precision.coarsest_floor, {}, set())

    def _floors(self, run: Follower) -> Floors:
        forced = [run.forced_sites(step) for step in range(len(self._probe.steps))]
        reference = self._recording.reference
        if self._probe.plain_steps:
            forced = [set.intersection(*forced)] * len(reference)
        twin = Twin(
            reference, self._subjects.gradients, forced, self._probe.counted.numel(), not self._has_twin
        )
        self._subjects.expected.run(
            self._probe.reference_steps, self._twin_values(), twin, backward=self._probe.backward
        )
        return twin.floors


class UpcastPass(Pass):
    """A 16-bit actual in float32. It raises `NotUpcastError` if actual rounds to 16 bits all the same."""

    def __init__(self, subjects: Subjects, recording: Recording, lessons: Lessons, limit: float) -> None:
        super().__init__(subjects, recording, lessons, limit)
        self.precision, self._has_twin = Precision.of(torch.float32), False
        self._is_inexact = bool(subjects.inexact_tensors())

    def _values(self) -> Values:
        return self._subjects.upcast()

    def _twin_values(self) -> Values:
        return self._subjects.reference()

    def _noise(self) -> Noise:
        # Weights that were rounded otherwise may tip a tie as 16-bit arithmetic does.
        tie_floor = (self._subjects.precision if self._is_inexact else self.precision).least_floor
        return replace(super()._noise(), tie_floor=tie_floor, blurred=self._lessons.blurred)

    def _scored(self, run: Follower) -> Trail:
        if self._is_inexact and Trail(run, self._noise()).failures:
            self._lessons.blurred |= self._blurred_sites(run)
        trail = super()._scored(run)
        if trail.failures:
            self._subjects.actual.run(
                self._probe.steps, self._values(), _HalfWatch(), backward=self._probe.backward
            )
        return trail

    def _blurred_sites(self, run: Follower) -> set[Site]:
        """Those whose errors move when the inexact weights are shaken."""
        values = self._subjects.upcast(shake_inexact=True)
        forced = {key for key, point in run.points.items() if point.is_forced}
        shaken = self._follow(may_force=lambda point: point.key in forced, values=values).points
        return {
            point.site
            for key, point in run.points.items()
            if point.errors is not None and key in shaken and (errors := shaken[key].errors) is not None
            if np.abs(errors - point.errors).max() > self.precision.least_floor
        }


class NotUpcastError(Exception):
    pass


class _HalfWatch(TorchFunctionMode, Visitor):
    def watching(self, index: int, step: Step) -> "_HalfWatch":
        return self

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_floating_point() and result.itemsize <= 2:
            raise NotUpcastError
        return result
