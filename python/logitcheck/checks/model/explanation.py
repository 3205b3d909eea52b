"""A failure in words."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from logitcheck.checks.model.judging import ProbeOutcome, TracedFault
from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.result import ModuleFault
from logitcheck.checks.model.settings import config_differences, setting_differences
from logitcheck.replay.blame import Fault
from logitcheck.replay.points import Point
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.proof import weights_of_fault
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.recorded import TraceRunner
from logitcheck.runners.runner import DETACHED
from logitcheck.traces.names import common_owner, owner_of
from logitcheck.verdict.gate import Cause

_ENOUGH_RIGHT_TOKENS = 4
_FEW_TOKENS = 3
_EVENTS = {
    "nan_in_padding": "makes NaN in the rows of padding, from where it spreads to real tokens",
    "overwrites": "overwrites its argument, which its caller goes on to use",
    "detaches": "returns a tensor that is cut off from the gradient",
    "routing": "picks other indices than the reference does, by more than rounding of the scores explains",
    "dropout": "varies from run to run by another amount than expected's, as with another dropout rate",
    "bias": "draws random numbers, and its mean over many runs differs from expected's",
    "mask": "lets a gradient through where its forward pass dropped the value",
}
_OPTIONAL_USES = {"training": "is never trained", "packed": "is never given packed documents"}


class Explanation(NamedTuple):
    finding: str
    faults: Sequence[ModuleFault] = ()
    details: Sequence[str] = ()
    causes: Sequence[Cause] = ()
    hints: Sequence[str] = ()


def explanation_of(outcome: ProbeOutcome, models: ModelPair) -> Explanation:
    probe = f"(probe: {outcome.probe.title})"
    hints = [*config_differences(models.actual.facts, models.expected.facts), *_on_the_probe(outcome)]
    if outcome.crash:
        module, other = (
            outcome.crash.module,
            "the plain run does" if models.is_self_check else "expected does",
        )
        cause = Cause("crash", f"{outcome.crash.message.rstrip('.')}, where {other} not.", {"module": module})
        verb = "has no gradient" if outcome.crash.message == DETACHED else "crashes"
        crashed = ModuleFault(
            module, models.pairing.renaming.to_expected.get(module), f"{_title(module, models)} {verb}"
        )
        return Explanation(f"{crashed.finding} {probe}", [crashed], causes=[cause], hints=hints)
    if not outcome.findings:
        assert outcome.end_to_end is not None
        gate = next(gate for gate in outcome.end_to_end.gates if not gate.passed)
        detail = "Each module agrees with the reference on the same input, so no module is named."
        finding = f"the logits differ: {gate.sentence()} {probe}"
        return Explanation(
            finding, details=[detail], causes=outcome.end_to_end.comparison.causes, hints=hints
        )

    faults = [_module_fault(finding, outcome, models) for finding in outcome.findings]
    first, fault = faults[0], outcome.findings[0].fault
    if len(outcome.random_sides) == 1:
        # A dropout that one side lacks has no counterpart, so the blame may fall on the module after it.
        finding = f"only {outcome.random_sides[0]} draws random numbers in training, as dropout does"
        detail = f"The two first differ at {_title(first.module, models)}."
        return Explanation(f"{finding} {probe}", [replace(first, finding=finding)], [detail], hints=hints)
    near = [
        one
        for one in models.lengths
        if first.position is not None and abs(one.position - first.position) <= 1
    ]
    details = [
        *_agreeing(fault),
        *(f"{one.side.title()}'s config has {one.setting}={one.position}." for one in near[-1:]),
    ]
    details += _measure(outcome.findings[0], first, models)
    causes, guesses = _causes(outcome, models)
    if (
        not (causes or fault.point.site.is_gradient or models.is_self_check)
        and first.module
        and first.expected_module
    ):
        sides = (
            models.actual.facts.modules.get(first.module, {}),
            models.expected.facts.modules[first.expected_module],
        )
        guesses += setting_differences(*sides)
    return Explanation(f"{first.finding} {probe}", faults, [" ".join(details)], causes, [*hints, *guesses])


def _on_the_probe(outcome: ProbeOutcome) -> list[str]:
    hints, name = [], outcome.probe.name
    lacking = dict.fromkeys(one for replay in outcome.replays for one in replay.run.unpaired_outputs)
    if lacking:
        hints.append(
            f"Expected also returns {some_of(list(map(printable, lacking)), 3)}, and actual does not."
        )
    if outcome.counts_padding:
        hints.append(
            "Actual takes no position_ids and counts the padding among its positions, so left padding "
            "changes a sequence's result. Expected does the same when it is given no position_ids, and the "
            "two then agree. If actual is never padded on the left, "
            f"skip={outcome.probe.title!r} leaves this probe out."
        )
    if name in _OPTIONAL_USES:
        hints.append(f"If actual {_OPTIONAL_USES[name]}, skip={name!r} leaves this probe out.")
    return hints


def _module_fault(finding: TracedFault, outcome: ProbeOutcome, models: ModelPair) -> ModuleFault:
    fault, module = finding.fault, finding.fault.call.module
    place, position = "", None
    if fault.point.is_per_token and not fault.point.site.is_gradient:
        grid = outcome.probe.reference_steps[fault.point.step].grid
        assert grid is not None
        place, position = _place(grid.of_judged(grid.positions).numpy(), fault.score.is_wrong, grid.past > 0)
    ratio, site = fault.score.ratio, fault.entry and fault.entry.site
    size = f"error {number(ratio)}x its rounding noise" if math.isfinite(ratio) else "NaN or infinity"
    size = "its values differ" if fault.point.kind == "indices" else size
    size = f"its output {fault.point.remark}" if fault.point.remark else size
    argument = site.slot if site and site.module and site.edge == "input" and not site.is_gradient else None
    verb = "has a wrong gradient" if fault.point.site.is_gradient else "is wrong"
    if site and argument and not module:  # to name only the model would say too little
        verb = f"passes a wrong {_argument(argument)} to {printable(site.module)}"
    if site and site[:3] == ("", 0, "output") and "loss" in site.slot and not fault.point.site.is_gradient:
        verb = f"computes a wrong {printable(site.slot)}"
    elif site and site[:3] == ("", 0, "output") and fault.point.site.is_gradient:
        verb = f"has a loss that gives {printable(site.slot)} a wrong gradient"
    size = "its dropout differs" if fault.event in ("dropout", "bias", "mask") else size
    words = f"{_title(module, models)} {verb}{place}: {size}"
    return ModuleFault(module, _expected_module(fault, models), words, position, argument, finding.lines)


def _expected_module(fault: Fault, models: ModelPair) -> str | None:
    if fault.replay.run.searches[fault.point.step].recording.is_graph and fault.point.site.edge != "weight":
        return _maker_in_expected(fault, models)
    if (namesake := models.pairing.renaming.to_expected.get(fault.call.module)) is not None:
        return namesake
    if fault.point.site.edge == "weight":
        # Several weights may have these values. Take the one whose module gives the faulty module's output.
        owners = [owner_of(one[0].name) for one in models.pairing.pairs[fault.point.site.module].origins]
        makers = (
            one.maker.module
            for one in fault.replay.points
            if one.entry and one.entry.maker.module == fault.call.module and not one.site.is_gradient
        )
        return next((one for one in makers if one in owners), owners[fault.point.origin])
    # Go as many callers up in expected as the blame went up in actual.
    steps = list(fault.entry.maker.outwards()) if fault.entry else []
    theirs = list(fault.point.maker.outwards())
    return theirs[min(steps.index(fault.call), len(theirs) - 1)].module if fault.call in steps else None


def _maker_in_expected(fault: Fault, models: ModelPair) -> str:
    """A graph's nodes are not nested, so take what expected computed since the last tensor that agreed."""
    replay, point = fault.replay, fault.replay.run.points[fault.point.key]
    earlier = reversed(replay.points[: replay.index[point]])
    since = takewhile(
        lambda one: one.site.is_gradient == point.site.is_gradient and not replay.agrees(one), earlier
    )
    unseen = [one for one in since if one.site.is_result]
    if not point.site.is_gradient:
        owners = {owner_of(name) for name in models.expected.weights}
        return common_owner([point.maker.module, *owners.intersection(one.maker.module for one in unseen)])

    def tensor_of(gradient: Point) -> Point:
        forward = replay.run.points[gradient.step, gradient.site.forward]
        return forward.first or forward

    # A graph has only the sum of a tensor's gradients, and not each module's share.
    shares = [one for one in unseen if one.site.edge == "input" and tensor_of(one) is tensor_of(point)]
    return (shares[-1] if shares else point).maker.module


def _agreeing(fault: Fault) -> list[str]:
    replay, point = fault.replay, fault.replay.run.points[fault.point.key]
    earlier = [
        one for one in replay.points[: replay.index[point]] if one.step == point.step and one.site.is_result
    ]
    agreeing = {one.site.module for one in earlier if one.site.edge != "weight" and replay.agrees(one)}
    count = len(agreeing - {point.maker.module})
    return (
        [f"The {counted(count, 'module')} before it {'agrees' if count == 1 else 'agree'}."] if count else []
    )


def _measure(finding: TracedFault, words: ModuleFault, models: ModelPair) -> list[str]:
    assert models.reference is not None
    fault = finding.fault
    score, precision = fault.score, fault.replay.noise.precision
    sentences = []
    if fault.point.kind == "indices":
        sentences.append(f"{_tensor(fault)} differs from the reference's.")
    elif fault.event == "dropout":
        sentences.append(
            f"{_tensor(fault)} lies {number(score.error)} of its size from expected's, and two runs of "
            f"expected lie {number(score.floor)} apart."
        )
    elif math.isfinite(score.ratio) and fault.event not in ("overwrites", "bias"):
        kind = (
            "its quantised weights"
            if fault.call.module in models.reference.quantisation.modules
            else precision.name
        )
        error, floor = map(number, score.shares)
        is_given = (
            not models.reference.quantisation.modules
            and precision.least_floor != LEAST_FLOORS[precision.dtype]
        )
        source = "least_floor raises the noise floor to" if is_given else f"rounding in {kind} gives"
        if finding.factor is None:
            sentences.append(f"{_tensor(fault)} is off by {error} of its size, where {source} {floor}.")
        else:
            digits = max(4, 2 - math.floor(math.log10(abs(finding.factor - 1) or 1)))
            sentences.append(f"{_tensor(fault)} is {finding.factor:.{digits}g} times expected's.")
        if precision.dtype != models.reference.precision.dtype:
            sentences.append("To measure this, actual was run in float32.")
    if words.expected_module and words.expected_module != words.module:
        sentences.append(f"Its counterpart in expected is {printable(words.expected_module)}.")
    if fault.unchecked:
        names = some_of([_argument(slot) for slot in fault.unchecked], 4)
        sentences.append(
            f"What it was given as {names} has no counterpart in expected, so the cause may lie there."
        )
    return sentences


def _title(module: str, models: ModelPair) -> str:
    is_function = isinstance(models.actual, ModuleRunner) and models.actual.is_function
    return printable(module) or ("the function" if is_function else "the model's own forward")


def _argument(slot: str) -> str:
    return f"argument {slot}" if slot[0].isdigit() else f"`{printable(slot)}`"


def _tensor(fault: Fault) -> str:
    site = fault.entry.site if fault.entry else fault.point.site
    if site.edge == "weight":
        return f"The gradient of {printable(site.module)}"
    if fault.point.site.is_gradient and not site.is_gradient:
        return "That gradient"
    if site.is_gradient and site.is_result:
        return f"The gradient of its input {_argument(site.slot)}"
    if site.is_gradient:
        return f"The gradient that it gives {printable(site.module)}"
    if site.edge == "input":
        return f"What it passes to {printable(site.module)} as {_argument(site.slot)}"
    if site.module != fault.call.module:
        return f"The output of {printable(site.module)}"
    return {"choice": "Its choice", "overwritten": "Its argument"}.get(site.edge, "Its output")


def _place(positions: np.ndarray, is_wrong: np.ndarray, follows_others: bool) -> tuple[str, int | None]:
    """Where the wrong tokens lie, if that is a clue."""
    if not is_wrong.any() or len(is_wrong) != len(positions):
        return "", None
    first = int(positions[is_wrong].min())
    if not follows_others and first < _ENOUGH_RIGHT_TOKENS and is_wrong.sum() > _FEW_TOKENS:
        return "", None
    if is_wrong[positions >= first].mean() >= 0.5:
        return f" from position {first} on", first
    if is_wrong.sum() <= _FEW_TOKENS:
        wrong = [str(position) for position in np.unique(positions[is_wrong])]
        return f" at position{'s' * (len(wrong) > 1)} {', '.join(wrong)}", first
    return f" at {is_wrong.sum()} tokens, first at position {first}", first


def _causes(outcome: ProbeOutcome, models: ModelPair) -> tuple[list[Cause], list[str]]:
    """What was shown to be the cause, and what was only seen."""
    fault, _, are_weights_the_cause, _ = outcome.findings[0]
    module, causes, hints = fault.call.module, [], []
    if fault.event:
        causes.append(
            Cause(fault.event, f"{_title(module, models)} {_EVENTS[fault.event]}.", {"module": module})
        )
    if models.reference:
        faults = (one for one in models.reference.quantisation.faults if owner_of(one.name) == module)
        causes += [Cause("weights", f"{one.message}.", {one.name: one.kind}) for one in faults]
    if own := weights_of_fault(fault, models.weights):
        message = f"{'; '.join(one.message for one in own[:3])}."
        if are_weights_the_cause:
            causes.append(Cause("weights", message, {one.name: one.kind for one in own}))
        else:
            hints.append(f"Its weights differ too, but were not shown to be the cause: {message}")
    if isinstance(models.actual, TraceRunner) and module in map(owner_of, models.actual.facts.weights):
        hints.append("A trace's weights are not compared, so they may differ from expected's.")
    if fault.entry and fault.entry.site[:3] == ("", 0, "input") and math.isinf(fault.score.error):
        hints.append("The inputs themselves hold NaN, so the fault may lie in them.")
    if outcome.end_to_end:
        # The logits' causes, such as a temperature, speak of the last step alone.
        comparison = outcome.end_to_end.comparison
        is_last = fault.point.kind == "logits" or fault.point.shape[1] == comparison.vocab_size
        is_last = is_last and len(outcome.findings) == 1
        causes += [
            cause for cause in comparison.causes if cause.kind == "non_finite" or (is_last and not causes)
        ]
    return causes, hints
