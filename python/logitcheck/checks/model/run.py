"""Running the probes on a pair of models, one after another, until one fails."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from logitcheck.checks.model.end_to_end import LogitJudge
from logitcheck.checks.model.judging import ProbeJudge
from logitcheck.checks.model.packing import why_not_packed
from logitcheck.checks.model.pair import ModelPair, started
from logitcheck.checks.model.plan import MAX_TOKENS, ProbePlanner
from logitcheck.checks.model.probes.probe import Probe
from logitcheck.checks.model.refusals import NotRun
from logitcheck.checks.model.replaying import ProbeReplayer
from logitcheck.checks.model.result import ModelResult
from logitcheck.checks.model.result_builder import ResultBuilder
from logitcheck.checks.model.skips import Skips
from logitcheck.checks.model.unprobed import shared_modules
from logitcheck.errors import InputError
from logitcheck.runners.models.loading import token_decoder
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.recorded import TraceRunner
from logitcheck.runners.runner import CrashError, Runner
from logitcheck.traces.recording import Step
from logitcheck.traces.trace import Trace
from logitcheck.traces.visibility import compiled_modules, uncompiled
from logitcheck.verdict.limits import Limits


@dataclass(frozen=True, kw_only=True)
class ModelCheck:
    """The arguments of `check_model`, once they are validated."""

    planner: ProbePlanner
    skips: Skips
    call: Callable[..., Any] | None
    call_expected: Callable[..., Any] | None
    dtype: torch.dtype | None
    least_floor: float | None
    noise_factor: float
    logit_limits: Limits
    activation_memory: int
    progress: Callable[[int, int], None] | None

    def result(self, actual: Any, expected: Any) -> ModelResult:
        """Compiled code is judged from outside, and then the code that it was compiled from, inside."""
        is_test_of_calls = actual is expected and self.call is not self.call_expected
        result = self._run(actual, expected, may_share=is_test_of_calls)
        source = self._run_uncompiled([actual, expected])
        if source is None or any(cause.kind == "crash" for cause in source.causes):
            return result
        if source.failures:
            details = [*source.details, "This was found in the code as it was before compiling."]
            return replace(source, details=details, opaque=result.opaque)
        finding = source.finding if source.gaps and not result.failures else result.finding
        details = [*result.details, f"Without compiling, {source.finding}."]
        return replace(result, finding=finding, details=details, gaps=[*result.gaps, *source.gaps])

    def _run_uncompiled(self, sides: Sequence[Any]) -> ModelResult | None:
        if not any(compiled := _compiled_parts(sides)):
            return None
        with ExitStack() as context:
            sources = [
                context.enter_context(uncompiled(one)) if isinstance(one, nn.Module) else one for one in sides
            ]
            try:
                return None if _compiled_parts(sources) == compiled else self._run(*sources, may_share=True)
            except InputError:  # it runs only when compiled
                return None

    def _run(self, actual: Any, expected: Any, *, may_share: bool) -> ModelResult:
        ours, theirs = self._runners(actual, expected)
        with started(ours, theirs):
            models = ModelPair(ours, theirs, self.skips, self.dtype, self.least_floor)
            models.shared = [] if may_share else shared_modules(ours, theirs)
            probes, tokenizer = self.planner.planned(models), self.planner.tokenizer
            decode = token_decoder(tokenizer) if hasattr(tokenizer, "decode") else None
            logits = LogitJudge(self.logit_limits, self.noise_factor, decode)
            sizes = self.activation_memory, self.planner.activation_limit
            judge = ProbeJudge(ProbeReplayer(models, self.noise_factor, *sizes), logits)
            builder = ResultBuilder(models, self.noise_factor)
            for done, probe in enumerate(probes, 1):
                if builder.has_failed:
                    builder.leave_out(probe)
                elif why := self._why_not_run(probe, models, builder):
                    builder.leave_out(probe, why)
                else:
                    builder.add(judge.judge(probe))
                if self.progress:
                    self.progress(done, len(probes))
            if (step := builder.seen.first_step) and isinstance(ours, ModuleRunner):
                if self.call:
                    _refuse_other_model("call", ours, theirs, step)
                if self.call_expected:
                    _refuse_other_model("call_expected", theirs, ours, step)
            if self.logit_limits and not (logits.has_judged or builder.has_failed):
                raise InputError(
                    f"no probe gave logits for each token, so {', '.join(self.logit_limits)} cannot apply"
                )
            return builder.result()

    def _why_not_run(self, probe: Probe, models: ModelPair, builder: ResultBuilder) -> NotRun | None:
        if self.skips.cover(probe.name, probe.title):
            return NotRun("skip leaves it out")
        if probe.obstacle:
            # A user who lowers max_tokens has left out on purpose what lies beyond it.
            is_left_out = probe.name == "long" and self.planner.max_tokens < MAX_TOKENS
            return NotRun(probe.obstacle, is_gap=probe.name in builder.seen.probes and not is_left_out)
        if probe.name == "packed" and (reason := why_not_packed(models, probe)):
            return NotRun(reason)
        return None

    def _runners(self, actual: Any, expected: Any) -> tuple[Runner, ModuleRunner]:
        if not isinstance(actual, Trace | Runner):
            actual = ModuleRunner("actual", actual, self.call)
            if expected is None:
                return actual, actual
        elif expected is None:
            raise InputError("only a model in this process can be checked against itself; give expected")
        elif self.call is not None:
            raise InputError("call= needs a model in this process")
        elif isinstance(actual, Trace):
            if self.planner.inputs is not None or self.planner.probes is not None:
                raise InputError(
                    "a trace is judged on the calls that it holds, so it takes no inputs or probes"
                )
            actual = TraceRunner(actual)
        return actual, ModuleRunner("expected", expected, self.call_expected)


def _refuse_other_model(option: str, side: ModuleRunner, other: ModuleRunner, step: Step) -> None:
    """A `call` that runs the other side's model by mistake would have that model compared with itself."""
    if side.model is other.model or not side.is_unused:
        return
    calls: list[object] = []
    with other.model.register_forward_pre_hook(lambda *_: calls.append(None)), suppress(CrashError):
        side.run_plainly([step])
    if calls:
        raise InputError(f"{option}= runs {other.name}; it must call the model that it is given")


def _compiled_parts(sides: Sequence[Any]) -> list[list[str]]:
    return [compiled_modules(one) for one in sides if isinstance(one, nn.Module)]
