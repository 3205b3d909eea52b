"""Gathering the probes' outcomes into a `ModelResult`."""

import math
import re
from collections.abc import Sequence

from logitcheck.checks.live.examination import Outcome
from logitcheck.checks.live.probes.landmarks import Landmark
from logitcheck.checks.live.probes.probe import Probe
from logitcheck.checks.live.result import ModelResult, ModuleError, ProbeRun
from logitcheck.checks.live.scoring import Score
from logitcheck.checks.live.subjects import Subjects
from logitcheck.checks.live.weights.differences import weight_differences
from logitcheck.checks.live.wording import Account, account_of
from logitcheck.errors import InputError
from logitcheck.logits.result import Comparison
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.runners.models.insides import outwards, owner_of
from logitcheck.verdict.gate import Cause, Gate

_ENOUGH_TOKENS = 16
_NUMBERS = re.compile(r"\d+")


class Tally:
    """It keeps no outcome, so that a probe's activations are freed before the next one runs."""

    def __init__(self, subjects: Subjects, landmarks: Sequence[Landmark], noise_factor: float) -> None:
        self._subjects, self._landmarks, self._noise_factor = subjects, landmarks, noise_factor
        actual, expected = subjects.actual.model, subjects.expected.model
        self._weights = [] if subjects.is_alone else weight_differences(subjects.pairing, actual, expected)
        self._modules: dict[str, ModuleError] = {}
        self._probes: list[ProbeRun] = []
        self._gates: dict[str, Gate] = {}
        self._logits: Comparison | None = None
        self._logit_gates: list[Gate] = []
        self._warnings: list[str] = []
        self._failure: Account | None = None
        self._failed_probe: str | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def add(self, outcome: Outcome) -> None:
        probe = outcome.probe
        if outcome.not_run and probe.name == "inputs":
            raise InputError(f"your inputs cannot be run: {outcome.not_run}")
        if outcome.not_run:
            self.skip(probe, outcome.not_run)
            return
        self._probes.append(_run_of(probe, "failed" if outcome.failed else "passed"))
        for trail in outcome.trails:
            for point in trail.points:
                # A tensor that is only handed on says nothing against the module that hands it on.
                if point.key in trail.scores and (
                    not point.first or (point.site.is_result and trail.agrees(point))
                ):
                    self._note(point.maker.module, trail.scores[point.key], probe, trail.noise.precision.name)
        if outcome.fault and outcome.faulty_trail:
            self._note(
                outcome.fault.module, outcome.fault.score, probe, outcome.faulty_trail.noise.precision.name
            )
        if outcome.crash:
            self._tighten(Gate("crashed_probes", 1, 0, probe.title))
        if outcome.whole_run:
            for gate in outcome.whole_run.gates:
                self._tighten(gate)
            if outcome.failed or self._logits is None:
                self._logits, self._logit_gates = outcome.whole_run.comparison, outcome.whole_run.gates
        if outcome.failed:
            self._failure = account_of(outcome, self._subjects, self._landmarks, self._weights)
            self._failed_probe = probe.name

    def skip(self, probe: Probe, why: str = "") -> None:
        self._probes.append(_run_of(probe, "not run", why))
        if why and (self._subjects.is_alone or not probe.is_optional):
            self._warnings.append(f"Not run: {probe.title}, because {printable(why)}.")

    def result(self, warnings: Sequence[str]) -> ModelResult:
        ran = [run for run in self._probes if run.status != "not run"]
        if not ran:
            reasons = list(dict.fromkeys(run.remark for run in self._probes))
            raise InputError(f"no probe could run, so nothing was compared: {some_of(reasons, 3)}")
        modules = list(self._modules.values())
        worst = max(modules, key=lambda module: module.ratio, default=None)
        gates = (
            [Gate("error_ratio", worst.ratio, self._noise_factor, worst.name or "the logits")]
            if worst
            else []
        )
        account = self._failure or self._unreached_weight() or self._success(ran, modules)
        opaque = self._opaque()
        return ModelResult(
            gates=[*gates, *self._gates.values()],
            causes=list(account.causes),
            warnings=[*warnings, *self._subjects.warnings, *self._warnings, *self._blind_spots(ran, opaque)],
            hints=list(account.hints),
            module=account.module,
            probe=self._failed_probe,
            position=account.position,
            modules=modules,
            probes=self._probes,
            weights=self._weights,
            opaque=opaque,
            logits=self._logits,
            logit_gates=self._logit_gates,
            finding=account.finding,
            details=account.details,
        )

    def _note(self, name: str, score: Score, probe: Probe, dtype: str) -> None:
        if score.floor < math.inf and (name not in self._modules or score.ratio > self._modules[name].ratio):
            passed = score.ratio <= self._noise_factor
            self._modules[name] = ModuleError(
                name, score.error, score.floor, score.ratio, passed, probe.name, dtype
            )

    def _tighten(self, gate: Gate) -> None:
        if gate.name not in self._gates or gate.usage > self._gates[gate.name].usage:
            self._gates[gate.name] = gate

    def _unreached_weight(self) -> Account | None:
        """A few rows, or an idle expert, with other values are no reparametrisation: no probe used them."""
        for weight in self._weights:
            if weight.kind == "rows" or (weight.kind != "rounded" and self._is_idle(owner_of(weight.name))):
                self._tighten(Gate("damaged_weights", 1, 0, weight.name))
                self._failed_probe = "weights"
                cause = Cause("weights", f"{weight.message}.", {weight.name: weight.kind})
                finding = f"{printable(weight.name)} is wrong where no probe shows it"
                return Account(finding, owner_of(weight.name), causes=[cause])
        return None

    def _is_idle(self, module: str) -> bool:
        """Whether the module ran on neither side, although others that differ only in a number did."""
        sides, role = self._subjects.sides, _NUMBERS.sub("", module)
        return all(module in side.modules and module not in side.called for side in sides) and any(
            _NUMBERS.sub("", other) == role for other in sides[0].called
        )

    def _success(self, ran: Sequence[ProbeRun], modules: Sequence[ModuleError]) -> Account:
        what = "the model agrees with itself" if self._subjects.is_alone else "the models agree"
        return Account(
            f"{what} in {counted(len(modules), 'module')}, on {counted(len(ran), 'probe')}: no error is over "
            f"{number(max(module.ratio for module in modules))}x its rounding noise"
        )

    def _opaque(self) -> list[str]:
        actual = self._subjects.actual
        modules = actual.modules.keys() | {""}
        holders = (
            next(outer for outer in outwards(name) if outer in modules and not _is_private(outer))
            for name in actual.quantised
        )
        return list(dict.fromkeys([*actual.compiled, *holders]))

    def _blind_spots(self, ran: Sequence[ProbeRun], opaque: Sequence[str]) -> list[str]:
        actual, found = self._subjects.actual, []
        compiled = [printable(name) or "the whole model" for name in actual.compiled]
        if compiled:
            found.append(f"Compiled, and so judged only at its inputs and outputs: {some_of(compiled)}.")
        elif set(self._modules) == {""} and not self.has_failed:
            found.append("No tensor inside actual matched one of expected's, so only the logits were judged.")
        if self._subjects.precision.weight_floors:
            quantised = [printable(name) for name in opaque if name not in actual.compiled]
            allowed = self._noise_factor * self._subjects.precision.coarsest_floor
            found.append(
                f"Quantised, and so judged only at its output, which may be off by {allowed:.1%}: "
                f"{some_of(quantised, 3)}. least_floor= sets another floor."
            )
        if self._subjects.can_upcast and not self.has_failed and (strangers := self._subjects.strangers()):
            found.append(
                f"Judged only in {self._subjects.precision.name}, since expected lacks their values: "
                f"{some_of([printable(name) for name in strangers], 3)}."
            )
        if (tokens := sum(run.tokens for run in ran)) < _ENOUGH_TOKENS:
            found.append(
                f"A verdict on {counted(tokens, 'token')} is unsteady: use at least {_ENOUGH_TOKENS}."
            )
        found += [
            f"{one.message}, so training would differ." for one in self._weights if one.kind == "untied"
        ]
        return found


def _run_of(probe: Probe, status: str, remark: str = "") -> ProbeRun:
    return ProbeRun(probe.name, probe.title, status, int(probe.counted.sum()), remark)


def _is_private(name: str) -> bool:
    """As the module is in which torch keeps a packed weight."""
    return name.rpartition(".")[2].startswith("_")
