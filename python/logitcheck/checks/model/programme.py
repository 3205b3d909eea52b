"""Running the chosen probes on a pair of models."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import nn

from logitcheck.checks.model.end_to_end import LogitJudge
from logitcheck.checks.model.examination import Examiner
from logitcheck.checks.model.probes.catalogue import Catalogue, chosen_probes, probe_of_tokens
from logitcheck.checks.model.probes.inputs import differentiated, has_floats, parsed_inputs
from logitcheck.checks.model.probes.landmarks import Landmark, has_rotary_positions, landmarks_of
from logitcheck.checks.model.probes.probe import Batch, Probe, for_encoder_decoder
from logitcheck.checks.model.probes.recorded import recorded_probes
from logitcheck.checks.model.probes.tokens import Tokens, special_tokens
from logitcheck.checks.model.result import ModelResult
from logitcheck.checks.model.subjects import NoLanguageModelError, Subjects, started
from logitcheck.checks.model.tally import Tally
from logitcheck.errors import InputError
from logitcheck.replay.weights.differences import suspect_tokens
from logitcheck.runners.models.loading import token_decoder
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.recorded import TraceRunner
from logitcheck.runners.runner import Runner
from logitcheck.traces.insides import compiled_modules, uncompiled
from logitcheck.traces.trace import Trace
from logitcheck.verdict.limits import Limits


@dataclass(frozen=True)
class Programme:
    """The arguments of `check_model`, once they are checked."""

    probes: Sequence[str] | str | None
    _: KW_ONLY
    inputs: Any
    tokenizer: Any
    calls: tuple[Callable[..., Any] | None, Callable[..., Any] | None]
    dtype: torch.dtype | None
    least_floor: float | None
    max_tokens: int
    memory: int
    limit: int
    seed: int
    progress: Callable[[int, int], None] | None
    noise_factor: float
    logit_limits: Limits

    def check(self, actual: Any, expected: Any) -> ModelResult:
        """Compiled code is judged from outside, and then the code that it was compiled from, inside."""
        result = self._run(actual, expected)
        source = self._run_uncompiled(actual, expected)
        if source is None or any(cause.kind == "crash" for cause in source.causes):
            return result
        if source.passed:
            return replace(result, details=[*result.details, f"Without compiling, {source.finding}."])
        details = [*source.details, "This was found in the code as it was before compiling."]
        return replace(source, details=details, opaque=result.opaque)

    def _run_uncompiled(self, *models: Any) -> ModelResult | None:
        def compiled(models: Sequence[Any]) -> list[list[str]]:
            return [compiled_modules(model) for model in models if isinstance(model, nn.Module)]

        if not any(before := compiled(models)):
            return None
        with ExitStack() as context:
            sources = [
                context.enter_context(uncompiled(one) if isinstance(one, nn.Module) else nullcontext(one))
                for one in models
            ]
            try:
                return None if compiled(sources) == before else self._run(*sources)
            except InputError:  # it runs only when compiled
                return None

    def _run(self, actual: Any, expected: Any) -> ModelResult:
        ours, theirs = self._runners(actual, expected)
        with started(ours, theirs):
            subjects = Subjects(ours, theirs, self.dtype, self.least_floor)
            sides = {"actual": ours, "expected": theirs}
            landmarks = [
                mark for side, one in sides.items() for mark in landmarks_of(one.facts.settings, side)
            ]
            planned = self._planned(
                subjects, landmarks, is_function=not isinstance(expected, nn.Module | None)
            )
            decode = token_decoder(self.tokenizer) if hasattr(self.tokenizer, "decode") else None
            logits = LogitJudge(self.logit_limits, self.noise_factor, decode)
            examiner = Examiner(subjects, logits, self.noise_factor, memory=self.memory, limit=self.limit)
            tally = Tally(subjects, landmarks, self.noise_factor)
            for done, probe in enumerate(planned, 1):
                if tally.has_failed:
                    tally.skip(probe)
                else:
                    tally.add(examiner.examine(probe))
                if self.progress:
                    self.progress(done, len(planned))
            if self.logit_limits and not (logits.has_judged or tally.has_failed):
                raise InputError(
                    f"no probe gave logits for each token, so {', '.join(self.logit_limits)} cannot be applied"
                )
            if actual is expected:
                subjects.warnings.append(
                    "Actual and expected are one object. To check a model against itself, give only actual."
                )
            return tally.result(list(examiner.rounding_modules))

    def _runners(self, actual: Any, expected: Any) -> tuple[Runner, ModuleRunner]:
        if not isinstance(actual, Trace | Runner):
            runner = ModuleRunner("actual", actual, self.calls[0])
            return runner, runner if expected is None else ModuleRunner("expected", expected, self.calls[1])
        if expected is None:
            raise InputError("only a model in this process can be checked against itself; give expected")
        if self.calls[0] is not None:
            raise InputError("call= needs a model in this process")
        if isinstance(actual, Trace) and (self.inputs is not None or self.probes is not None):
            raise InputError("a trace is judged on the calls that it holds, so it takes no inputs or probes")
        return TraceRunner(actual) if isinstance(actual, Trace) else actual, ModuleRunner(
            "expected", expected, self.calls[1]
        )

    def _planned(
        self, subjects: Subjects, landmarks: Sequence[Landmark], *, is_function: bool
    ) -> list[Probe]:
        if isinstance(subjects.actual, TraceRunner):
            subjects.warnings += subjects.actual.trace.remarks
            return list(recorded_probes(subjects.actual.trace))
        names = chosen_probes(self.probes, is_alone=subjects.is_alone, has_inputs=self.inputs is not None)
        facts = subjects.actual.facts, subjects.expected.facts
        given = (
            None
            if self.inputs is None
            else parsed_inputs(self.inputs, self.tokenizer, *facts, is_function=is_function)
        )
        if subjects.is_alone and (subjects.has_decoder or not isinstance(given, Batch | None)):
            raise InputError(
                "only a decoder that takes token ids can be checked against itself; give expected"
            )
        takes_ids = isinstance(given, Batch | None) or "input_ids" in given.arguments
        catalogue = None
        if takes_ids and names != ["inputs"]:
            try:
                catalogue = self._catalogue(subjects, landmarks)
            except NoLanguageModelError:
                if isinstance(given, Batch | None):
                    raise
        if catalogue is None and self.probes is not None and (rest := set(names) - {"inputs", "backward"}):
            raise InputError(f"the probe {min(rest)!r} needs a model that can be called on token ids alone")
        planned = []
        for name in names:
            if name == "inputs" and isinstance(given, Batch):
                planned.append(
                    replace(
                        probe_of_tokens(given, is_alone=subjects.is_alone),
                        landmarks=[m.position for m in landmarks],
                    )
                )
            elif name in ("inputs", "backward") and not isinstance(given, Batch | None):
                counted = given.grid.places >= 0 if given.grid else None
                if name == "inputs":
                    planned.append(Probe(name, "your inputs", [given], counted))
                elif catalogue is None or has_floats(given):
                    planned.append(
                        Probe(
                            name, "backward on your inputs", [differentiated(given)], counted, backward=True
                        )
                    )
            # Only what predicts the next token has to be blind to it.
            if catalogue and name != "inputs" and (name != "causal" or subjects.has_logits):
                planned += (
                    map(for_encoder_decoder, catalogue.probes(name))
                    if subjects.has_decoder
                    else catalogue.probes(name)
                )
        return planned

    def _catalogue(self, subjects: Subjects, landmarks: Sequence[Landmark]) -> Catalogue:
        vocabulary, settings = subjects.vocabulary(), subjects.expected.facts.settings
        is_on_cpu = subjects.actual.facts.device == subjects.expected.facts.device == "cpu"
        catalogue = Catalogue(
            Tokens(vocabulary, self.tokenizer, self.seed, special_tokens(settings)),
            landmarks,
            suspects=suspect_tokens(subjects.pairing, vocabulary),
            max_tokens=self.max_tokens,
            is_alone=subjects.is_alone,
            may_overrun=has_rotary_positions(settings)
            and is_on_cpu,  # on a GPU, an index past a table ends the process
        )
        subjects.warnings += dict.fromkeys(
            f"No probe reaches {mark.setting}={mark.position}, which is past max_tokens={self.max_tokens}."
            for mark in catalogue.out_of_reach
        )
        return catalogue
