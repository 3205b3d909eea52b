"""A failure in words."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logitcheck.checks.live.examination import Outcome
from logitcheck.checks.live.probes.landmarks import Landmark
from logitcheck.checks.live.result import WeightDifference
from logitcheck.checks.live.settings import config_differences, counterparts_of, setting_differences
from logitcheck.checks.live.subjects import Subjects
from logitcheck.checks.live.trace.places import LOGITS
from logitcheck.report.text import counted, number, printable
from logitcheck.runners.models.insides import is_within, owner_of
from logitcheck.verdict.gate import Cause

_ENOUGH_RIGHT_TOKENS = 4
_FEW_TOKENS = 3
_EVENTS = {
    "nan_in_padding": "makes NaN in the rows of padding, from where it spreads to real tokens",
    "overwrites": "overwrites its argument, which its caller goes on to use",
    "detaches": "returns a tensor that is cut off from the gradient",
}


class Account(NamedTuple):
    finding: str
    module: str | None = None
    position: int | None = None
    details: Sequence[str] = ()
    causes: Sequence[Cause] = ()
    hints: Sequence[str] = ()


def account_of(
    outcome: Outcome, subjects: Subjects, landmarks: Sequence[Landmark], weights: Sequence[WeightDifference]
) -> Account:
    probe = f"(probe: {outcome.probe.title})"
    hints = config_differences(subjects)
    if outcome.crash:
        module, other = outcome.crash.module, "the plain run does" if subjects.is_alone else "expected does"
        cause = Cause("crash", f"{outcome.crash.message.rstrip('.')}, where {other} not.", {"module": module})
        return Account(f"{_title(module)} crashes {probe}", module, causes=[cause], hints=hints)
    if outcome.fault is None:
        assert outcome.whole_run is not None
        gate = next(gate for gate in outcome.whole_run.gates if not gate.passed)
        detail = "Each module agrees when it is given the reference's input, so no module is named."
        finding = f"the logits differ: {gate.sentence()} {probe}"
        return Account(finding, details=[detail], causes=outcome.whole_run.comparison.causes, hints=hints)

    fault, trail = outcome.fault, outcome.faulty_trail
    assert trail is not None
    site, score = fault.point.site, fault.score
    positions = outcome.probe.positions[outcome.probe.steps[fault.point.step].tokens]
    place, position = (
        ("", None) if site.is_gradient else _place(positions, score.is_wrong, fault.point.step > 0)
    )
    size = (
        f"error {number(score.ratio)}x its rounding noise"
        if math.isfinite(score.ratio)
        else "NaN or infinity"
    )
    verb = "has a wrong gradient" if site.is_gradient else "is wrong"
    is_upcast = trail.noise.precision.dtype != subjects.precision.dtype
    details = (
        [f"The {counted(fault.agreeing, 'module')} before it {'agrees' if fault.agreeing == 1 else 'agree'}."]
        if fault.agreeing
        else []
    )
    details += [
        f"{mark.side}'s config has {mark.setting}={mark.position}."
        for mark in landmarks
        if position is not None and abs(mark.position - position) <= 1
    ][-1:]
    if math.isfinite(score.ratio):
        details.append(
            f"{_tensor(outcome)} is off by {number(score.error)} of its size, where rounding in "
            f"{trail.noise.precision.name}{' (actual was upcast)' * is_upcast} gives {number(score.floor)}."
        )
    counterparts = counterparts_of(fault, subjects)
    causes = _causes(outcome, weights, counterparts)
    hints += [] if causes or site.is_gradient else setting_differences(fault.module, counterparts, subjects)
    finding = f"{_title(fault.module)} {verb}{place}: {size} {probe}"
    return Account(finding, fault.module, position, [" ".join(details)], causes, hints)


def _title(module: str) -> str:
    return printable(module) or "the model's own forward"


def _tensor(outcome: Outcome) -> str:
    assert outcome.fault is not None
    site = outcome.fault.point.site
    if site.edge == "weight":
        return f"The gradient of its {site.slot}"
    if site.is_gradient:
        return "The gradient of its input" if site.is_result else f"The gradient that it gives {site.module}"
    if site.is_result:
        return "The row of logits" if site == LOGITS else "Its output"
    return f"What it passes to {site.module}{'' if site.slot.isdigit() else f' as {site.slot}'}"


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


def _causes(
    outcome: Outcome, weights: Sequence[WeightDifference], counterparts: Sequence[str]
) -> list[Cause]:
    fault = outcome.fault
    assert fault is not None
    causes = []
    if fault.event:
        causes.append(
            Cause(fault.event, f"{_title(fault.module)} {_EVENTS[fault.event]}.", {"module": fault.module})
        )
    if not fault.point.site.is_gradient:
        own = [one for one in weights if owner_of(one.name) == fault.module]
        own = own or [one for one in weights if one.kind == "missing" and owner_of(one.name) in counterparts]
        if own and not (own[0].kind == "transposed" and _is_convention(weights, fault.module)):
            message = f"{'; '.join(one.message for one in own[:3])}."
            causes.append(Cause("weights", message, {one.name: one.kind for one in own}))
    if outcome.whole_run:
        # The logits' causes, such as a temperature, speak of the last step alone.
        is_at_logits = (
            fault.point.width == outcome.whole_run.comparison.vocab_size or fault.point.site == LOGITS
        )
        found = outcome.whole_run.comparison.causes
        causes += [cause for cause in found if cause.kind == "non_finite" or (is_at_logits and not causes)]
    return causes


def _is_convention(weights: Sequence[WeightDifference], module: str) -> bool:
    """A port that stores all its matrices transposed has others that agreed."""
    earlier = weights[: next(index for index, one in enumerate(weights) if is_within(one.name, module))]
    return any(one.kind == "transposed" for one in earlier)
