"""The two sides of a check, and what is found out about them on the way."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor

from logitcheck.checks.model.probes.probe import Batch, Probe, for_encoder_decoder
from logitcheck.errors import InputError
from logitcheck.replay.reference import Reference
from logitcheck.replay.roles import logits_among
from logitcheck.replay.weights.differences import WeightDifference, weight_differences
from logitcheck.replay.weights.pairing import Pairing
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.runner import CrashError, Request, Runner, UnsupportedError
from logitcheck.traces.outputs import main_output
from logitcheck.traces.recording import Recording, Step


class NoLanguageModelError(InputError):
    """Expected cannot be called on token ids alone."""


@contextmanager
def started(*runners: Runner) -> Iterator[None]:
    with ExitStack() as context:
        for runner in dict.fromkeys(runners):
            context.enter_context(runner.started())
        if (
            torch.get_default_device().type != "cpu"
        ):  # the models keep it, but probes and figures are the CPU's
            context.enter_context(torch.device("cpu"))
        yield


class Subjects:
    """Both runners must have been started. For a model against itself they are one."""

    def __init__(
        self,
        actual: Runner,
        expected: ModuleRunner,
        dtype: torch.dtype | None = None,
        least_floor: float | None = None,
    ) -> None:
        self.actual, self.expected, self.is_alone = actual, expected, actual is expected
        self.has_decoder = bool(expected.facts.settings.get("is_encoder_decoder"))
        self.has_logits = False
        self.warnings: list[str] = []
        self.can_widen = False
        self.reference: Reference | None = None  # once actual has shown its precision
        self._dtype, self._least_floor = dtype, least_floor
        self._trial: Step | None = None

    @cached_property
    def pairing(self) -> Pairing:
        """Not before the first call, in which a few models rescale their weights."""
        return Pairing(self.actual, self.expected)

    @cached_property
    def weights(self) -> list[WeightDifference]:
        return (
            []
            if self.is_alone
            else weight_differences(self.pairing, self.actual.facts, self.expected.tensors())
        )

    def vocabulary(self) -> int:
        """How many ids both sides know. To find out, it calls them on a few."""
        probe = Probe("", "", Batch(torch.tensor([[1, 0, 1, 0, 1]])).whole())
        (step,) = (for_encoder_decoder(probe) if self.has_decoder else probe).steps
        outputs: list[dict[str, Tensor]] = []
        try:
            self.expected.run_plainly([step], keep=outputs.append)
        except (CrashError, UnsupportedError) as error:
            raise NoLanguageModelError(
                f"expected cannot be called as model(input_ids): {error}; give inputs= for a model that takes "
                "something else, or call_expected= for another signature"
            ) from error
        self._trial, table = step, self.expected.facts.table
        if (name := main_output(outputs[0])) is None:
            raise NoLanguageModelError("expected returns no tensor for token ids")
        output = outputs[0][name]
        self.has_logits = name == "logits" or logits_among(outputs[0], step, self.expected.facts) is not None
        is_per_token = output.shape[:-1] == (1, 5)
        if is_per_token and (output == output[:, :1]).all():
            raise InputError("expected gives the same logits for every token, so a pass would mean nothing")
        sizes = [output.shape[-1]] if self.has_logits and is_per_token else []
        sizes += [*(table or [])[:1], *self._actuals_vocabulary(step, is_per_token)]
        if not sizes:
            raise NoLanguageModelError("expected has no embedding that says which ids it takes; give inputs=")
        return min(sizes)

    def calibrated(self, first: Recording) -> Reference:
        if self.reference is None:
            reference = self.reference = Reference(
                self.expected,
                self.actual,
                self.pairing,
                first,
                self._trial or first.step,
                self._dtype,
                self._least_floor,
            )
            is_narrow = reference.precision.dtype == reference.stored_dtype != torch.float32
            self.can_widen = is_narrow and not (self._least_floor or self.actual.facts.quantised)
            if self.can_widen and (
                why := self.actual.why_not_widened
                or ("" if reference.dtype else "expected does not run in it")
            ):
                self.stop_widening("a side is compiled" if self.expected.facts.compiled else why)
        return self.reference

    def stop_widening(self, why: str) -> None:
        assert self.reference is not None
        self.can_widen = False
        self.warnings.append(
            f"Actual was not also judged in float32, because {why}. A fault smaller than "
            f"{self.reference.precision.name}'s rounding would pass."
        )

    def _actuals_vocabulary(self, step: Step, is_per_token: bool) -> list[int]:
        sizes = (self.actual.facts.table or [])[:1]
        try:
            outputs = self.actual.record(Request([step])).recordings[0].outputs()
        except UnsupportedError as error:
            raise InputError(f"actual {error}; for another signature, give call=") from error
        except CrashError:  # which the first probe will report
            return sizes
        if not (self.has_logits and is_per_token):
            return sizes
        shape = outputs[name].shape if (name := main_output(outputs)) else None
        if shape is None or shape[:-1] != (1, 5):
            found = "no logits" if shape is None else f"logits of shape {list(shape)}"
            raise InputError(
                f"actual returned {found} for ids of shape [1, 5]; for another signature, give call="
            )
        return [*sizes, shape[-1]]
