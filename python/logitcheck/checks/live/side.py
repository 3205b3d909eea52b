"""One of the two models, and running it through the steps of a probe."""

import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.checks.live.probes.probe import Probe, Step
from logitcheck.checks.live.trace.layout import Layout
from logitcheck.checks.live.trace.tap import Tap, Visitor
from logitcheck.checks.live.weights.pairing import weights_of
from logitcheck.errors import InputError
from logitcheck.runners.models.borrowing import borrowed, differentiable
from logitcheck.runners.models.convention import Caller, UnsupportedError, checked_logits
from logitcheck.runners.models.hooks import hooked
from logitcheck.runners.models.insides import compiled_modules, quantised_weights, visible_modules

Values = Mapping[Tensor, Tensor]


class Side:
    def __init__(self, name: str, model: nn.Module, call: Callable[..., Any] | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{name} must be a torch.nn.Module, not {type(model).__name__}")
        tensors = [*model.parameters(), *model.buffers()]
        if any(tensor.is_meta for tensor in tensors):
            raise InputError(f"{name} has weights on the meta device, which hold no values")
        self.name, self.model, self.caller = name, model, Caller(model, call)
        self.weights = weights_of(model)
        self.compiled, self.quantised = compiled_modules(model), quantised_weights(model)
        self.device = tensors[0].device if tensors else torch.device("cpu")
        sizes: Counter[torch.dtype] = Counter({torch.float32: 0})
        for weight in self.weights.values():
            sizes[weight.dtype] += weight.numel()
        self.dtype = sizes.most_common(1)[0][0]
        self.modules = visible_modules(model)
        self.called = {""}  # the modules that have been seen to run

    def logits(
        self, probe: Probe, steps: Sequence[Step], values: Values, visitor: Visitor | None = None
    ) -> Tensor:
        """`[sequences, length, vocabulary]`, for the whole of the probe."""
        pieces: list[Tensor] = []
        self.run(steps, values, visitor, keep=pieces.append)
        return assembled(probe, steps, pieces)

    def run(
        self,
        steps: Sequence[Step],
        values: Values,
        visitor: Visitor | None = None,
        *,
        backward: bool = False,
        keep: Callable[[Tensor], None] | None = None,
    ) -> None:
        """Call the model for each step, with `values` in place of its weights. `keep` is given the logits."""
        if backward and any(weight.is_inference() for weight in self.weights.values()):
            raise UnsupportedError("was built in inference mode")
        cache = None
        with ExitStack() as context:
            context.enter_context(borrowed(self.model, values))
            context.enter_context(differentiable([*self.weights.values()]) if backward else torch.no_grad())
            tap = Tap(visitor or Visitor(), with_gradients=backward)
            context.enter_context(
                hooked(self.modules if visitor else {}, tap.before, tap.after, outermost=True)
            )
            for index, step in enumerate(steps):
                tap.begin(step)
                with visitor.watching(index, step) if visitor else nullcontext():
                    logits, cache = self._call(step, cache if step.past else None)
                    tap.finish(logits)
                    self.called.update(tap.repeats)
                    if backward:
                        self._backward(logits, visitor or Visitor())
                if keep:
                    keep(Layout(step, (0, 1)).rows(logits))

    def module_of(self, error: Exception) -> str:
        """The innermost module that was running when the error was raised."""
        names = {id(module): name for name, module in self.model.named_modules()}
        owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
        return ["", *(names[owner] for owner in owners if owner in names)][-1]

    def _call(self, step: Step, cache: Any) -> tuple[Tensor, Any]:
        ids, mask, positions = (
            None if given is None else given.to(self.device, copy=True)
            for given in (step.ids, step.mask, step.positions)
        )
        assert ids is not None
        logits, cache, _ = self.caller(
            ids, mask=mask, positions=positions, use_cache=step.use_cache, cache=cache
        )
        return checked_logits(logits, ids), cache

    def _backward(self, logits: Tensor, visitor: Visitor) -> None:
        if not logits.requires_grad or self.quantised:
            raise UnsupportedError("is quantised" if self.quantised else "computes no gradients")

        def show(name: str, gradient: Tensor | None) -> Tensor | None:
            if gradient is None or gradient.is_sparse:
                return None
            visitor.visit_weight(name, gradient)
            return gradient.new_zeros(()).expand_as(gradient)  # so that autograd keeps no set of gradients

        with ExitStack() as hooks:
            for name, weight in self.weights.items():
                hooks.enter_context(weight.register_hook(partial(show, name)))
            torch.autograd.grad(logits, [*self.weights.values()], _cotangent(logits), allow_unused=True)


def assembled(probe: Probe, steps: Sequence[Step], pieces: Sequence[Tensor]) -> Tensor:
    """Each step's rows of logits, put in their places in the probe's batch."""
    if len(steps) == 1 and len(pieces[0]) == probe.counted.numel():
        return pieces[0].reshape(*probe.counted.shape, -1)
    whole = pieces[0].new_zeros(probe.counted.numel(), pieces[0].shape[1])
    for step, piece in zip(steps, pieces, strict=True):
        whole[torch.from_numpy(step.tokens)] = piece.to(whole)
    return whole.view(*probe.counted.shape, -1)


def _cotangent(logits: Tensor) -> Tensor:
    """Fixed, and exact in every dtype: a loss would add rounding of its own.

    It is drawn a column at a time, so that a side with a padded vocabulary gets the same one.
    """
    generator = torch.Generator().manual_seed(0)
    steps = torch.randint(
        -4, 5, (logits.shape[-1], *logits.shape[:-1]), generator=generator, dtype=torch.int8
    )
    return steps.movedim(0, -1).contiguous().to(logits) / 256
