"""What a check of a step compared in each phase, what it did not see, and how fine it was."""

import math
from collections.abc import Iterator

from logitcheck.checks.step.data import data_gaps
from logitcheck.checks.step.fault import PHASES, Phase, StepFault, module_words
from logitcheck.checks.step.readings import StepReadings
from logitcheck.checks.step.result import PhaseRun, StepResult
from logitcheck.checks.step.state import weight_gaps
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.traces.facts import name_of
from logitcheck.verdict.gate import Gate


def result_of(
    readings: StepReadings, fault: StepFault | None, obstacle: tuple[str, Phase] | None = None
) -> StepResult:
    """`obstacle` is a gap, with the phase from which on nothing could be judged."""
    end = PHASES.index(fault.phase if fault else obstacle[1]) if fault or obstacle else len(PHASES)  # type: ignore[index]
    phases = [
        _phase(readings, name) if at < end else PhaseRun(name, "not judged") for at, name in enumerate(PHASES)
    ]
    if fault:
        phases[end] = PhaseRun(
            fault.phase, "failed", "", fault.ratio if fault.ratio > readings.factor else math.inf
        )
    gates = [
        Gate(f"{one.name}_noise_ratio", one.ratio, readings.factor) for one in phases if one.ratio is not None
    ]
    return StepResult(
        gates=gates or [Gate("data_noise_ratio", 0.0, readings.factor)],
        gaps=[*(obstacle or ())[:1], *_gaps(readings)],
        resolution=list(_resolution(readings)),
        hints=list(weight_gaps(readings.sharding, readings.skips)) if fault else [],
        fault=fault,
        phases=phases,
        ranks=len(readings.steps),
        tensors=len(readings.replay.scores) + len(readings.final.readings),
    )


def _phase(readings: StepReadings, name: Phase) -> PhaseRun:
    sharding, judge = readings.sharding, readings.gradients
    if name in readings.skipped:
        return PhaseRun(name, "skipped")
    if name == "data":
        found = counted(int((sharding.tokens.uses > 0).sum()), "token" if sharding.is_text else "row")
        return PhaseRun(name, "not judged" if any(data_gaps(sharding)) else "passed", found)
    noun = {"forward": "tensor", "backward": "tensor", "loss": "value"}.get(name, "piece")
    if noun == "tensor":
        ratios = [
            readings.replay.scores[one].ratio for one in readings.agreeing(is_gradient=name == "backward")
        ]
    elif name == "loss":
        ratios = [readings.loss.score.ratio] if readings.loss else []
    elif name == "update":
        ratios = [one.ratio for one in readings.updates]
    else:
        judge = judge if name == "reduce" else readings.final if judge and readings.clips else None
        ratios = [one.score.ratio for one in judge.readings] if judge else []
    is_hidden = name in ("clip", "update") and readings.clips_unseen
    if ratios and max(ratios) <= readings.factor and not (is_hidden and name == "clip"):
        return PhaseRun(name, "passed", counted(len(ratios), noun), max(ratios))
    is_absent = not ratios and not is_hidden and (name in ("clip", "update") or not readings.has_backward)
    return PhaseRun(name, "not run" if is_absent else "not judged")


def _gaps(readings: StepReadings) -> Iterator[str]:
    reference, skipped, steps = readings.replay.reference, readings.skipped, readings.steps
    yield from weight_gaps(readings.sharding, readings.skips)
    yield from () if "data" in skipped else data_gaps(readings.sharding)
    is_joined = any(one.site.is_result for one in readings.agreeing(is_gradient=False))
    if not is_joined and not skipped & {"data", "forward"}:
        yield 'No activation of the ranks could be joined. skip="forward" accepts that.'
    if readings.gradients and (names := readings.gradients.uncovered()):
        yield (
            f"No rank was found to hold all of {some_of(list(map(printable, names)), 3)}, so a gradient was "
            "not compared. Give expected the same weights, or leave these out with skip=."
        )
    if readings.loss is None and "loss" not in skipped and not readings.has_backward:
        yield 'A step returns no loss and runs no backward pass. Return the loss, or give skip="loss".'
    if readings.has_backward and "clip" not in skipped and readings.clips_unseen:
        yield (
            "Gradients are clipped where that cannot be seen, as in a flat copy of them. Turn clipping off "
            'on both sides for this step, or give skip="clip".'
        )
    if any(one.backward_passes for one in steps) and not readings.has_backward and "backward" not in skipped:
        yield 'The one-device step runs no backward pass, and the ranks do. Add it, or give skip="backward".'
    elif any(one.has_updated for one in steps) and not reference.has_updated and "update" not in skipped:
        yield (
            "The one-device step changes no weight of the model that it is given, and the ranks' step does. "
            'Make its optimizer from that model, or give skip="update".'
        )
    if readings.replayer.values.unmatched_state and "update" not in skipped:
        yield (
            "The ranks' optimizer has a state from earlier steps, which the one-device step's could not be "
            'given. Load it there, or give skip="update".'
        )
    if reference.has_later_steps:
        yield "The one-device step trains on after its update, which was not judged. Let both run one step."


def _resolution(readings: StepReadings) -> Iterator[str]:
    replay, dtype = readings.replay, name_of(readings.sharding.dtype)
    size = number(readings.factor * replay.least)
    yield f"In {dtype}, a relative error below {size} in one module would not show."
    apart = [one for one in replay.boundaries if replay.agreement(one) == "apart" and not one.first]
    if modules := list(dict.fromkeys(module_words(one.site.module) for one in apart)):
        yield f"Tensors of {some_of(modules, 3)} could not be joined, and were judged by what follows them."
    if not readings.clips and any(one.unclipped for one in replay.reference.weights.values()):
        yield "Clipping changes nothing in this step, so a fault in it would not show. Lower its limit."
    if any(step.has_later_steps for step in readings.steps):
        yield "The trace holds only the first of several steps."
    yield from readings.replayer.remarks
