"""Gathering the probes' outcomes into a `ModelResult`."""

import math
import re
from collections.abc import Sequence

from logitcheck.checks.model.examination import Outcome
from logitcheck.checks.model.probes.landmarks import Landmark
from logitcheck.checks.model.probes.probe import FEWEST_TOKENS, Probe
from logitcheck.checks.model.result import ModelResult, ModuleError, ModuleFault, ProbeRun
from logitcheck.checks.model.subjects import Subjects
from logitcheck.checks.model.wording import Account, account_of
from logitcheck.errors import InputError
from logitcheck.logits.result import Comparison
from logitcheck.replay.noise import Score
from logitcheck.replay.outcome import Replay
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.traces.names import outwards, owner_of
from logitcheck.verdict.gate import Cause, Gate

_NUMBERS = re.compile(r"\d+")


class Tally:
    """It keeps no outcome, so that a probe's activations are freed before the next one runs."""

    def __init__(self, subjects: Subjects, landmarks: Sequence[Landmark], noise_factor: float) -> None:
        self._subjects, self._landmarks, self._noise_factor = subjects, landmarks, noise_factor
        self._called: set[str] = set()  # on either side
        self._departed: set[str] = set()  # actual's modules whose output is plainly not their namesake's
        self._other_choices = 0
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
        if outcome.not_run and probe.name in ("inputs", "trace"):
            raise InputError(f"{probe.title} cannot be run: {outcome.not_run}")
        if outcome.not_run:
            self.skip(probe, outcome.not_run)
            return
        self._probes.append(_run_of(probe, "failed" if outcome.failed else "passed"))
        for replay in outcome.replays:
            self._note_replay(replay, probe)
        for fault, _, _ in outcome.findings:
            self._note(fault.call.module, fault.score, probe, fault.replay.noise.precision.name)
        if probe.is_thinned:
            self._warnings.append(
                f"To keep within activation_limit, {probe.title} was judged at {counted(probe.size, 'token')}: "
                "a fault at another one shows only if it reaches those."
            )
        if outcome.crash:
            self._tighten(Gate("crashed_probes", 1, 0, probe.title))
        if outcome.end_to_end:
            for gate in outcome.end_to_end.gates:
                self._tighten(gate)
            if outcome.failed or self._logits is None:
                self._logits, self._logit_gates = outcome.end_to_end.comparison, outcome.end_to_end.gates
        if outcome.failed:
            self._failure = account_of(outcome, self._subjects, self._landmarks)
            self._failed_probe = probe.name

    def skip(self, probe: Probe, why: str = "") -> None:
        self._probes.append(_run_of(probe, "not run", why))
        if why and (self._subjects.is_alone or not probe.is_optional):
            self._warnings.append(f"Not run: {probe.title}, because {printable(why)}.")

    def result(self, rounding_modules: Sequence[str]) -> ModelResult:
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
            warnings=list(
                dict.fromkeys(
                    [
                        *self._subjects.warnings,
                        *self._warnings,
                        *self._blind_spots(ran, opaque, rounding_modules),
                    ]
                )
            ),
            hints=list(account.hints),
            faults=list(account.faults),
            probe=self._failed_probe,
            modules=modules,
            probes=self._probes,
            weights=self._subjects.weights,
            opaque=opaque,
            logits=self._logits,
            logit_gates=self._logit_gates,
            finding=account.finding,
            details=account.details,
        )

    def _note_replay(self, replay: Replay, probe: Probe) -> None:
        for point in replay.points:
            search, score = replay.run.searches[point.step], replay.scores.get(point.key)
            self._called.add(point.site.module)
            namesake = search.namesake(point.site, point.shape) if point.site.edge == "output" else None
            if namesake and not point.site.is_gradient and namesake.values[0] not in replay.verified:
                self._departed.add(namesake.entries[0].site.module)
            if score is None or point.first:
                continue
            makers = [owner_of(point.site.module) if point.site.edge == "weight" else ""]
            if point.entry and point.site.edge != "weight":
                holders = search.holders.get(point.entry.value) or [point.entry]
                # A tensor that is only handed on says nothing against the module that hands it on.
                passing = [one for one in holders[1:] if one.site.is_result and replay.agrees(point)]
                is_new = replay.agrees(point) or point.entry.value not in replay.verified
                makers = [one.maker.module for one in (holders[0] if is_new else point.entry, *passing)]
            for name in makers if point.site.is_result or point.call.caller else ():
                self._note(name, score, probe, replay.noise.precision.name)
        self._called |= {call.module for search in replay.run.searches for call in search.recording.calls}
        self._other_choices += sum(
            int((one.errors > 0).sum())
            for one in replay.points
            if one.selection and one.patch and one.errors is not None
        )
        if lone := list(dict.fromkeys(replay.run.unpaired_outputs)):
            self._warnings.append(
                f"Actual has no output to compare with expected's {some_of(list(map(printable, lone)))}."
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
        """A difference is harmless if it showed, and was made up for. One that never showed is not."""
        for weight in self._subjects.weights:
            module = owner_of(weight.name)
            is_unseen = weight.kind == "rows" and module not in self._departed
            if is_unseen or (weight.kind != "rounded" and self._is_idle(module)):
                self._tighten(Gate("damaged_weights", 1, 0, weight.name))
                self._failed_probe = "weights"
                cause = Cause("weights", f"{weight.message}.", {weight.name: weight.kind})
                finding = f"{printable(weight.name)} is wrong where no probe shows it"
                fault = ModuleFault(module, self._subjects.pairing.renaming.to_expected.get(module), finding)
                return Account(finding, [fault], causes=[cause])
        return None

    def _is_idle(self, module: str) -> bool:
        """Whether the module ran on neither side, although others that differ only in a number did."""
        namesake, role = self._subjects.pairing.renaming.to_expected.get(module), _NUMBERS.sub("", module)
        is_idle = namesake is not None and self._called.isdisjoint([module, namesake])
        return is_idle and any(_NUMBERS.sub("", other) == role for other in self._called)

    def _success(self, ran: Sequence[ProbeRun], modules: Sequence[ModuleError]) -> Account:
        what = "the model agrees with itself" if self._subjects.is_alone else "the models agree"
        return Account(
            f"{what} in {counted(len(modules), 'module')}, on {counted(len(ran), 'probe')}: no error is over "
            f"{number(max(module.ratio for module in modules))}x its rounding noise",
            details=[
                f"In {counted(self._other_choices, 'place')} rounding tipped a near tie, as between two experts. "
                "The reference was run with actual's choice there."
            ]
            * bool(self._other_choices),
        )

    def _opaque(self) -> list[str]:
        actual = self._subjects.actual.facts
        holders = (
            next(outer for outer in outwards(name) if outer in actual.modules and not _is_private(outer))
            for name in actual.quantised
        )
        return list(dict.fromkeys([*actual.compiled, *holders]))

    def _blind_spots(
        self, ran: Sequence[ProbeRun], opaque: Sequence[str], rounding_modules: Sequence[str]
    ) -> list[str]:
        subjects, found = self._subjects, []
        actual, precision = subjects.actual.facts, subjects.reference and subjects.reference.precision
        if compiled := [printable(name) or "the whole model" for name in actual.compiled]:
            found.append(f"Compiled, and so judged only at its inputs and outputs: {some_of(compiled)}.")
        elif set(self._modules) == {""} and len(actual.modules) > 1 and not self.has_failed:
            found.append(
                "No tensor inside actual matched one of expected's, so only the outputs were judged."
            )
        if precision and precision.tensor_floors:
            quantised = [printable(name) for name in opaque if name not in actual.compiled]
            found.append(
                "Quantised, and so judged only at its output, which may be off by "
                f"{self._noise_factor * precision.coarsest_floor:.1%}: {some_of(quantised, 3)}. "
                "least_floor= sets another floor."
            )
        if subjects.reference and subjects.can_widen and not self.has_failed:
            narrow = subjects.reference.precision.name
            if inexact := [printable(name) for name in subjects.reference.widened_precision.tensor_floors]:
                found.append(
                    f"Judged only in {narrow}, since expected lacks their values: {some_of(inexact, 3)}."
                )
            if names := [printable(name) or "its own forward" for name in rounding_modules]:
                found.append(
                    f"Where actual rounds to 16 bits whatever its weights are, it was not also judged in float32: "
                    f"{some_of(names, 3)}. A fault there that is smaller than {narrow}'s rounding would pass."
                )
        tokens = sum(run.tokens for run in ran)
        if tokens < FEWEST_TOKENS and all(run.unit == "token" for run in ran):
            found.append(
                f"A verdict on {counted(tokens, 'token')} is unsteady: use at least {FEWEST_TOKENS}."
            )
        found += [
            f"{one.message}, so training would differ." for one in subjects.weights if one.kind == "untied"
        ]
        return found


def _run_of(probe: Probe, status: str, remark: str = "") -> ProbeRun:
    has_tokens = any(step.grid or "decoder_input_ids" in step.arguments for step in probe.steps)
    return ProbeRun(probe.name, probe.title, status, probe.size, remark, "token" if has_tokens else "example")


def _is_private(name: str) -> bool:
    """As the module is in which torch keeps a packed weight."""
    return name.rpartition(".")[2].startswith("_")
