"""Running the chosen probes on a pair of models."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import nn

from logitcheck.checks.model.end_to_end import LogitJudge
from logitcheck.checks.model.judging import ProbeJudge
from logitcheck.checks.model.packing import why_not_packed
from logitcheck.checks.model.pair import ModelPair, NoLanguageModelError, started
from logitcheck.checks.model.probes.catalogue import ONLY_DECODERS, Catalogue, chosen_probes, probe_of_tokens
from logitcheck.checks.model.probes.inputs import differentiated, has_floats, parsed_inputs
from logitcheck.checks.model.probes.lengths import has_rotary_positions
from logitcheck.checks.model.probes.probe import Probe, TokenBatch, for_encoder_decoder
from logitcheck.checks.model.probes.recorded import recorded_probes
from logitcheck.checks.model.probes.tokens import TokenSource
from logitcheck.checks.model.probes.training import probe_of_training
from logitcheck.checks.model.refusals import NotRun
from logitcheck.checks.model.replaying import ProbeReplayer
from logitcheck.checks.model.result import ModelResult
from logitcheck.checks.model.result_builder import ResultBuilder
from logitcheck.checks.model.skips import Skips
from logitcheck.checks.model.unprobed import shared_modules
from logitcheck.errors import InputError
from logitcheck.replay.weights.differences import suspect_tokens
from logitcheck.runners.models.loading import token_decoder
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.recorded import TraceRunner
from logitcheck.runners.runner import Runner
from logitcheck.traces.outputs import has_labels
from logitcheck.traces.recording import Step
from logitcheck.traces.trace import Trace
from logitcheck.traces.visibility import compiled_modules, uncompiled
from logitcheck.verdict.limits import Limits

MAX_TOKENS = 8300

_ON_ANY_INPUTS = ("inputs", "backward", "training")  # a function has no training mode


@dataclass(frozen=True)
class ModelCheck:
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
    skips: Skips
    noise_factor: float
    logit_limits: Limits

    def check(self, actual: Any, expected: Any) -> ModelResult:
        """Compiled code is judged from outside, and then the code that it was compiled from, inside."""
        result = self._run(
            actual, expected, may_share=actual is expected and self.calls[0] is not self.calls[1]
        )
        source = self._run_uncompiled(actual, expected)
        if source is None or any(cause.kind == "crash" for cause in source.causes):
            return result
        if source.failures:
            details = [*source.details, "This was found in the code as it was before compiling."]
            return replace(source, details=details, opaque=result.opaque)
        finding = source.finding if source.gaps and not result.failures else result.finding
        details = [*result.details, f"Without compiling, {source.finding}."]
        return replace(result, finding=finding, details=details, gaps=[*result.gaps, *source.gaps])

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
                return None if compiled(sources) == before else self._run(*sources, may_share=True)
            except InputError:  # it runs only when compiled
                return None

    def _run(self, actual: Any, expected: Any, *, may_share: bool) -> ModelResult:
        ours, theirs = self._runners(actual, expected)
        with started(ours, theirs):
            models = ModelPair(ours, theirs, self.skips, self.dtype, self.least_floor)
            models.shared = [] if may_share else shared_modules(ours, theirs)
            planned = self._planned(models, is_function=not isinstance(expected, nn.Module | None))
            decode = token_decoder(self.tokenizer) if hasattr(self.tokenizer, "decode") else None
            logits = LogitJudge(self.logit_limits, self.noise_factor, decode)
            probe_judge = ProbeJudge(
                ProbeReplayer(models, self.noise_factor, self.memory, self.limit), logits
            )
            builder = ResultBuilder(models, self.noise_factor)
            for done, probe in enumerate(planned, 1):
                if builder.has_failed or self.skips.cover(probe.name, probe.title):
                    builder.leave_out(probe)
                elif probe.obstacle:
                    # Whoever lowers a limit has left out what lies beyond it.
                    is_lowered = probe.name == "long" and self.max_tokens < MAX_TOKENS
                    builder.leave_out(
                        probe, NotRun(probe.obstacle, probe.name in builder.seen.probes and not is_lowered)
                    )
                elif probe.name == "packed" and (why := why_not_packed(models, probe)):
                    builder.leave_out(probe, NotRun(why))
                else:
                    builder.add(probe_judge.judge(probe))
                if self.progress:
                    self.progress(done, len(planned))
            if self.logit_limits and not (logits.has_judged or builder.has_failed):
                raise InputError(
                    f"no probe gave logits for each token, so {', '.join(self.logit_limits)} cannot apply"
                )
            return builder.result()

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

    def _planned(self, models: ModelPair, *, is_function: bool) -> list[Probe]:
        if isinstance(models.actual, TraceRunner):
            models.remarks += models.actual.trace.remarks
            return list(recorded_probes(models.actual.trace))
        names = chosen_probes(
            self.probes, is_self_check=models.is_self_check, has_inputs=self.inputs is not None
        )
        facts, given = (models.actual.facts, models.expected.facts), None
        if self.inputs is not None:
            given = parsed_inputs(self.inputs, self.tokenizer, *facts, is_function=is_function)
        if models.is_self_check and (models.has_decoder or isinstance(given, Step)):
            raise InputError(
                "only a decoder that takes token ids can be checked against itself; give expected"
            )
        catalogue = None
        if names != ["inputs"] and (not isinstance(given, Step) or "input_ids" in given.arguments):
            try:
                catalogue = self._catalogue(models)
            except NoLanguageModelError:
                if not isinstance(given, Step):
                    raise
        if catalogue is None and self.probes is not None and (rest := set(names) - set(_ON_ANY_INPUTS)):
            raise InputError(f"the probe {min(rest)!r} needs a model that can be called on token ids alone")
        planned = []
        for name in names:
            if name == "inputs" and isinstance(given, TokenBatch):
                probe = probe_of_tokens(given, is_self_check=models.is_self_check)
                planned.append(replace(probe, key_positions=[mark.position for mark in models.lengths]))
            elif isinstance(given, Step) and name in _ON_ANY_INPUTS[: 2 if is_function else 3]:
                is_new = (
                    name == "inputs" or catalogue is None or has_floats(given) or has_labels(given.arguments)
                )
                planned += [_probe_of_step(name, given)] if is_new else []
            # Only what predicts the next token has to be blind to it.
            if catalogue is None or name == "inputs" or (name == "causal" and not models.has_logits):
                continue
            if not models.has_decoder:
                planned += catalogue.probes(name)
            elif name not in ONLY_DECODERS:
                planned += [
                    one if one.obstacle else for_encoder_decoder(one) for one in catalogue.probes(name)
                ]
        return planned

    def _catalogue(self, models: ModelPair) -> Catalogue:
        vocabulary, settings = models.vocabulary(), models.expected.facts.settings
        # On a GPU, an index past a table ends the process.
        is_on_cpu = models.actual.facts.device == models.expected.facts.device == "cpu"
        maps = math.prod(settings.get(name) or 1 for name in ("num_hidden_layers", "num_attention_heads"))
        return Catalogue(
            TokenSource(vocabulary, self.tokenizer, self.seed, models.actual.facts.settings | settings),
            models.lengths,
            suspects=suspect_tokens(models.pairing, vocabulary),
            max_tokens=int(min(self.max_tokens, models.actual.max_tokens)),
            longest_whole=models.actual.longest_whole,
            longest_backward=math.sqrt(self.limit / 4 / maps),
            is_self_check=models.is_self_check,
            labels=models.labels,
            may_overrun=has_rotary_positions(settings) and is_on_cpu,
            has_absolute_positions=models.actual.is_exported
            and models.expected.has_parameter("position_ids")
            and not has_rotary_positions(settings),
        )


def _probe_of_step(name: str, step: Step) -> Probe:
    if name == "training":
        return probe_of_training(differentiated(step), "training step on your inputs")
    counted = step.grid.places >= 0 if step.grid else None
    if name == "backward":
        return Probe(
            name,
            "backward on your inputs",
            [replace(differentiated(step), is_second=True)],
            counted,
            backward=True,
        )
    return Probe(name, "your inputs", [step], counted)
