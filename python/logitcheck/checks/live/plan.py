"""Running the chosen probes on a pair of models."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import nn

from logitcheck.checks.live.examination import Examiner
from logitcheck.checks.live.probes.catalogue import Catalogue
from logitcheck.checks.live.probes.landmarks import Landmark, has_rotary_positions, landmarks_of
from logitcheck.checks.live.probes.tokens import Tokens, special_tokens
from logitcheck.checks.live.result import ModelResult
from logitcheck.checks.live.subjects import Subjects
from logitcheck.checks.live.tally import Tally
from logitcheck.checks.live.weights.differences import suspect_tokens
from logitcheck.checks.live.whole_run import LogitJudge
from logitcheck.errors import InputError
from logitcheck.runners.models.insides import compiled_modules, uncompiled
from logitcheck.runners.models.loading import token_decoder
from logitcheck.verdict.limits import Limits


@dataclass(frozen=True)
class Plan:
    """The arguments of `check_model`, once they are checked."""

    probes: Sequence[str]
    _: KW_ONLY
    inputs: Any
    tokenizer: Any
    calls: tuple[Callable[..., Any] | None, Callable[..., Any] | None]
    dtype: torch.dtype | None
    least_floor: float | None
    max_tokens: int
    memory: int
    seed: int
    progress: Callable[[int, int], None] | None
    noise_factor: float
    logit_limits: Limits

    def check(self, actual: nn.Module, expected: nn.Module | None) -> ModelResult:
        """Compiled code is judged from outside, and then the code that it was compiled from, inside."""
        result = self._run(actual, expected)
        source = self._run_uncompiled(actual, expected)
        if source is None or any(cause.kind == "crash" for cause in source.causes):
            return result
        if source.passed:
            return replace(result, details=[*result.details, f"Without compiling, {source.finding}."])
        details = [*source.details, "This was found in the code as it was before compiling."]
        return replace(source, details=details, opaque=result.opaque)

    def _run_uncompiled(self, actual: nn.Module, expected: nn.Module | None) -> ModelResult | None:
        def compiled(*models: nn.Module | None) -> list[list[str]]:
            return [compiled_modules(model) for model in models if model is not None]

        if not any(before := compiled(actual, expected)):
            return None
        with ExitStack() as context:
            actual = context.enter_context(uncompiled(actual))
            expected = None if expected is None else context.enter_context(uncompiled(expected))
            try:
                return None if compiled(actual, expected) == before else self._run(actual, expected)
            except InputError:  # it runs only when compiled
                return None

    def _run(self, actual: nn.Module, expected: nn.Module | None) -> ModelResult:
        subjects = Subjects(actual, expected, self.calls, self.dtype, self.least_floor)
        landmarks = [mark for side in subjects.sides for mark in landmarks_of(side.model, side.name)]
        catalogue = self._catalogue(subjects, landmarks)
        tokenizer = self.tokenizer
        decode = token_decoder(tokenizer) if hasattr(tokenizer, "decode") else None
        logit_judge = LogitJudge(subjects, self.logit_limits, self.noise_factor, decode)
        examiner = Examiner(subjects, logit_judge, self.noise_factor, self.memory)
        tally = Tally(subjects, landmarks, self.noise_factor)
        planned = catalogue.probes(self.probes)
        for done, probe in enumerate(planned, 1):
            if tally.has_failed:
                tally.skip(probe)
            else:
                tally.add(examiner.examine(probe))
            if self.progress:
                self.progress(done, len(planned))
        unseen = [
            f"No probe reaches {mark.setting}={mark.position}, which is past max_tokens={self.max_tokens}."
            for mark in catalogue.out_of_reach
        ]
        if actual is expected:
            unseen.append(
                "Actual and expected are one object. To check a model against itself, give only actual."
            )
        return tally.result(list(dict.fromkeys(unseen)))

    def _catalogue(self, subjects: Subjects, landmarks: Sequence[Landmark]) -> Catalogue:
        expected = subjects.expected.model
        tokens = Tokens(subjects.vocabulary, self.tokenizer, self.seed, special_tokens(expected))
        return Catalogue(
            tokens,
            landmarks,
            inputs=None if self.inputs is None else tokens.given(self.inputs),
            suspects=suspect_tokens(subjects.pairing, subjects.vocabulary),
            max_tokens=self.max_tokens,
            is_alone=subjects.is_alone,
            # On a GPU, an index past the end of a table ends the process.
            may_overrun=has_rotary_positions(expected)
            and all(side.device.type == "cpu" for side in subjects.sides),
        )
