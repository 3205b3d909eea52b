"""The logits of a run without hooks: what the user will get, and a guard against what forcing could hide."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.live.passes import Recording
from logitcheck.checks.live.precision import LEAST_FLOORS
from logitcheck.checks.live.probes.probe import Probe
from logitcheck.checks.live.scoring import float32_floor, is_tie
from logitcheck.checks.live.side import assembled
from logitcheck.checks.live.subjects import Subjects
from logitcheck.checks.live.trace.places import LOGITS
from logitcheck.checks.live.trace.twin import Shaker
from logitcheck.logits.comparison import compare
from logitcheck.logits.result import Comparison
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import PROFILES, Limits

_ALWAYS = ("non_finite_rows", "infinite_kl_rows")
_SPREAD = 8  # KL over the square of the logits' relative error, for a trained model


class WholeRun(NamedTuple):
    comparison: Comparison
    gates: list[Gate]


class LogitJudge:
    """By the user's `limits` if there are any, and otherwise by the twin's KL."""

    def __init__(
        self, subjects: Subjects, limits: Limits, noise_factor: float, decode: Callable[[int], str] | None
    ) -> None:
        self._subjects, self._limits, self._decode = subjects, limits, decode
        self._factor = noise_factor**2  # KL is quadratic in the error
        self._twins_kl: dict[str, float] = {}  # on the last probe that it ran

    def judge(self, logits: Tensor, recording: Recording) -> WholeRun:
        probe = recording.probe
        pieces = [stage.at[LOGITS].load() for stage in recording.reference]
        compared = partial(self._compared, probe, logits, assembled(probe, probe.reference_steps, pieces))
        if self._limits:
            comparison = compared(limits=self._limits)
            gates = list(comparison.gates)
        else:
            comparison, gate = self._against_twin(compared, recording)
            gates = [gate, *(gate for gate in comparison.gates if gate.name in _ALWAYS)]
        if not any(stage.margins for stage in recording.reference):  # the model has no router
            comparison = replace(comparison, causes=[c for c in comparison.causes if c.kind != "routing"])
        return WholeRun(comparison, [replace(gate, where=probe.title) for gate in gates])

    def _against_twin(
        self, compared: Callable[..., Comparison], recording: Recording
    ) -> tuple[Comparison, Gate]:
        subjects, probe = self._subjects, recording.probe
        margins = (margins for stage in recording.reference for _, margins in stage.margins)
        has_ties = any(is_tie(one, subjects.precision.coarsest_floor).any() for one in margins)
        name, least = "median_kl" if has_ties else "mean_kl", self._least_limit(probe, has_ties)
        comparison = compared(profile=subjects.precision.name)
        # The twin need not run again for logits that are well within its last limit.
        if not getattr(comparison, name) <= max(least, self._factor / 3 * self._twins_kl.get(name, 0)):
            shaker = None if subjects.has_twin else Shaker()
            baseline = subjects.expected.logits(probe, probe.reference_steps, subjects.twin(), shaker)
            comparison = compared(baseline.nan_to_num(0, neginf=-math.inf))
            assert comparison.baseline_kl is not None
            noise = comparison.baseline_kl[comparison.mask].nan_to_num(0, 0)
            self._twins_kl[name] = float(noise.median() if has_ties else noise.mean())
        limit = max(least, self._factor * self._twins_kl.get(name, 0))
        return comparison, Gate(name, getattr(comparison, name), limit)

    def _least_limit(self, probe: Probe, has_ties: bool) -> float:
        precision, relaxed = self._subjects.precision, PROFILES["relaxed"]["mean_kl"]
        if precision.coarsest_floor > LEAST_FLOORS[precision.dtype]:
            return max(relaxed, self._factor * _SPREAD * precision.coarsest_floor**2)
        if has_ties:  # one token that is routed otherwise changes all that follow
            return relaxed
        floors = float32_floor(probe.positions)
        least = PROFILES["float32"]["mean_kl"] * float(floors.max() / floors.min()) ** 2
        return least if self._subjects.has_twin else max(least, PROFILES[precision.name]["mean_kl"])

    def _compared(
        self, probe: Probe, actual: Tensor, expected: Tensor, baseline: Tensor | None = None, **options: Any
    ) -> Comparison:
        wide = partial(widened, width=max(actual.shape[-1], expected.shape[-1]), device=actual.device)
        return compare(
            wide(actual),
            wide(expected),
            baseline=None if baseline is None else wide(baseline),
            mask=probe.counted.to(actual.device),
            input_ids=probe.ids,
            decode=self._decode,
            **options,
        )


def widened(logits: Tensor, width: int, device: torch.device) -> Tensor:
    """A padded vocabulary is harmless only if the padding has no mass."""
    logits = logits.to(device, torch.float32 if logits.dtype == torch.float64 else logits.dtype)
    missing = width - logits.shape[-1]
    return torch.nn.functional.pad(logits, (0, missing), value=-math.inf) if missing else logits
