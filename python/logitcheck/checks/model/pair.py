"""The two sides of a check, and what is found out about them on the way."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor

from logitcheck.checks.model.probes.lengths import length_settings
from logitcheck.checks.model.probes.probe import Probe, TokenBatch, for_encoder_decoder
from logitcheck.checks.model.probes.training import Labels
from logitcheck.checks.model.skips import Skips
from logitcheck.errors import InputError
from logitcheck.logits.inputs import cpu_by_default
from logitcheck.replay.reference import Reference
from logitcheck.replay.roles import logits_among
from logitcheck.replay.weights.differences import WeightDifference, weight_differences
from logitcheck.replay.weights.fresh import Fresh, fresh_weights
from logitcheck.replay.weights.gradients import WeightGradients
from logitcheck.replay.weights.pairing import Pairing
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.recorded import TraceRunner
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
        context.enter_context(cpu_by_default())  # for the probes; the models keep the user's device
        yield


class ModelPair:
    """Both runners must have been started. In a self-check, of a model against itself, they are one."""

    def __init__(
        self,
        actual: Runner,
        expected: ModuleRunner,
        skips: Skips,
        dtype: torch.dtype | None = None,
        least_floor: float | None = None,
    ) -> None:
        self.actual, self.expected, self.skips = actual, expected, skips
        self.is_self_check = actual is expected
        self.takes_any_inputs = not (self.is_self_check or isinstance(actual, TraceRunner))
        self.has_decoder = bool(expected.facts.settings.get("is_encoder_decoder"))
        self.shared: list[str] = []  # the modules that are one object on both sides
        self.lengths = [
            *length_settings(actual.facts.settings, "actual"),
            *length_settings(expected.facts.settings, "expected"),
        ]
        self._dtype, self._least_floor = dtype, least_floor
        # `vocabulary` finds these.
        self.has_logits = False
        self.labels: Labels | None = None
        self._trial: Step | None = None
        # `calibrated` finds these. To widen a 16-bit model is to run it in float32.
        self.reference: Reference | None = None
        self.can_widen, self.why_not_widened = False, ""

    @cached_property
    def pairing(self) -> Pairing:
        """Made only when needed, since a few models rescale their weights in their first call."""
        return Pairing(self.actual, self.expected)

    @cached_property
    def gradients(self) -> WeightGradients:
        return WeightGradients(self.pairing)

    @cached_property
    def fresh(self) -> Fresh:
        return fresh_weights(self.pairing)

    @cached_property
    def weights(self) -> list[WeightDifference]:
        return (
            []
            if self.is_self_check
            else weight_differences(self.pairing, self.actual.facts, self.expected.tensors())
        )

    def vocabulary(self) -> int:
        """How many ids both sides know. To find out, it calls them on a few."""
        probe = Probe("", "", TokenBatch(torch.tensor([[1, 0, 1, 0, 1]])).whole())
        (step,) = (for_encoder_decoder(probe) if self.has_decoder else probe).steps
        outputs: list[dict[str, Tensor]] = []
        try:
            self.expected.run_plainly([step], keep=outputs.append)
        except (CrashError, UnsupportedError) as error:
            raise NoLanguageModelError(
                f"expected cannot be called as model(input_ids): {error}; give inputs= for a model that "
                "takes something else, or call_expected= for another signature"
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
        self.labels = self._labels(output, is_per_token) if self.has_logits else None
        return min(sizes)

    def calibrated(self, first: Recording) -> Reference:
        """The reference, set up for the precision that actual's first call shows."""
        if self.reference is not None:
            return self.reference
        aliases = self.pairing.renaming.to_expected
        skipped = {name for name in self.actual.facts.modules if self.skips.cover(name, aliases.get(name))}
        options = self._dtype, self._least_floor, skipped
        reference = Reference(
            self.expected, self.actual, self.gradients, first, self._trial or first.step, *options
        )
        is_narrow = reference.precision.dtype != torch.float32 and self._dtype in (
            None,
            reference.stored_dtype,
        )
        self.reference, self.can_widen = reference, is_narrow and not self._least_floor
        if self.can_widen and reference.quantisation.modules:
            self.stop_widening("it is quantised")
        elif self.can_widen and (self.actual.why_not_widened or not reference.dtype):
            is_compiled = self.expected.facts.compiled
            why = self.actual.why_not_widened or "expected does not run in float32"
            self.stop_widening("a side is compiled" if is_compiled else why)
        return reference

    def stop_widening(self, why: str) -> None:
        self.can_widen, self.why_not_widened = False, why

    def _labels(self, logits: Tensor, is_per_token: bool) -> Labels | None:
        def both_take(name: str) -> bool:
            return self.actual.has_parameter(name) and self.expected.has_parameter(name)

        if is_per_token and 2 * logits.shape[-1] > (self.expected.facts.table or [0])[0]:
            return Labels("targets" if both_take("targets") and not both_take("labels") else "tokens")
        if both_take("labels") and (is_per_token or logits.ndim == 2):
            return Labels("token classes" if is_per_token else "sequence classes", logits.shape[-1])
        return None

    def _actuals_vocabulary(self, step: Step, is_per_token: bool) -> list[int]:
        sizes = (self.actual.facts.table or [])[:1]
        try:
            outputs = self.actual.record(Request([step])).recordings[0].outputs()
        except UnsupportedError as error:
            if not isinstance(self.actual, ModuleRunner):  # it may take other shapes
                return sizes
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
