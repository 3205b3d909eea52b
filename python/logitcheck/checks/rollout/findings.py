"""Trying the hypotheses on one side, the cheapest first, and naming the one that is proven."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from torch import Tensor

from logitcheck.checks.rollout.batch import SideName
from logitcheck.checks.rollout.context import ContextHypotheses, routing_hypotheses
from logitcheck.checks.rollout.hypotheses import SIGMAS, Hypothesis, HypothesisFit, SideErrors, likeliest
from logitcheck.checks.rollout.patterns import fill_hypotheses, onset, slipped, unproven_hints
from logitcheck.checks.rollout.sampler import SamplerHypotheses
from logitcheck.checks.rollout.stale import stale_hypotheses
from logitcheck.report.text import number
from logitcheck.verdict.gate import Cause, Gate

_WORTH_A_HINT = 0.5  # of the squared error that a hypothesis leaves


@dataclass
class SideFindings:
    side: SideErrors
    at_fault: SideName
    gates: list[Gate]
    causes: list[Cause] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)

    @property
    def is_wrong(self) -> bool:
        return not all(gate.passed for gate in self.gates)


def examine(side: SideErrors, changed: Mapping[str, Tensor], tokenizer: Any) -> SideFindings:
    role, fits = side.role, list[HypothesisFit]()

    def weigh(hypotheses: Iterable[Hypothesis]) -> None:
        fits.extend(map(side.weigh, hypotheses))

    def is_proven() -> bool:
        return any(one.is_proven for one in fits)

    sampler = SamplerHypotheses(side)
    weigh(sampler.single())
    is_exact = any(one.is_proven and one.measured.ratio < 1.5 and one.left < 0.01 for one in fits)
    if not is_exact:
        weigh(sampler.penalties())
        weigh(stale_hypotheses(side, changed) if changed else ())
    if not is_exact and (side.is_wrong or any(one.sigmas > SIGMAS for one in fits)):
        weigh(sampler.combined())
    # An engine with other weights routes otherwise too, so routing comes after them.
    if side.is_wrong and not is_proven():
        weigh(chain(fill_hypotheses(side), routing_hypotheses(side)))
    if side.is_raised and not is_proven():
        weigh(ContextHypotheses(side, tokenizer))
    gates = [
        Gate(f"{role}_error", side.measured.ratio, side.clean.floors.factor),
        Gate(f"{role}_bias", max(0, *(one.sigmas for one in fits)), SIGMAS),
    ]
    found = SideFindings(side, role, gates)
    if not found.is_wrong:
        return found
    if is_proven():
        _name_cause(found, likeliest([one for one in fits if one.is_proven]))
        return found
    best = min(fits, key=lambda one: one.left)
    if side.is_wrong and (cause := slipped(side)):
        found.causes, found.at_fault = [cause], "trainer"
    elif best.left < _WORTH_A_HINT or not side.is_wrong:
        best = best if side.is_wrong else max(fits, key=lambda one: one.sigmas)
        found.hints = [
            f"Not proven, since allowing for it leaves {best.left:.0%} of the squared error: {_words(best)}"
        ]
    elif cause := onset(side):
        found.causes = [cause]
    if not found.causes:
        found.hints += unproven_hints(side, bool(changed))
    return found


def _name_cause(found: SideFindings, fits: list[HypothesisFit]) -> None:
    """The first of `fits` is the cause, unless another of a different kind fits as well."""
    best, *others = fits
    kinds = {cause.kind for cause in best.hypothesis.causes}
    rivals = {
        one.hypothesis.causes[0].kind: one
        for one in others
        if not kinds <= {cause.kind for cause in one.hypothesis.causes}
    }
    if rivals:
        found.hints = [
            f"{'Another' if at else 'One'} explanation that fits: {_words(one)}"
            for at, one in enumerate([best, *rivals.values()])
        ]
        return
    sample = found.side.clean.sample
    evidence = {
        "side": best.hypothesis.at_fault or found.at_fault,
        "error_after": best.measured.ratio,
        "rows": [sample.rollouts[one].row for one in best.sequences],
    }
    found.causes = [replace(cause, evidence=cause.evidence | evidence) for cause in best.hypothesis.causes]
    found.at_fault = best.hypothesis.at_fault or found.at_fault
    ratio = number(best.measured.ratio)
    found.hints = [f"Once that is allowed for, the error is {ratio} times the noise floor."]


def _words(fit: HypothesisFit) -> str:
    return " And ".join(cause.message for cause in fit.hypothesis.causes)
