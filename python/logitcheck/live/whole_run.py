"""The logits of a run without hooks: what the user will get, and a guard against what forcing could hide."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.comparison import compare
from logitcheck.checks.result import Comparison
from logitcheck.live.passes import Recording
from logitcheck.live.scoring import float32_floor, is_tie
from logitcheck.live.side import assembled
from logitcheck.live.subjects import Subjects
from logitcheck.live.trace.places import LOGITS
from logitcheck.live.trace.twin import Shaker
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import PROFILES, Limits

_ALWAYS = ("non_finite_rows", "infinite_kl_rows")
_SPREAD = 8  # KL over the square of the logits' relative error, for a trained model


class WholeRun(NamedTuple):
    comparison: Comparison
    gates: list[Gate]


def judge_logits(
    logits: Tensor,
    subjects: Subjects,
    recording: Recording,
    limits: Limits,
    noise_factor: float,
    decode: Callable[[int], str] | None,
) -> WholeRun:
    """By the user's `limits` if there are any, and otherwise by the twin's KL."""
    probe, precision = recording.probe, subjects.precision
    pieces = [stage.at[LOGITS].load() for stage in recording.reference]
    expected = assembled(probe, probe.reference_steps, pieces)
    width = max(logits.shape[-1], expected.shape[-1])

    def compared(baseline: Tensor | None = None, **options: Any) -> Comparison:
        sides = [_widened(side, width, logits.device) for side in (logits, expected)]
        baseline = None if baseline is None else _widened(baseline, width, logits.device)
        return compare(
            *sides, baseline=baseline, mask=probe.counted.to(logits.device), decode=decode, **options
        )

    if limits:
        comparison = compared(limits=limits)
        return WholeRun(comparison, [replace(gate, where=probe.title) for gate in comparison.gates])

    # One token that is routed otherwise changes all that follow, so such a model gets a wide limit.
    is_routed = any(
        is_tie(margins, precision.coarsest_floor).any()
        for stage in recording.reference
        for _, margins in stage.margins
    )
    name = "median_kl" if is_routed else "mean_kl"
    growth = float(float32_floor(probe.positions).max() / float32_floor(probe.positions).min())
    limit = PROFILES["float32"]["mean_kl"] * growth**2
    if precision.coarsest_floor > precision.of(precision.dtype).least_floor:
        limit = max(PROFILES["relaxed"]["mean_kl"], (noise_factor * precision.coarsest_floor) ** 2 * _SPREAD)
    elif is_routed or not subjects.has_twin:
        limit = max(limit, PROFILES["relaxed" if is_routed else precision.name]["mean_kl"])
    comparison = compared(profile=precision.name)
    if subjects.has_twin or getattr(comparison, name) > limit:
        shaker = None if subjects.has_twin else Shaker()
        baseline = subjects.expected.logits(probe, probe.reference_steps, subjects.twin(), shaker)
        comparison = compared(baseline.nan_to_num(0, neginf=-math.inf))
        assert comparison.baseline_kl is not None
        noise = comparison.baseline_kl[comparison.mask].nan_to_num(0, 0)
        # KL is quadratic in the error.
        limit = max(limit, noise_factor**2 * float(noise.median() if is_routed else noise.mean()))
    gates = [
        Gate(name, getattr(comparison, name), limit),
        *(g for g in comparison.gates if g.name in _ALWAYS),
    ]
    return WholeRun(comparison, [replace(gate, where=probe.title) for gate in gates])


def _widened(logits: Tensor, width: int, device: torch.device) -> Tensor:
    """A padded vocabulary is harmless only if the padding has no mass."""
    logits = logits.to(device, torch.float32 if logits.dtype == torch.float64 else logits.dtype)
    missing = width - logits.shape[-1]
    return torch.nn.functional.pad(logits, (0, missing), value=-math.inf) if missing else logits
