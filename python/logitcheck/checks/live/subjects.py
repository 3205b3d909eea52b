"""The two models, and the four ways in which they are run.

- *reference*: expected in float32, with its weights rounded as actual's are.
- *twin*: expected at actual's precision.
- *native*: actual as it is.
- *upcast*: a 16-bit actual in float32, where an error a thousand times smaller shows.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.checks.live.copies import Cast, Copies
from logitcheck.checks.live.precision import LEAST_FLOORS, Precision, coarsest, name_of
from logitcheck.checks.live.probes.probe import Batch
from logitcheck.checks.live.quantisation import quantised_floors
from logitcheck.checks.live.side import Side, Values
from logitcheck.checks.live.trace.gradients import Gradients
from logitcheck.checks.live.trace.twin import shaken
from logitcheck.checks.live.weights.aliases import module_aliases
from logitcheck.checks.live.weights.pairing import Pairing
from logitcheck.errors import InputError
from logitcheck.runners.models.borrowing import is_plain
from logitcheck.runners.models.convention import described

_TRIAL = Batch(torch.tensor([[1, 0, 1, 0, 1]])).whole()


class Subjects:
    def __init__(
        self,
        actual: nn.Module,
        expected: nn.Module | None,
        calls: tuple[Callable[..., Any] | None, Callable[..., Any] | None],
        dtype: torch.dtype | None,
        least_floor: float | None,
    ) -> None:
        self.warnings: list[str] = []
        self.is_alone = expected is None
        self.actual = Side("actual", actual, calls[0])
        self.expected = self.actual if expected is None else Side("expected", expected, calls[1])
        self.sides = list(dict.fromkeys([self.actual, self.expected]))
        # Before the weights are read: a few models rescale theirs in their first call.
        logits = [self._first_logits(side) for side in reversed(self.sides)]
        self.vocabulary = min(found.shape[-1] for found in logits if found is not None)
        stored = coarsest([self.actual.dtype, self.expected.dtype])
        self.pairing = Pairing(self.actual.model, self.expected.model, stored)
        self.gradients, self.cuts = Gradients(self.pairing), self.pairing.cuts()
        self._copies = Copies()
        self._sources = self._find_sources()

        dtype = dtype or coarsest([stored, *(found.dtype for found in logits if found is not None)])
        quantised = self.actual.quantised
        floor = least_floor if least_floor and not quantised else LEAST_FLOORS[dtype]
        self.precision = Precision(dtype, floor, self._quantised_floors(least_floor))
        self._reference_dtype: torch.dtype | None = torch.float32
        if self.expected.compiled or not self._runs(self.expected, self.reference()):
            self._reference_dtype = None
        self._twin_dtype = None if dtype == torch.float32 or self._reference_dtype is None else dtype
        if self._twin_dtype and not self._runs(self.expected, self.twin()):
            self._twin_dtype = None
        self.can_upcast = dtype == stored != torch.float32 and not (least_floor or quantised)
        if self.can_upcast and (self.actual.compiled or self._reference_dtype is None):
            self.stop_upcasting(
                "a side is compiled" if self._reference_dtype else "expected does not run in it"
            )

    @property
    def has_twin(self) -> bool:
        """Whether the twin rounds otherwise than the reference does. If not, it has to be shaken."""
        return self._twin_dtype is not None

    @cached_property
    def aliases(self) -> dict[str, str]:
        return module_aliases(self.pairing, self.actual.modules, self.expected.modules)

    def reference(self) -> Values:
        return self._expected_in(self._reference_dtype)

    def twin(self) -> Values:
        return self._expected_in(self._twin_dtype or self._reference_dtype)

    def upcast(self, *, shake_inexact: bool = False) -> Values:
        tensors = [*self.actual.weights.values(), *filter(is_plain, self.actual.model.buffers())]
        values = self._copies.values(
            {tensor: Cast(tensor, tensor.dtype, torch.float32) for tensor in tensors}
        )
        if shake_inexact:
            for tensor in self.inexact_tensors():
                copy = values.pop(tensor, tensor)
                self._copies.drop(Cast(tensor, tensor.dtype, torch.float32))
                values[tensor] = shaken(copy.detach(), self.precision.dtype)
        return values

    def inexact_tensors(self) -> list[Tensor]:
        """Actual's weights and buffers that were rounded to 16 bits otherwise than the reference's."""
        if self.is_alone:
            return []
        is_finer = coarsest([self.actual.dtype]) != self.pairing.dtype
        weights = [
            weight
            for name, weight in self.actual.weights.items()
            if not self.pairing.pairs[name].origins or (is_finer and not self._fits(weight))
        ]
        return [
            *weights,
            *(held for held in self.actual.model.buffers() if is_plain(held) and held.itemsize == 2),
        ]

    def strangers(self) -> list[str]:
        """Actual's weights whose values expected does not have."""
        return [name for name, pair in self.pairing.pairs.items() if not pair.origins]

    def stop_upcasting(self, why: str) -> None:
        self.can_upcast = False
        self.warnings.append(
            f"Actual was not also judged in float32, because {why}. A fault smaller than "
            f"{name_of(self.precision.dtype)}'s rounding would pass."
        )

    def _expected_in(self, dtype: torch.dtype | None) -> Values:
        if dtype is None:
            return {}
        casts = {weight: Cast(*source, dtype) for weight, source in self._sources.items()}
        for buffer in filter(is_plain, self.expected.model.buffers()):
            # A table is added to activations and needs their dtype. Frequencies must not be rounded.
            if dtype == torch.float32 or (buffer.ndim > 1 and self.expected.dtype != dtype):
                casts[buffer] = Cast(buffer, buffer.dtype, dtype)
        if self.expected.dtype == dtype != torch.float32:
            return {}
        return self._copies.values(casts)

    def _find_sources(self) -> dict[Tensor, tuple[Tensor, torch.dtype]]:
        """For each of expected's weights, a tensor of its values, and the dtype that actual has them in."""
        sources = {}
        for name, users in self.pairing.users().items():
            weight = self.expected.weights[name]
            held = self.actual.weights[users[0].name] if users else None
            # A weight that actual keeps in float32, as routers and norms may be, is not rounded.
            is_rounded = held is None or held.dtype == self.pairing.dtype or self._fits(held)
            through = self.pairing.dtype if is_rounded else weight.dtype
            is_shared = users and users[0].is_namesake and through != weight.dtype
            if is_shared and held is not None and (held.dtype, held.device) == (through, weight.device):
                weight = held  # so that the reference and the upcast actual need one copy between them
            sources[self.expected.weights[name]] = weight, through
        return sources

    def _fits(self, weight: Tensor) -> bool:
        return torch.equal(weight.detach().to(self.pairing.dtype).to(weight.dtype), weight)

    def _quantised_floors(self, given: float | None) -> dict[str, float]:
        if given:
            return dict.fromkeys(self.actual.quantised, given)
        unused = [self.expected.weights[name] for name, users in self.pairing.users().items() if not users]
        return quantised_floors(self.actual.quantised, unused, is_alone=self.is_alone)

    def _first_logits(self, side: Side) -> Tensor | None:
        """None if actual alone crashes, which the first probe will report."""
        kept: list[Tensor] = []
        try:
            side.run(_TRIAL, {}, keep=kept.append)
        except Exception as error:
            is_from_call = isinstance(error, InputError) or (
                isinstance(error, TypeError) and "forward()" in str(error)
            )
            if side is self.expected or (is_from_call and side.module_of(error) == ""):
                option = "call" if side is self.actual else "call_expected"
                raise InputError(
                    f"{side.name} cannot be called as model(input_ids): {described(error)}; "
                    f"for another signature, give {option}="
                ) from error
        if side is self.expected and (kept[0] == kept[0][0]).all():
            raise InputError(
                f"{side.name} gives the same logits for every token, so a pass would mean nothing"
            )
        return kept[0] if kept else None

    @staticmethod
    def _runs(side: Side, values: Values) -> bool:
        try:
            side.run(_TRIAL, values) if values else None
        except Exception:  # a kernel that exists in one dtype may refuse another in any way
            return False
        return True
