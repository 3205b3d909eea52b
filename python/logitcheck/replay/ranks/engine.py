"""Replaying a step: patch it with the ranks' values, measure the floors, and set false alarms aside."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from logitcheck.errors import InputError
from logitcheck.replay.long_sums import SequentialSums
from logitcheck.replay.noise import float32_floor
from logitcheck.replay.outcome import MENDED
from logitcheck.replay.points import Key
from logitcheck.replay.ranks.joining import Joiner
from logitcheck.replay.ranks.outcome import StepReplay
from logitcheck.replay.ranks.patching import Boundary, Intervention, StepBaseline, StepPatcher
from logitcheck.replay.ranks.reference import Arithmetic, CallWatcher, StepReference
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.replay.ranks.substitutes import RankValues
from logitcheck.traces.facts import name_of
from logitcheck.traces.step import RankStep
from logitcheck.traces.store import Store
from logitcheck.verdict.noise import rms

_MOST_ROUNDS = 3


class StepReplayer:
    def __init__(
        self, reference: StepReference, sharding: Sharding, factor: float, is_skipped: Callable[[str], bool]
    ) -> None:
        self.reference, self.sharding = reference, sharding
        self._factor, self._is_skipped = factor, is_skipped
        has_updated = any(step.has_updated for step in sharding.steps)
        self.values, self._joiner = RankValues(sharding, has_updated), Joiner(sharding)
        longest = max((one.shape[1] for one in sharding.tokens.numbers), default=0)
        self.least = max(sharding.least_floor, float(float32_floor(np.array(longest))))
        self.remarks: list[str] = []
        self._exact = Arithmetic(torch.float32, None, True)
        is_stored_wide = sharding.autocast and sharding.steps[0].facts.dtype == torch.float32
        self._as_actual = Arithmetic(
            torch.float32 if is_stored_wide else sharding.computed_dtype, sharding.autocast
        )

    def replay(self) -> StepReplay:
        """The replay whose failures are faults. A tensor that only resembles expected's is left unpatched."""
        replay = self.measured(Intervention())
        for _ in range(_MOST_ROUNDS):
            suspects = {one.key for one in replay.failures if not one.selection}
            if not suspects:
                break
            unpatched = self.experiment(Intervention(unpatched=replay.harmless | suspects), replay)
            harmless = {key for key in suspects if unpatched and _is_harmless(key, replay, unpatched)}
            if not harmless:
                break
            replay = self.measured(Intervention(unpatched=replay.harmless | harmless))
        return replay

    def measured(self, intervention: Intervention, values: RankValues | None = None) -> StepReplay:
        """A replay in float32, with noise floors from another at the ranks' precision."""
        values = values or self.values
        run = StepPatcher(self.sharding, self._joiner, intervention, Store(self.reference.memory))
        may_fail = self._exact.dtype is not None and self.reference.survey.dtype != torch.float32
        if (reference := self._run(self._exact, run, values, may_fail=may_fail)) is None:
            self._exact = Arithmetic()
            self.remarks.append(
                "The one-device step does not run in float32, so its rounding counts as noise."
            )
            return self.measured(intervention, values)
        baseline, floors = self._baseline(run, values)
        for boundary in run.boundaries.values():
            boundary.own = None
        options = self.least, self._factor, self._is_skipped, frozenset(intervention.unpatched)
        return StepReplay(run, reference, baseline, floors, *options)

    def experiment(
        self, intervention: Intervention, known: StepReplay, buffers: Mapping[str, Tensor] | None = None
    ) -> StepReplay | None:
        """A replay that is judged by the floors of a `known` one. None if the step crashes on it."""
        run = StepPatcher(self.sharding, self._joiner, intervention, None)
        step = self._run(self._exact, run, replace(self.values, buffers=buffers or {}), may_fail=True)
        return replace(known, run=run, reference=step) if step else None

    def _baseline(self, run: StepPatcher, values: RankValues) -> tuple[RankStep, dict[Key, np.ndarray]]:
        is_repeat = self._as_actual[:2] == self._exact[:2] or self._exact.dtype is None
        watcher = StepBaseline(run.boundaries, perturbs=is_repeat)
        with SequentialSums() if is_repeat else nullcontext():
            step = self._run(self._as_actual, watcher, values, may_fail=self._as_actual != self._exact)
        if step:
            return step, watcher.floors
        name, self._as_actual = name_of(self.sharding.dtype), self._exact
        self.remarks.append(f"The one-device step does not run in {name}, so that dtype's noise is assumed.")
        return self._baseline(run, values)

    def _run(
        self, arithmetic: Arithmetic, watcher: CallWatcher, values: RankValues, *, may_fail: bool
    ) -> RankStep | None:
        try:
            return self.reference.run(arithmetic, watcher, values)
        except (InputError, MemoryError, OSError, torch.OutOfMemoryError):
            raise
        except Exception:  # a kernel may refuse a dtype, or a wrong guess, in any way
            if not may_fail:
                raise
            return None


def _is_harmless(key: Key, patched: StepReplay, unpatched: StepReplay) -> bool:
    """Whether the ranks' later tensors fit better without this patch. After a real fault they fit worse."""
    boundary = unpatched.run.boundaries.get(key)
    if boundary is None or unpatched.agreement(boundary) == "right":
        return False
    later = [one for one in unpatched.next_compared(boundary) if unpatched.agreement(one) != "apart"]

    def error(replay: StepReplay, one: Boundary) -> float:
        own = replay.run.boundaries.get(one.key)
        return rms(own.deviation.errors) if own and own.deviation else math.inf

    return all(unpatched.agreement(one) == "right" for one in later) and any(
        error(patched, one) > MENDED * max(error(unpatched, one), unpatched.least) for one in later
    )
