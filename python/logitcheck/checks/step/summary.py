"""What a check of a step compared in each phase, what it did not see, and how fine it was."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from logitcheck.checks.step.comparison import StepComparison
from logitcheck.checks.step.data import data_gaps
from logitcheck.checks.step.fault import PHASES, Phase, StepFault, module_words
from logitcheck.checks.step.result import PhaseRun, StepResult
from logitcheck.checks.step.state import weight_gaps
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.traces.facts import name_of
from logitcheck.verdict.gate import Gate


class Obstacle(NamedTuple):
    """A gap, with the phase from which on nothing could be judged."""

    phase: Phase
    gap: str


def result_of(comparison: StepComparison, end: StepFault | Obstacle | None) -> StepResult:
    fault = end if isinstance(end, StepFault) else None
    count = PHASES.index(end.phase) if end else len(PHASES)
    phases = [_phase(comparison, name) for name in PHASES[:count]]
    phases += [PhaseRun(name, "not judged") for name in PHASES[count:]]
    if fault:
        ratio = fault.ratio if fault.ratio > comparison.factor else math.inf
        phases[count] = PhaseRun(fault.phase, "failed", "", ratio)
    gaps = [end.gap] if isinstance(end, Obstacle) else []
    gaps += _gaps(comparison)
    is_compared = comparison.final.names and any(one.status == "passed" for one in phases[1:])
    if not (fault or gaps or is_compared):
        gaps.append("skip leaves out every weight or every phase, so nothing was compared. Skip less.")
    gates = [
        Gate(f"{one.name}_noise_ratio", one.ratio, comparison.factor)
        for one in phases
        if one.ratio is not None
    ]
    return StepResult(
        gates=gates or [Gate("data_noise_ratio", 0.0, comparison.factor)],
        gaps=gaps,
        resolution=list(_resolution(comparison)),
        hints=list(weight_gaps(comparison.sharding, comparison.skips)) if fault else [],
        fault=fault,
        phases=phases,
        ranks=len(comparison.steps),
        tensors=len(comparison.replay.scores) + len(comparison.final.pieces),
    )


def _phase(comparison: StepComparison, name: Phase) -> PhaseRun:
    sharding = comparison.sharding
    if name in comparison.skipped:
        return PhaseRun(name, "skipped")
    if name == "data":
        found = counted(int((sharding.tokens.uses > 0).sum()), "token" if sharding.is_text else "row")
        return PhaseRun(name, "not judged" if any(data_gaps(sharding)) else "passed", found)
    ratios = _ratios(comparison, name)
    is_hidden = name in ("clip", "update") and comparison.clips_unseen
    if ratios and max(ratios) <= comparison.factor and not (is_hidden and name == "clip"):
        noun = {"forward": "tensor", "backward": "tensor", "loss": "value"}.get(name, "piece")
        return PhaseRun(name, "passed", counted(len(ratios), noun), max(ratios))
    is_absent = not ratios and not is_hidden and (name in ("clip", "update") or not comparison.has_backward)
    return PhaseRun(name, "not run" if is_absent else "not judged")


def _ratios(comparison: StepComparison, name: Phase) -> list[float]:
    """Of each error that was measured in a phase to its noise."""
    if name in ("forward", "backward"):
        agreeing = comparison.agreeing(is_gradient=name == "backward")
        return [comparison.replay.scores[one].ratio for one in agreeing]
    if name == "loss":
        return [comparison.loss.score.ratio] if comparison.loss else []
    if name == "update":
        return [one.ratio for one in comparison.updates]
    if comparison.gradients is None or (name == "clip" and not comparison.clips):
        return []
    return [one.score.ratio for one in (comparison.final if name == "clip" else comparison.gradients).pieces]


def _gaps(comparison: StepComparison) -> Iterator[str]:
    reference, skipped, steps = comparison.replay.reference, comparison.skipped, comparison.steps
    yield from weight_gaps(comparison.sharding, comparison.skips)
    if "data" not in skipped:
        yield from data_gaps(comparison.sharding)
    is_joined = any(one.site.is_result for one in comparison.agreeing(is_gradient=False))
    if not is_joined and not skipped & {"data", "forward"}:
        yield 'No activation could be matched with the one-device step. skip="forward" accepts that.'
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
    floors = {one: score.floor for one, score in replay.scores.items() if not one.selection}
    noisiest = max(floors, key=floors.__getitem__, default=None)
    if noisiest and floors[noisiest] > comparison.factor * replay.least:
        size = number(comparison.factor * floors[noisiest])
        yield f"The noisiest is {module_words(noisiest.maker)}, where that limit is {size}."
    apart = [one for one in replay.boundaries if replay.agreement(one) == "apart" and not one.first]
    if modules := list(dict.fromkeys(module_words(one.site.module) for one in apart)):
        yield f"Tensors of {some_of(modules, 3)} were judged only by what is computed from them."
    if not comparison.clips and any(one.unclipped for one in replay.reference.weights.values()):
        yield "Clipping changes nothing in this step, so a fault in it would not show. Lower its limit."
    optimizers = [step for step in comparison.steps if step.optimizer and "update" not in comparison.skipped]
    if optimizers and not any(one.state for step in optimizers for one in step.weights.values()):
        yield "The optimizer has no state yet, so a wrong momentum or beta shows only in a later step."
    if any(step.has_later_steps for step in comparison.steps):
        yield "The trace holds only the first of several steps."
    yield from comparison.replayer.remarks
