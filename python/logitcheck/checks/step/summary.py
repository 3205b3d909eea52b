"""What a check of a step compared in each phase, what it did not see, and how fine it was."""

import math
from collections.abc import Iterator

from logitcheck.checks.step.comparison import StepComparison
from logitcheck.checks.step.data import data_gaps
from logitcheck.checks.step.fault import PHASES, Phase, StepFault, module_words
from logitcheck.checks.step.result import PhaseRun, StepResult
from logitcheck.checks.step.state import weight_gaps
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.traces.facts import name_of
from logitcheck.verdict.gate import Gate


def result_of(
    comparison: StepComparison, fault: StepFault | None, obstacle: tuple[str, Phase] | None = None
) -> StepResult:
    """`obstacle` is a gap, with the phase from which on nothing could be judged."""
    end = PHASES.index(fault.phase if fault else obstacle[1]) if fault or obstacle else len(PHASES)  # type: ignore[index]
    phases = [
        _phase(comparison, name) if at < end else PhaseRun(name, "not judged")
        for at, name in enumerate(PHASES)
    ]
    if fault:
        phases[end] = PhaseRun(
            fault.phase, "failed", "", fault.ratio if fault.ratio > comparison.factor else math.inf
        )
    gates = [
        Gate(f"{one.name}_noise_ratio", one.ratio, comparison.factor)
        for one in phases
        if one.ratio is not None
    ]
    return StepResult(
        gates=gates or [Gate("data_noise_ratio", 0.0, comparison.factor)],
        gaps=[*(obstacle or ())[:1], *_gaps(comparison)],
        resolution=list(_resolution(comparison)),
        hints=list(weight_gaps(comparison.sharding, comparison.skips)) if fault else [],
        fault=fault,
        phases=phases,
        ranks=len(comparison.steps),
        tensors=len(comparison.replay.scores) + len(comparison.final.pieces),
    )


def _phase(comparison: StepComparison, name: Phase) -> PhaseRun:
    sharding, judge = comparison.sharding, comparison.gradients
    if name in comparison.skipped:
        return PhaseRun(name, "skipped")
    if name == "data":
        found = counted(int((sharding.tokens.uses > 0).sum()), "token" if sharding.is_text else "row")
        return PhaseRun(name, "not judged" if any(data_gaps(sharding)) else "passed", found)
    noun = {"forward": "tensor", "backward": "tensor", "loss": "value"}.get(name, "piece")
    if noun == "tensor":
        ratios = [
            comparison.replay.scores[one].ratio for one in comparison.agreeing(is_gradient=name == "backward")
        ]
    elif name == "loss":
        ratios = [comparison.loss.score.ratio] if comparison.loss else []
    elif name == "update":
        ratios = [one.ratio for one in comparison.updates]
    else:
        judge = judge if name == "reduce" else comparison.final if judge and comparison.clips else None
        ratios = [one.score.ratio for one in judge.pieces] if judge else []
    is_hidden = name in ("clip", "update") and comparison.clips_unseen
    if ratios and max(ratios) <= comparison.factor and not (is_hidden and name == "clip"):
        return PhaseRun(name, "passed", counted(len(ratios), noun), max(ratios))
    is_absent = not ratios and not is_hidden and (name in ("clip", "update") or not comparison.has_backward)
    return PhaseRun(name, "not run" if is_absent else "not judged")


def _gaps(comparison: StepComparison) -> Iterator[str]:
    reference, skipped, steps = comparison.replay.reference, comparison.skipped, comparison.steps
    yield from weight_gaps(comparison.sharding, comparison.skips)
    yield from () if "data" in skipped else data_gaps(comparison.sharding)
    is_joined = any(one.site.is_result for one in comparison.agreeing(is_gradient=False))
    if not is_joined and not skipped & {"data", "forward"}:
        yield 'No activation of the ranks could be joined. skip="forward" accepts that.'
    if comparison.gradients and (names := comparison.gradients.uncovered()):
        yield (
            f"No rank was found to hold all of {some_of(list(map(printable, names)), 3)}, so a gradient was "
            "not compared. Give expected the same weights, or leave these out with skip=."
        )
    if comparison.loss is None and "loss" not in skipped and not comparison.has_backward:
        yield 'A step returns no loss and runs no backward pass. Return the loss, or give skip="loss".'
    if comparison.has_backward and "clip" not in skipped and comparison.clips_unseen:
        yield (
            "Gradients are clipped where that cannot be seen, as in a flat copy of them. Turn clipping off "
            'on both sides for this step, or give skip="clip".'
        )
    if (
        any(one.backward_passes for one in steps)
        and not comparison.has_backward
        and "backward" not in skipped
    ):
        yield 'The one-device step runs no backward pass, and the ranks do. Add it, or give skip="backward".'
    elif any(one.has_updated for one in steps) and not reference.has_updated and "update" not in skipped:
        yield (
            "The one-device step changes no weight of the model that it is given, and the ranks' step does. "
            'Make its optimizer from that model, or give skip="update".'
        )
    if comparison.replayer.values.unmatched_state and "update" not in skipped:
        yield (
            "The ranks' optimizer has a state from earlier steps, which the one-device step's could not be "
            'given. Load it there, or give skip="update".'
        )
    if reference.has_later_steps:
        yield "The one-device step trains on after its update, which was not judged. Let both run one step."


def _resolution(comparison: StepComparison) -> Iterator[str]:
    replay, dtype = comparison.replay, name_of(comparison.sharding.dtype)
    size = number(comparison.factor * replay.least)
    yield f"In {dtype}, a relative error below {size} in one module would not show."
    apart = [one for one in replay.boundaries if replay.agreement(one) == "apart" and not one.first]
    if modules := list(dict.fromkeys(module_words(one.site.module) for one in apart)):
        yield f"Tensors of {some_of(modules, 3)} could not be joined, and were judged by what follows them."
    if not comparison.clips and any(one.unclipped for one in replay.reference.weights.values()):
        yield "Clipping changes nothing in this step, so a fault in it would not show. Lower its limit."
    if any(step.has_later_steps for step in comparison.steps):
        yield "The trace holds only the first of several steps."
    yield from comparison.replayer.remarks
