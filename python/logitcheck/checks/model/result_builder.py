"""Gathering the probes' outcomes into a `ModelResult`."""

import math
from collections.abc import Sequence

from logitcheck.checks.model.explanation import Explanation, explanation_of
from logitcheck.checks.model.judging import ProbeOutcome
from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.probes.probe import Probe
from logitcheck.checks.model.refusals import NotRun
from logitcheck.checks.model.resolution import resolution_of
from logitcheck.checks.model.result import ModelResult, ModuleError, ModuleFault, ProbeRun
from logitcheck.checks.model.rounded_weights import explanation_of_rounding
from logitcheck.checks.model.seen import Seen
from logitcheck.checks.model.unprobed import Unprobed
from logitcheck.errors import InputError
from logitcheck.logits.result import Comparison
from logitcheck.replay.noise import Score
from logitcheck.replay.outcome import Replay
from logitcheck.replay.weights.differences import WeightDifference
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.traces.names import owner_of
from logitcheck.traces.recording import Recording
from logitcheck.verdict.gate import Cause, Gate


class ResultBuilder:
    """Takes the outcomes one by one. It keeps none, so that each probe's activations are freed."""

    def __init__(self, models: ModelPair, noise_factor: float) -> None:
        self._models, self._noise_factor, self.seen = models, noise_factor, Seen()
        self._modules: dict[str, ModuleError] = {}
        self._probes: list[ProbeRun] = []
        self._gates: dict[str, Gate] = {}
        self._logits: Comparison | None = None
        self._logit_gates: list[Gate] = []
        self._gaps: list[str] = []
        self._resolution: list[str] = []
        self._not_run: dict[str, list[str]] = {}  # the probes' titles, by the reason
        self._failure: Explanation | None = None
        self._failed_probe: str | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def add(self, outcome: ProbeOutcome) -> None:
        probe = outcome.probe
        if outcome.not_run and probe.name in ("inputs", "trace"):
            raise InputError(f"{probe.title} cannot be run: {outcome.not_run.reason}")
        if outcome.not_run:
            self.leave_out(probe, outcome.not_run)
            return
        self._probes.append(_run_of(probe, "failed" if outcome.failed else "passed"))
        for replay in outcome.replays:
            self.seen.add(probe, replay)
            self._note_replay(replay, probe)
        for fault, *_ in outcome.findings:
            dtype = fault.replay.noise.precision.name
            self._note_module(fault.call.module, fault.score, probe, dtype, is_blamed=True)
        if probe.is_thinned:
            self._resolution.append(
                f"To keep within activation_limit, the {probe.title} was judged "
                f"at {counted(probe.size, 'token')}."
            )
        if outcome.random_sides:
            self._resolution.append(
                "The two sides draw different dropout masks, so dropout was judged by its mean and spread. "
                f"A scale that is off by {number(outcome.spread)} would show, but a wrong pattern would not."
            )
        if probe.backward and not all(one.has_weight_gradients for one in _recordings(outcome)):
            self._gaps.append(
                "One backward pass ran over several calls, so no weight's gradient could be compared. "
                "Record one call with its backward pass, or give skip='backward'."
            )
        if outcome.crash:
            self._note_gate(Gate("crashed_probes", 1, 0, probe.title))
        if outcome.end_to_end:
            for gate in outcome.end_to_end.gates:
                self._note_gate(gate)
            if outcome.failed or self._logits is None:
                self._logits, self._logit_gates = outcome.end_to_end.comparison, outcome.end_to_end.gates
        if outcome.failed:
            of_rounding = explanation_of_rounding(outcome, self._models)
            self._failure = of_rounding or explanation_of(outcome, self._models)
            self._failed_probe = probe.name

    def leave_out(self, probe: Probe, why: NotRun | None = None) -> None:
        """Without a reason, an earlier probe has failed."""
        self._probes.append(_run_of(probe, "not run", why.reason if why else ""))
        if why and why.is_gap:
            self._gaps.append(
                f"The probe {probe.title!r} did not run: {printable(why.reason).rstrip('.')}. "
                f"To leave it out, give skip={probe.title!r}."
            )
        elif why:
            self._not_run.setdefault(printable(why.reason).rstrip("."), []).append(probe.title)

    def result(self, inputs: str = "inputs") -> ModelResult:
        """`inputs` names the argument that takes the user's own."""
        models, ran = self._models, [run for run in self._probes if run.status != "not run"]
        if not ran:
            reasons = list(dict.fromkeys(run.remark for run in self._probes))
            raise InputError(f"no probe could run, so nothing was compared: {some_of(reasons, 3)}")
        if not self.has_failed:
            self._look_beyond_the_probes(inputs)
        modules = list(self._modules.values())
        worst = max(modules, key=lambda module: module.ratio, default=None)
        gates = (
            [Gate("error_ratio", worst.ratio, self._noise_factor, worst.name or "the output")]
            if worst
            else []
        )
        explanation = self._failure or self._success(ran, modules)
        quantisation = models.reference and models.reference.quantisation
        return ModelResult(
            gates=[*gates, *self._gates.values()],
            causes=list(explanation.causes),
            gaps=list(dict.fromkeys(self._gaps)),
            resolution=[
                *resolution_of(models, self.seen, self._noise_factor),
                *self._resolution,
                *(f"Not run, since {why}: {', '.join(titles)}." for why, titles in self._not_run.items()),
            ],
            hints=list(explanation.hints),
            faults=list(explanation.faults),
            probe=self._failed_probe,
            modules=modules,
            probes=self._probes,
            weights=[*models.weights, *(quantisation.faults if quantisation else ())],
            opaque=[*models.actual.facts.compiled, *(quantisation.modules if quantisation else ())],
            logits=self._logits,
            logit_gates=self._logit_gates,
            finding=explanation.finding,
            details=explanation.details,
        )

    def _look_beyond_the_probes(self, inputs: str) -> None:
        if not self._modules:
            raise InputError("skip leaves out every module, so nothing was compared")
        unprobed = Unprobed(self._models, self.seen, inputs)
        self._gaps += unprobed.gaps()
        if unprobed.never_run and not self._models.takes_any_inputs:
            self._resolution.append(
                f"These did not run: {some_of(list(map(printable, unprobed.never_run)), 3)}."
            )
        if unprobed.damaged:
            self._fail_by_weight(unprobed.damaged[0])

    def _fail_by_weight(self, weight: WeightDifference) -> None:
        self._note_gate(Gate("damaged_weights", 1, 0, weight.name))
        module, finding = owner_of(weight.name), f"{printable(weight.name)} is wrong where no probe shows it"
        assert self._models.reference is not None
        source = self._models.reference.quantisation.blocks.sources.get(weight.name)
        theirs = owner_of(source) if source else self._models.pairing.renaming.to_expected.get(module)
        fault = ModuleFault(module, theirs, finding)
        cause = Cause("weights", f"{weight.message}.", {weight.name: weight.kind})
        self._failure, self._failed_probe = Explanation(finding, [fault], causes=[cause]), "weights"

    def _note_replay(self, replay: Replay, probe: Probe) -> None:
        for point in replay.points:
            if (score := replay.scores.get(point.key)) is None or point.first:
                continue
            makers = [owner_of(point.site.module) if point.site.edge == "weight" else ""]
            if point.entry and point.site.edge != "weight":
                holders = replay.run.searches[point.step].holders.get(point.entry.value) or [point.entry]
                # A tensor that is only handed on says nothing against the module that hands it on.
                passing = [one for one in holders[1:] if one.site.is_result and replay.agrees(point)]
                is_new = replay.agrees(point) or point.entry.value not in replay.verified
                makers = [one.maker.module for one in (holders[0] if is_new else point.entry, *passing)]
            for name in makers if point.site.is_result or point.call.caller else ():
                self._note_module(name, score, probe, replay.noise.precision.name)

    def _note_module(
        self, name: str, score: Score, probe: Probe, dtype: str, *, is_blamed: bool = False
    ) -> None:
        """A module keeps its worst score; a faulty one has the score that the report's sentences give."""
        passed = score.ratio <= self._noise_factor
        is_worst = name not in self._modules or score.ratio > self._modules[name].ratio
        if score.floor < math.inf and (is_worst or (is_blamed and not passed)):
            self._modules[name] = ModuleError(name, *score.shares, score.ratio, passed, probe.name, dtype)

    def _note_gate(self, gate: Gate) -> None:
        if gate.name not in self._gates or gate.usage > self._gates[gate.name].usage:
            self._gates[gate.name] = gate

    def _success(self, ran: Sequence[ProbeRun], modules: Sequence[ModuleError]) -> Explanation:
        what = "the model agrees with itself" if self._models.is_self_check else "the models agree"
        extent = f"{what} in {counted(len(modules), 'module')}, on {counted(len(ran), 'probe')}"
        if self._gaps:
            return Explanation(f"{extent}, but not everything was seen")
        ties = (
            f"In {counted(self.seen.other_choices, 'place')} rounding tipped a near tie, as between two "
            "experts. The reference was run with actual's choice there."
        )
        worst = max(one.ratio for one in modules)
        return Explanation(
            f"{extent}: no error is over {number(worst)}x its rounding noise"
            if worst
            else f"{extent}: every error is 0",
            details=[ties] if self.seen.other_choices else [],
        )


def _recordings(outcome: ProbeOutcome) -> list[Recording]:
    return [search.recording for replay in outcome.replays for search in replay.run.searches]


def _run_of(probe: Probe, status: str, remark: str = "") -> ProbeRun:
    has_tokens = all(step.grid or "decoder_input_ids" in step.arguments for step in probe.steps)
    return ProbeRun(probe.name, probe.title, status, probe.size, remark, "token" if has_tokens else "example")
