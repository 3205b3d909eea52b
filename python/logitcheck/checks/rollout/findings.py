"""All that can be said of one side."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from torch import Tensor

from logitcheck.checks.rollout.batch import Role
from logitcheck.checks.rollout.context import ContextGuesses, routing_guesses
from logitcheck.checks.rollout.patterns import fill_guesses, leads, onset, slipped
from logitcheck.checks.rollout.sampler import LogitRows, SamplerGuesses
from logitcheck.checks.rollout.stale import stale_guesses
from logitcheck.checks.rollout.trial import SIGMAS, Guess, Trial, Witness, likeliest
from logitcheck.report.text import number
from logitcheck.verdict.gate import Cause, Gate

_WORTH_A_HINT = 0.5  # of the squared error that a guess leaves


@dataclass
class SideFindings:
    witness: Witness
    at_fault: Role
    gates: list[Gate]
    causes: list[Cause] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)

    @property
    def is_wrong(self) -> bool:
        return not all(gate.passed for gate in self.gates)


def examine(witness: Witness, rows: LogitRows, changed: Mapping[str, Tensor], tokenizer: Any) -> SideFindings:
    role, trials = witness.role, list[Trial]()

    def weigh(guesses: Iterable[Guess]) -> None:
        trials.extend(map(witness.weigh, guesses))

    def is_proven() -> bool:
        return any(one.is_proven for one in trials)

    sampler = SamplerGuesses(witness, rows)
    weigh(sampler.single())
    is_exact = any(one.is_proven and one.verdict.ratio < 1.5 and one.left < 0.01 for one in trials)
    if not is_exact:
        weigh(sampler.penalties())
        weigh(stale_guesses(witness, changed) if changed else ())
    if not is_exact and (witness.is_wrong or any(one.sigmas > SIGMAS for one in trials)):
        weigh(sampler.combined())
    # An engine with other weights routes otherwise too, so routing comes after them.
    if witness.is_wrong and not is_proven():
        weigh(chain(fill_guesses(witness), routing_guesses(witness)))
    if witness.is_raised and not is_proven():
        weigh(ContextGuesses(witness, tokenizer))
    gates = [
        Gate(f"{role}_error", witness.verdict.ratio, witness.bench.floors.factor),
        Gate(f"{role}_bias", max(0, *(one.sigmas for one in trials)), SIGMAS),
    ]
    found = SideFindings(witness, role, gates)
    if not found.is_wrong:
        return found
    if is_proven():
        _name(found, likeliest([one for one in trials if one.is_proven]))
        return found
    best = min(trials, key=lambda one: one.left)
    if witness.is_wrong and (cause := slipped(witness)):
        found.causes, found.at_fault = [cause], "trainer"
    elif best.left < _WORTH_A_HINT or not witness.is_wrong:
        best = best if witness.is_wrong else max(trials, key=lambda one: one.sigmas)
        found.hints = [
            f"Not proven, since undoing it leaves {best.left:.0%} of the squared error: {_words(best)}"
        ]
    elif cause := onset(witness):
        found.causes = [cause]
    if not found.causes:
        found.hints += leads(witness, bool(changed))
    return found


def _name(found: SideFindings, trials: list[Trial]) -> None:
    best, *others = trials
    kinds = {cause.kind for cause in best.guess.causes}
    rivals = {
        one.guess.causes[0].kind: one
        for one in others
        if not kinds <= {cause.kind for cause in one.guess.causes}
    }
    if rivals:
        found.hints = [
            f"{'Another' if at else 'One'} reading that fits: {_words(one)}"
            for at, one in enumerate([best, *rivals.values()])
        ]
        return
    sample = found.witness.bench.sample
    evidence = {
        "side": best.guess.at_fault or found.at_fault,
        "error_after": best.verdict.ratio,
        "rows": [sample.rollouts[one].row for one in best.owners],
    }
    found.causes = [replace(cause, evidence=cause.evidence | evidence) for cause in best.guess.causes]
    found.at_fault = best.guess.at_fault or found.at_fault
    found.hints = [f"With that undone, the error is {number(best.verdict.ratio)} times the floor."]


def _words(trial: Trial) -> str:
    return " And ".join(cause.message for cause in trial.guess.causes)
