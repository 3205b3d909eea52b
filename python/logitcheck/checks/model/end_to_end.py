"""The logits as the user gets them, against those of a reference that is not patched."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.model.probes.probe import Probe
from logitcheck.logits.comparison import compare
from logitcheck.logits.result import Comparison
from logitcheck.replay.baseline import SameChoices
from logitcheck.replay.engine import Replayer
from logitcheck.replay.matching import on_kernel_device
from logitcheck.replay.noise import float32_floor
from logitcheck.replay.outcome import Replay
from logitcheck.replay.points import Point
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.traces.layout import layout_of
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import PROFILES, Limits
from logitcheck.verdict.noise import against_floor

_ALWAYS = ("non_finite_rows", "infinite_kl_rows")
_KL_PER_SQUARED_ERROR = 8  # for the relative error of a trained model's logits


class EndToEnd(NamedTuple):
    comparison: Comparison
    gates: list[Gate]


class LogitJudge:
    """Holds every probe's logits to the user's `limits`, or without any, the first's to the baseline's KL."""

    def __init__(self, limits: Limits, noise_factor: float, decode: Callable[[int], str] | None) -> None:
        self._limits, self._decode = limits, decode
        self._factor = noise_factor
        self.has_judged = False

    def judge(self, probe: Probe, replayer: Replayer, replay: Replay, has_failed: bool) -> EndToEnd | None:
        points = [
            point for point in replay.points if point.kind == "logits" and point.entry and not point.remark
        ]
        if len(points) != len(probe.reference_steps) or (
            self.has_judged and not (self._limits or has_failed)
        ):
            return None
        self.has_judged, reference = True, replayer.reference
        # Without limits, the reference takes actual's choices of experts, which the replay has judged.
        run = partial(
            _plain_logits, probe, replayer, points, {} if self._limits or has_failed else replay.run.points
        )
        actual = _assembled(probe, [point.entry.value.load() for point in points if point.entry])
        compared = partial(self._compared, probe, actual, run(reference.dtype))
        comparison = (
            compared(limits=self._limits) if self._limits else compared(profile=reference.precision.name)
        )
        gates = [gate for gate in comparison.gates if self._limits or gate.name in _ALWAYS]
        if not (self._limits or has_failed):
            limit = self._least_limit(replay)
            if not comparison.mean_kl <= limit:
                baseline = run(reference.baseline_dtype(reference.precision), is_baseline=True)
                comparison = compared(baseline.nan_to_num(0, neginf=-math.inf))
                assert comparison.baseline_kl is not None
                errors, floors = (
                    one[comparison.mask].nan_to_num(0, 0).double().numpy()
                    for one in (comparison.kl, comparison.baseline_kl)
                )
                reading = against_floor(errors, floors, self._factor, least=1e-30, unit="kl")
                # The gate is on the mean of all rows, so it makes room for those that the rule excuses.
                limit = max(
                    limit, self._factor * reading.bulk_floor + max(comparison.mean_kl - reading.bulk, 0)
                )
            gates.insert(0, Gate("mean_kl", comparison.mean_kl, limit))
        if not any(point.selection for point in replay.points):
            comparison = replace(
                comparison, causes=[one for one in comparison.causes if one.kind != "routing"]
            )
        return EndToEnd(comparison, [replace(gate, where=probe.title) for gate in gates])

    def _least_limit(self, replay: Replay) -> float:
        precision = replay.noise.precision
        if precision.coarsest_floor > LEAST_FLOORS[precision.dtype]:
            floors = [precision.least_floor, *precision.tensor_floors.values()]
            return max(
                PROFILES["relaxed"]["mean_kl"],
                self._factor * _KL_PER_SQUARED_ERROR * sum(one**2 for one in floors),
            )
        growth = (
            max(float32_floor(positions).max() for positions in replay.noise.positions)
            / LEAST_FLOORS[torch.float32]
        )
        least = PROFILES["float32"]["mean_kl"] * float(growth) ** 2
        return least if replay.run.reference.has_baseline else max(least, PROFILES[precision.name]["mean_kl"])

    def _compared(
        self, probe: Probe, actual: Tensor, expected: Tensor, baseline: Tensor | None = None, **options: Any
    ) -> Comparison:
        device = on_kernel_device(actual[:0]).device
        wide = partial(widened, width=max(actual.shape[-1], expected.shape[-1]), device=device)
        if actual.ndim > 2 and probe.counted is not None:
            options |= {
                "mask": probe.counted.to(device),
                "input_ids": probe.ids.numpy(),
                "decode": self._decode,
            }
        return compare(
            wide(actual), wide(expected), baseline=None if baseline is None else wide(baseline), **options
        )


def widened(logits: Tensor, width: int, device: torch.device) -> Tensor:
    """Padded with -inf to `width`, so that any mass on the other side's further columns shows."""
    logits = logits.to(device, torch.float32 if logits.dtype == torch.float64 else logits.dtype)
    missing = width - logits.shape[-1]
    return torch.nn.functional.pad(logits, (0, missing), value=-math.inf) if missing else logits


def _plain_logits(
    probe: Probe,
    replayer: Replayer,
    logits: list[Point],
    points: Any,
    dtype: torch.dtype | None,
    is_baseline: bool = False,
) -> Tensor:
    pieces: list[Tensor] = []
    perturbs = is_baseline and not replayer.reference.has_baseline

    def keep(outputs: dict[str, Tensor]) -> None:
        output, step = outputs[logits[0].site.slot], probe.reference_steps[len(pieces)]
        layout = layout_of(output.shape, step.grid)
        assert layout is not None
        pieces.append(layout.rows(output))

    watcher = (
        SameChoices(points, perturbs=perturbs)
        if perturbs or any(one.selection for one in points.values())
        else None
    )
    replayer.reference.run(
        probe.reference_steps,
        watcher,
        dtype,
        is_baseline=is_baseline,
        keep=keep,
        training=replayer.recordings[0].is_training,
    )
    return _assembled(probe, pieces)


def _assembled(probe: Probe, pieces: list[Tensor]) -> Tensor:
    """Each step's rows in their places in the batch; or end to end, if most places would be empty."""
    rows = torch.cat([piece.to(pieces[0]) for piece in pieces]) if len(pieces) > 1 else pieces[0]
    if probe.counted is None or probe.is_thinned:
        return rows
    places = torch.cat([step.grid.of_judged(step.grid.places) for step in probe.reference_steps if step.grid])
    if not torch.equal(places, torch.arange(probe.counted.numel())):
        rows = rows.new_zeros(probe.counted.numel(), rows.shape[1]).index_copy_(
            0, places.to(rows.device), rows
        )
    return rows.reshape(*probe.counted.shape, -1)
