"""The two ways in which expected is run.

- As the *reference*: in float32, with its weights rounded as actual's are.
- As the *baseline*: at actual's precision. Its distance from the reference is the noise floor.
"""

import math
from collections.abc import Mapping, Sequence, Set
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from logitcheck.replay.precision import LEAST_FLOORS, Precision, coarsest
from logitcheck.replay.weights.gradients import WeightGradients
from logitcheck.replay.weights.quantised import Quantisation
from logitcheck.runners.models.casting import Cast, is_cast_with_weights
from logitcheck.runners.module import ModuleRunner, StepWatcher
from logitcheck.runners.runner import CrashError, Runner
from logitcheck.traces.nested import tensors_in
from logitcheck.traces.recording import Recording, Step


class Reference:
    """`first` is a call of actual, which shows the precision that it computes in unless `dtype` says so.

    `trial` is a cheap call, on which expected is tried in other dtypes.
    """

    def __init__(
        self,
        expected: ModuleRunner,
        actual: Runner,
        gradients: WeightGradients,
        first: Recording,
        trial: Step,
        dtype: torch.dtype | None = None,
        least_floor: float | None = None,
        skipped: Set[str] = frozenset(),
    ) -> None:
        self.runner, self._actual, self.is_alone = expected, actual, actual is expected
        self.sees_rounded_copies = actual.facts.shows_rounded_copies
        pairing = gradients.pairing
        self.pairing, self.renaming, self.gradients = pairing, pairing.renaming, gradients
        inputs = [tensor.dtype for _, tensor in tensors_in(first.step.arguments)]
        shown = [first.autocast, first.products, *(entry.value.dtype for entry in first.entries.values())]
        self.stored_dtype = coarsest([self.pairing.dtype, *inputs])
        dtype = dtype or coarsest([self.stored_dtype, *shown])
        self.quantisation = Quantisation(actual, pairing, first, least_floor)
        floor = least_floor if least_floor and not self.quantisation.modules else LEAST_FLOORS[dtype]
        self.precision = Precision(
            dtype, floor, self.quantisation.floors, skipped, self.quantisation.usual_gains
        )
        self._sources = self._find_sources()
        self.dtype = torch.float32 if self._runs_in(torch.float32, trial) else None  # None: only as it is
        self.has_baseline = bool(self.dtype) and dtype != torch.float32 and self._runs_in(dtype, trial)

    def run(
        self,
        steps: Sequence[Step],
        watcher: StepWatcher | None,
        dtype: torch.dtype | None,
        substitutes: Mapping[str, Tensor] | None = None,
        *,
        is_baseline: bool = False,
        **options: Any,
    ) -> None:
        """`substitutes` are other values for some of its weights and buffers."""
        casts, own = self.casts(dtype), self.runner.tensors() if substitutes else {}
        for name, values in (substitutes or {}).items():
            casts[own[name]] = Cast(values.to(own[name].device), values.dtype, dtype or own[name].dtype)
        with self.quantisation.blocks.rounding_inputs(self.runner.model) if is_baseline else nullcontext():
            self.runner.run(steps, watcher, casts=casts, dtype=dtype, **options)

    def baseline_dtype(self, precision: Precision) -> torch.dtype | None:
        """If it is the reference's own, the baseline has to be perturbed to show any noise."""
        return precision.dtype if self.has_baseline else self.dtype

    @cached_property
    def widened_precision(self) -> Precision:
        """For a 16-bit actual that is run in float32."""
        inexact = dict.fromkeys(self._inexact_tensors(), math.inf)
        return Precision(torch.float32, LEAST_FLOORS[torch.float32], inexact, self.precision.skipped)

    def _inexact_tensors(self) -> list[str]:
        """Actual's weights and buffers that were rounded to 16 bits otherwise than the reference's."""
        if self.is_alone:
            return []
        facts, pairing, tensors = self._actual.facts, self.pairing, self._actual.tensors() or {}
        if pairing.dtype == torch.float32:  # it only computes in 16 bits
            return [name for name, (dtype, _) in facts.weights.items() if getattr(torch, dtype).itemsize == 2]
        is_finer = coarsest([facts.dtype]) != pairing.dtype
        weights = [
            name
            for name, pair in pairing.pairs.items()
            if not pair.origins or (is_finer and not self._fits(name))
        ]
        own = self.runner.tensors()
        buffers = [
            name
            for name, dtype in facts.buffers.items()
            if getattr(torch, dtype).itemsize == 2
            and not _are_equal(tensors.get(name), own.get(self.renaming.weight_in_expected(name) or ""))
        ]
        return [*weights, *buffers]

    def casts(self, dtype: torch.dtype | None) -> dict[Tensor, Cast]:
        is_as_stored = (
            self.runner.facts.dtype == dtype != torch.float32 and not self.quantisation.blocks.values
        )
        if dtype is None or is_as_stored:
            return {}
        casts = {weight: Cast(*source, dtype) for weight, source in self._sources.items()}
        for name, buffer in self.runner.tensors().items():
            if buffer not in casts and (dtype == torch.float32 or is_cast_with_weights(name, buffer)):
                casts[buffer] = Cast(buffer, buffer.dtype, dtype)
        return {one: cast for one, cast in casts.items() if cast.source is not one or not cast.is_source}

    def _find_sources(self) -> dict[Tensor, tuple[Tensor, torch.dtype]]:
        """For each of expected's weights, a tensor of its values, and the dtype that actual has them in."""
        pairing, sources = self.pairing, {}
        shared = self._actual.weights if isinstance(self._actual, ModuleRunner) else {}
        for name, users in pairing.users().items():
            weight, user = self.runner.weights[name], users[0] if users else None
            # A weight that actual keeps in float32, as routers and norms may be, is not rounded.
            through = pairing.dtype if user is None or self._fits(user.name) else weight.dtype
            held = shared.get(user.name) if user and user.is_namesake and through != weight.dtype else None
            is_usable = held is not None and (held.dtype, held.device) == (through, weight.device)
            sources[weight] = (held if held is not None and is_usable else weight), through  # saves a cast
        for name, values in self.quantisation.blocks.values.items():
            sources[self.runner.weights[name]] = values, values.dtype
        return sources

    def _fits(self, name: str) -> bool:
        """Whether actual's weight holds no more digits than the coarser side stores."""
        dtype = self.pairing.dtype
        if getattr(torch, self._actual.facts.weights[name][0]) == dtype:
            return True
        weight = (self._actual.tensors() or {}).get(name)
        return weight is not None and _are_equal(weight.detach().to(dtype), weight)

    def _runs_in(self, dtype: torch.dtype, step: Step) -> bool:
        if self.runner.facts.compiled:
            return False
        if not (casts := self.casts(dtype)) and self.runner.weights:
            return True
        try:
            self.runner.run_plainly([step], casts=casts, dtype=dtype)
        except CrashError:  # a kernel that exists in one dtype may refuse another in any way
            return False
        return True


def _are_equal(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    return torch.equal(one.detach().float(), other.detach().to(one.device, torch.float32))
