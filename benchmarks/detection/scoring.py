"""Putting every variant through every rule, and counting the mistakes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import logitcheck as lc

from .rules import WITH_A_BASELINE, Output, Rule
from .runs import Runs
from .variants import BASELINE, BUGS, HARMLESS, STOCK

# A bug stands above the noise if its mean or max KL is this many times that of the worst harmless variant.
ABOVE_NOISE = 2.0


@dataclass(frozen=True)
class Case:
    subject: str
    dtype: str
    trained: bool
    variant: str
    is_bug: bool
    kind: str | None
    mean_kl: float  # over the whole vocabulary, whatever a rule sees
    max_kl: float
    passed: dict[str, bool]  # by rule
    first_cause: dict[str, str | None]  # by rule, for those that diagnose

    @property
    def setup(self) -> tuple[str, str, bool]:
        return self.subject, self.dtype, self.trained


def run_cases(runs: Runs, dtype: str, trained: bool, rules: Mapping[str, Rule]) -> Iterator[Case]:
    next_tokens = runs.subject.test_batch().roll(-1, 1)
    # After training, a float32 run has drifted too far from a 16-bit one to be its reference.
    expected = Output(runs.logits(STOCK, dtype if trained else "float32", trained), next_tokens)
    baseline = Output(runs.logits(BASELINE, dtype, trained), next_tokens)
    for variant in (*HARMLESS, *BUGS):
        if not runs.applies(variant, dtype, trained):
            continue
        actual = Output(runs.logits(variant, dtype, trained), next_tokens)
        verdicts = {name: rule(actual, expected, baseline) for name, rule in rules.items()}
        kl = _kl(expected.logits, actual.logits)
        yield Case(
            subject=runs.subject.name,
            dtype=dtype,
            trained=trained,
            variant=variant.name,
            is_bug=variant in BUGS,
            kind=variant.kind,
            mean_kl=float(kl.mean()),
            max_kl=float(kl.max()),
            passed={name: bool(verdict) for name, verdict in verdicts.items()},
            first_cause={
                name: verdict.causes[0].kind if verdict.causes else None
                for name, verdict in verdicts.items()
                if isinstance(verdict, lc.Comparison)
            },
        )


class _Causes(NamedTuple):
    caught: int
    named: int  # of those, the bugs that have a kind
    right: int
    unnamed: list[Case]
    vague: list[Case]
    wrong: list[Case]


def _is_vague(cause: str | None, kind: str | None) -> bool:
    """`localized` says only which rows are wrong, and `non_finite` that a filter's tokens are -inf."""
    return cause == "localized" or (cause, kind) == ("non_finite", "filter")


def _score(rule: str, bugs: Sequence[Case]) -> _Causes:
    caught = [case for case in bugs if not case.passed[rule]]
    named = [case for case in caught if case.kind is not None]
    others = [case for case in caught if case.first_cause[rule] not in (None, case.kind)]
    return _Causes(
        caught=len(caught),
        named=len(named),
        right=sum(case.first_cause[rule] == case.kind for case in named),
        unnamed=[case for case in named if case.first_cause[rule] is None],
        vague=[case for case in others if _is_vague(case.first_cause[rule], case.kind)],
        wrong=[case for case in others if not _is_vague(case.first_cause[rule], case.kind)],
    )


def meets_the_aims(cases: Sequence[Case], rule: str = WITH_A_BASELINE) -> bool:
    """No miss, no false alarm, no wrong cause, and the right one first in nine of ten."""
    harmless = [case for case in cases if not case.is_bug]
    bugs = [case for case in cases if case.is_bug and _stands_out(case, harmless)]
    found = _score(rule, bugs)
    is_sound = found.caught == len(bugs) and all(case.passed[rule] for case in harmless)
    return is_sound and not found.wrong and found.right >= 0.9 * found.named


def score_table(cases: Sequence[Case]) -> str:
    """One Markdown row per rule, then the mistakes of logitcheck's rules by name."""
    harmless = [case for case in cases if not case.is_bug]
    bugs = [case for case in cases if case.is_bug and _stands_out(case, harmless)]
    faint = [case for case in cases if case.is_bug and case not in bugs]
    lines = [
        f"| Check | Missed of {len(bugs)} | False alarms of {len(harmless)} | Right cause | Vague | Wrong |",
        "|---|---|---|---|---|---|",
    ]
    notes = [_listed("Within the noise, not counted", faint)]
    for rule in cases[0].passed:
        missed = [case for case in bugs if case.passed[rule]]
        alarms = [case for case in harmless if not case.passed[rule]]
        causes = " | | "
        if rule in cases[0].first_cause:
            found = _score(rule, bugs)
            causes = (
                f"{found.right} of {found.named} | {len(found.vague)} | {len(found.wrong)} of {found.caught}"
            )
            mistakes = {
                "missed": missed,
                "false alarms": alarms,
                "no cause": found.unnamed,
                "vague cause": found.vague,
                "wrong cause": found.wrong,
            }
            notes += [_listed(f"{rule}; {title}", found) for title, found in mistakes.items()]
        lines.append(f"| {rule} | {len(missed)} | {len(alarms)} | {causes} |")
    return "\n".join([*lines, "", *filter(None, notes)])


def noise_table(cases: Sequence[Case]) -> str:
    """The worst harmless variant of each setup."""
    lines = ["| Model | Dtype | Weights | Mean KL | Max KL |", "|---|---|---|---|---|"]
    harmless = [case for case in cases if not case.is_bug]
    for setup in dict.fromkeys(case.setup for case in harmless):
        subject, dtype, trained = setup
        mean, most = _noise(setup, harmless)
        lines.append(
            f"| {subject} | {dtype} | {'trained apart' if trained else 'equal'} | {mean:.1e} | {most:.1e} |"
        )
    return "\n".join(lines)


def _kl(expected: Tensor, actual: Tensor) -> Tensor:
    return lc.kl_divergence(expected, actual).nan_to_num(nan=torch.inf, posinf=torch.inf)


def _noise(setup: tuple[str, str, bool], harmless: Sequence[Case]) -> tuple[float, float]:
    alike = [case for case in harmless if case.setup == setup]
    return max(case.mean_kl for case in alike), max(case.max_kl for case in alike)


def _stands_out(bug: Case, harmless: Sequence[Case]) -> bool:
    mean, most = _noise(bug.setup, harmless)
    return bug.mean_kl > ABOVE_NOISE * mean or bug.max_kl > ABOVE_NOISE * most


def _listed(title: str, cases: Sequence[Case]) -> str:
    items = [f"\n  - {c.subject}, {c.dtype}, {c.variant} (mean KL {c.mean_kl:.1e})" for c in cases]
    return f"- {title}:{''.join(items)}" if cases else ""
