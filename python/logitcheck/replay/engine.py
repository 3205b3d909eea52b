"""Judging one trace: replay, measure the floors, and set aside what only looks like a fault."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.replay.baseline import Baseline, Floors
from logitcheck.replay.columns import FEWEST_ROWS
from logitcheck.replay.last_bits import rounded_again, truncated, truncates
from logitcheck.replay.links import KnownSites
from logitcheck.replay.matching import RADIUS
from logitcheck.replay.noise import Noise
from logitcheck.replay.outcome import Replay
from logitcheck.replay.points import Plan
from logitcheck.replay.precision import Precision
from logitcheck.replay.reference import Reference
from logitcheck.replay.reference_run import ReferenceRun, StopReplay
from logitcheck.replay.search import Search
from logitcheck.replay.ties import with_hidden_choices
from logitcheck.runners.runner import Variation
from logitcheck.traces.operations import OperationLog
from logitcheck.traces.recording import Recording
from logitcheck.traces.store import Store

_MOST_RETRIES = 3
_LARGEST_RADIUS = 0.5
_CLEARLY_WITHIN = 0.75  # of the limit, on another probe's floors


class Settings(NamedTuple):
    limit: float  # how many times its floor an error may be
    memory: int  # the bytes of the reference's values that may stay in memory
    room: float  # and that may be kept at all
    reuses_floors: bool = False  # a finer run follows, so another probe's floors may clear this one
    variation: Variation = Variation()  # expected's, to match actual's
    baseline_seed: int | None = None  # if it is to draw other random numbers than the reference


class Replayer:
    """`recordings` are actual's at `precision`. The reference is run on their steps."""

    def __init__(
        self,
        reference: Reference,
        recordings: Sequence[Recording],
        precision: Precision,
        known_sites: KnownSites,
        settings: Settings,
        *,
        backward: bool,
    ) -> None:
        self.reference, self.recordings, self.precision = reference, recordings, precision
        self.searches = [Search(recording, reference.renaming, known_sites) for recording in recordings]
        self._known, self._settings = known_sites, settings
        self._steps = [recording.step for recording in recordings]
        self._is_backward = backward
        self.jitter: Floors = {}
        self._baseline_dtype = reference.baseline_dtype(precision)
        self._perturbs = self._baseline_dtype == reference.dtype
        self._may_reuse = settings.reuses_floors and not self._is_backward and not self._perturbs

    def judged(self, plan: Plan | None = None) -> Replay:
        """The replay whose failures are faults."""
        replay = self._scored(
            self.run_reference(plan or Plan(), stores=not self._perturbs and not self._has_floors())
        )
        if replay.failures and (found := with_hidden_choices(replay, self.trial)):
            replay = self._scored(self.run_reference(found, stores=True))
        for _ in range(_MOST_RETRIES):
            if not replay.failures:
                break
            plan = replay.run.plan
            unpatched = self._scored(
                self.run_reference(replace(plan, may_patch=replay.noise.allows), stores=not self._perturbs)
            )
            harmless = unpatched.harmless_sites(replay)
            has_padding = any(step.grid and step.grid.judged is not None for step in self._steps)
            padded = unpatched.padded_sites() if has_padding else set()
            if not (harmless or padded):
                break
            self._known.never_patched |= harmless
            replay = self._scored(
                self.run_reference(
                    replace(plan, never_patched=plan.never_patched | padded), stores=not self._perturbs
                )
            )
        self._learn(replay)
        return replay

    def measured(self, plan: Plan) -> Replay:
        """With floors of its own, and nothing set aside."""
        return self._with_baseline(self.run_reference(plan, stores=True))

    def trial(self, plan: Plan, known: Replay) -> Replay | None:
        """A replay that is judged by the floors of a `known` one. None if the reference crashes on it."""
        try:
            run = self.run_reference(plan, stores=False)
        except (MemoryError, OSError, torch.OutOfMemoryError):
            raise
        except Exception:  # a wrong guess may be an index out of range
            return None
        usual = max((floor for site, floor in known.noise.pooled.items() if floor < RADIUS), default=0.0)
        assumed = {point.site: known.noise.pooled.get(point.site, usual) for point in run.points.values()}
        return Replay(run, replace(self._noise(run), floors=known.noise.floors, assumed=assumed))

    def run_reference(self, plan: Plan, *, stores: bool, log: OperationLog | None = None) -> ReferenceRun:
        radius = min(max(RADIUS, self._settings.limit * self.precision.coarsest_floor), _LARGEST_RADIUS)
        store = Store(self._settings.memory, self._settings.room) if stores else None
        options = {"store": store, "with_gradients": self._is_backward, "log": log}
        run = ReferenceRun(self.reference, self.searches, self._known, radius, plan, **options)  # type: ignore[arg-type]
        with suppress(StopReplay):
            self._run(run, run, is_baseline=False)
            if self._is_backward:
                run.finish_weights()
        if store:
            store.check()
        return run

    def _run(self, watcher: ReferenceRun | Baseline, run: ReferenceRun, *, is_baseline: bool) -> None:
        variation, seed = self._settings.variation, self._settings.baseline_seed
        self.reference.run(
            self._steps,
            watcher,
            self._baseline_dtype if is_baseline else self.reference.dtype,
            run.plan.substitutes,
            is_baseline=is_baseline,
            cotangents=run.cotangents if self._is_backward else None,
            training=self.recordings[0].is_training,
            variation=variation._replace(seed=seed) if is_baseline and seed else variation,
        )

    def _has_floors(self) -> bool:
        return self._may_reuse and bool(self._known.floors)

    def _scored(self, run: ReferenceRun) -> Replay:
        """The baseline runs only if the floors that are known do not clear actual."""
        noise = self._noise(run)
        if self._perturbs or self._has_floors():
            replay = Replay(run, replace(noise, assumed={} if self._perturbs else self._known.floors))
            bulk = noise.limit * (1 if self._perturbs else _CLEARLY_WITHIN)
            if not replay.failures and all(one.error <= bulk * one.floor for one in replay.scores.values()):
                run.free_own_values()
                return replay
        replay = self._with_baseline(run if run.has_own_values else self.run_reference(run.plan, stores=True))
        if not self._perturbs and not run.plan.may_patch:
            self._known.floors = replay.noise.pooled
        return replay

    def _with_baseline(self, run: ReferenceRun) -> Replay:
        baseline = Baseline(
            run.points,
            self.reference.gradients,
            perturbs=self._perturbs,
            with_gradients=self._is_backward,
            disturb=self._last_bit(run),
        )
        self._run(baseline, run, is_baseline=True)
        noise = replace(self._noise(run), floors=baseline.floors)
        run.free_own_values()
        return Replay(run, noise)

    def _last_bit(self, run: ReferenceRun) -> Callable[[Tensor], Tensor] | None:
        if self._perturbs:
            return None
        if self._known.truncates is None:
            self._known.truncates = truncates(run.points.values(), self.precision.dtype)
        if self._known.truncates:
            return truncated
        return rounded_again if self.reference.sees_rounded_copies else None

    def _noise(self, run: ReferenceRun) -> Noise:
        counterparts = (one.counterpart for one in run.points.values() if one.patch and one.counterpart)
        patched = {entry.value for one in counterparts for entry in one.entries}
        grids = [step.grid for step in self._steps]
        return Noise(
            self.precision,
            self._settings.limit,
            [grid.of_judged(grid.positions).numpy() if grid else np.zeros(0) for grid in grids],
            [self.precision.raised_floors(recording, patched) for recording in self.recordings],
            jitter=self.jitter,
        )

    def _learn(self, replay: Replay) -> None:
        for point in replay.points:
            if point.site.is_gradient or point.first or point.is_final:
                continue
            if point.counterpart and replay.agrees(point):
                if not point.counterpart.holds_the_same(
                    self.searches[point.step].namesake(point.site, point.shape)
                ):
                    self._known.learn(point.site, point.counterpart.link)
            elif not replay.failures and point.shape[0] >= FEWEST_ROWS:
                self._known.searched.add(point.site)
