"""A torch module or function in this process. The reference is always one."""

import dis
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.utils._pytree import tree_map_only

from logitcheck.errors import InputError, described
from logitcheck.runners.collectives import collectives_refused
from logitcheck.runners.models.casting import Cast, Casting, copy_of
from logitcheck.runners.models.convention import Caller
from logitcheck.runners.models.state import Snapshot, in_mode, seeded
from logitcheck.runners.models.variation import varied
from logitcheck.runners.runner import DETACHED, CrashError, Request, Runner, UnsupportedError, Variation
from logitcheck.traces.facts import facts_of
from logitcheck.traces.layout import layout_of, plain_layout
from logitcheck.traces.nested import tensors_in
from logitcheck.traces.outputs import output_tensors
from logitcheck.traces.ranks import is_distributed, is_wrapped_for_ranks
from logitcheck.traces.recorder import Recorder
from logitcheck.traces.recording import Step
from logitcheck.traces.sketches import seeded_integers
from logitcheck.traces.store import Store
from logitcheck.traces.tf32 import exact_products, product_dtype
from logitcheck.traces.trace import Trace
from logitcheck.traces.usage import Usage
from logitcheck.traces.visibility import is_plain, visible_modules, weights_of
from logitcheck.traces.watching import Run, intercepted

Outputs = dict[str, Tensor]
Cotangents = Callable[[Step, Outputs], Outputs]

_MASKED = -9000.0  # as the padding of a vocabulary is
_LOSS_SCALE = 0.375  # as in gradient accumulation; with 1, a loss that ignores it would pass
_REFUSALS = (NotImplementedError, ValueError, AssertionError)
_AS_IT_IS = Variation()
_FOR_CHECK_STEP = (
    "and a probe on one rank could hang the others; check its training step with logitcheck.check_step, or "
    "record its calls on every rank with logitcheck.trace"
)


class StepWatcher(Protocol):
    def around(self, name: str, module: nn.Module, run: Run, args: Any, kwargs: Any) -> Any: ...

    def step(self, step: Step, arguments: Mapping[str | int, Any], model: nn.Module) -> Any: ...

    def finish(self, outputs: Outputs) -> None: ...

    def watch_weights(self, weights: Mapping[str, Tensor]) -> list[Any]: ...


class _NoGradientsError(UnsupportedError):
    pass


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["forward"] = function


class ModuleRunner(Runner):
    """`name` is what messages call it. `call` stands in for a model with another signature."""

    def __init__(self, name: str, model: Any, call: Callable[..., Any] | None = None) -> None:
        if isinstance(model, str | os.PathLike):
            raise TypeError(f"{name} must be a torch.nn.Module or a function, not its name; load it first")
        if not callable(model):
            raise TypeError(f"{name} must be a torch.nn.Module or a function, not {type(model).__name__}")
        self.name, self.model = name, model if isinstance(model, nn.Module) else _Function(model)
        self.is_function = self.model is not model
        tensors = [*self.model.parameters(), *self.model.buffers()]
        if any(tensor.is_meta for tensor in tensors):
            raise InputError(f"{name} has weights on the meta device, which hold no values")
        if any(map(is_distributed, tensors)) or any(map(is_wrapped_for_ranks, self.model.modules())):
            raise InputError(f"{name} is sharded or wrapped for several ranks, {_FOR_CHECK_STEP}")
        self.facts, self.weights = facts_of(self.model), weights_of(self.model)
        self.why_not_widened = "a side is compiled" if self.facts.compiled else ""
        self.device = tensors[0].device if tensors else None
        self._one_per_device = list({tensor.device: tensor for tensor in tensors}.values())
        self._caller, self._modules = Caller(self.model, call), visible_modules(self.model)
        self.usage = Usage(self.model)
        self._default_device = torch.get_default_device()
        self._snapshot: Snapshot | None = None

    @contextmanager
    def started(self) -> Iterator[None]:
        refusal = f"a model starts a collective ({{}}), {_FOR_CHECK_STEP}"
        with collectives_refused(refusal), self.in_mode(training=False):
            yield

    @contextmanager
    def in_mode(self, *, training: bool) -> Iterator[None]:
        before = self._snapshot
        with in_mode(self.model, training=training):
            self._snapshot = Snapshot(self.model)
            try:
                yield
            finally:
                self._snapshot = before

    def restoring(self, *, is_cast: bool) -> AbstractContextManager[None]:
        assert self._snapshot is not None, "the runner has not been started"
        return self._snapshot.restoring(is_cast=is_cast)

    @property
    def is_unused(self) -> bool:
        """Whether it has weights, and no run that was watched has used one."""
        return 0 < len(self.usage.unused) == sum(one.numel() > 0 for one in self.model.parameters())

    def takes(self, argument: str) -> bool:
        return self._caller.takes(argument)

    def has_parameter(self, name: str) -> bool:
        return name in self._caller.parameters

    def tensors(self) -> Mapping[str, Tensor]:
        return {name: one for name, one in self.model.named_buffers() if is_plain(one)} | self.weights

    def record(self, request: Request) -> Trace:
        store = Store(request.memory, request.limit)
        casts = {
            one: Cast(one, one.dtype, torch.float32) for one in self.tensors().values() if request.is_widened
        }
        options: dict[str, Any] = {
            "casts": casts,
            "dtype": torch.float32 if request.is_widened else None,
            "cotangents": fixed_cotangents if request.backward else None,
            "training": request.is_training,
            "variation": request.variation,
        }
        with ExitStack() as hooks, self.blamed_for_errors(request.steps, **options):
            recorder = Recorder(
                store,
                hooks,
                self.usage,
                gradients=request.backward,
                operations=request.operations,
                is_widened=request.is_widened,
                transposed=request.transposed,
            )
            try:
                self.run(request.steps, recorder, **options)
            except _NoGradientsError as error:
                if recorder.cut_off_in is None:
                    raise
                raise CrashError(recorder.cut_off_in, DETACHED) from error
        store.check()
        return Trace(recorder.recordings, self.facts, recorder.sources, [])

    def run(
        self,
        steps: Sequence[Step],
        watcher: StepWatcher | None = None,
        *,
        casts: Mapping[Tensor, Cast] | None = None,
        dtype: torch.dtype | None = None,
        cotangents: Cotangents | None = None,
        training: bool = False,
        variation: Variation = _AS_IT_IS,
        keep: Callable[[Outputs], None] | None = None,
    ) -> None:
        """Call the model for each step, and then put its state back.

        `casts` say what its weights are to hold, and `dtype` what its inputs are. With `cotangents`, which
        gives the gradients of the outputs, each step is followed by its backward pass.
        """
        if cotangents and any(weight.is_inference() for weight in self.weights.values()):
            raise UnsupportedError("was built in inference mode")
        casts = varied(variation, casts or {}, self.weights)
        with ExitStack() as context:
            context.enter_context(self.in_mode(training=True) if training else nullcontext())
            context.enter_context(self.restoring(is_cast=bool(casts)))
            # A function has no weights, so only its arguments show on which device it runs.
            placed = self._one_per_device or [one for _, one in tensors_in([one.arguments for one in steps])]
            context.enter_context(seeded(variation.seed, placed))
            context.enter_context(torch.set_grad_enabled(cotangents is not None))
            if dtype == torch.float32:
                device = placed[0].device if placed else self._default_device
                context.enter_context(torch.autocast(device.type, enabled=False))
                context.enter_context(
                    exact_products() if product_dtype(self.model, device) else nullcontext()
                )
            context.enter_context(self._on_default_device())
            context.enter_context(Casting(self.model, casts).applied())
            with DisableTorchFunction():  # or every weight would be cast, to be looked at
                for weight in self.weights.values() if cotangents else ():
                    weight.requires_grad_(True).grad = None
                    context.enter_context(weight.register_post_accumulate_grad_hook(_drop_gradient))
            make = partial(self._make, dtype=dtype, factor=variation.factor)
            # Only the model under test is suspected of keeping something from one backward pass for the next.
            is_twice = cotangents is not None and isinstance(watcher, Recorder)
            with suppress(_NoGradientsError), torch.set_grad_enabled(is_twice):
                make([one for one in steps if one.is_second], None, cotangents if is_twice else None, None)
            with DisableTorchFunction():
                for handle in watcher.watch_weights(self.weights) if watcher and cotangents else ():
                    context.enter_context(handle)
            context.enter_context(intercepted(self._modules, watcher.around) if watcher else nullcontext())
            make(steps, watcher, cotangents, keep)

    def _make(
        self,
        steps: Sequence[Step],
        watcher: StepWatcher | None,
        cotangents: Cotangents | None,
        keep: Callable[[Outputs], None] | None,
        *,
        dtype: torch.dtype | None,
        factor: float,
    ) -> None:
        cache = None
        for step in steps:
            arguments = self._placed(step, dtype, factor, with_gradients=cotangents is not None)
            with watcher.step(step, arguments, self.model) if watcher else nullcontext():
                parts, cache = self._caller(step, arguments, cache if step.is_continued else None)
                outputs = output_tensors(parts)
                if watcher:
                    watcher.finish(outputs)
            if keep:
                keep(outputs)
            if cotangents:
                _backward(outputs, cotangents(step, outputs))

    def call(self, step: Step) -> dict[str, Any]:
        """One call as the model stands, with nothing put back."""
        with self._on_default_device():
            return self._caller(step, self._placed(step, None, 1, with_gradients=False), None)[0]

    def call_module(self, name: str, argument: Tensor) -> Tensor | None:
        with self.restoring(is_cast=False), self._on_default_device(), torch.no_grad():
            try:
                output = self.model.get_submodule(name)(argument.to(self.device, copy=True))
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception:  # it takes more arguments, or another shape
                return None
        return output.cpu() if type(output) is Tensor else None

    def _on_default_device(self) -> AbstractContextManager[Any]:
        """The user's, on which the model may rely."""
        return nullcontext() if torch.get_default_device() == self._default_device else self._default_device

    def _placed(
        self, step: Step, dtype: torch.dtype | None, factor: float, *, with_gradients: bool
    ) -> dict[str | int, Any]:
        """Copies of the step's arguments, on the model's device."""

        def place(tensor: Tensor) -> Tensor:
            # A vector, such as a diffusion model's time steps, keeps its digits.
            is_cast = tensor.is_floating_point() and (
                dtype == torch.float32 or (tensor.ndim > 1 and self.weights)
            )
            copy = copy_of(tensor.detach(), self.device, dtype if is_cast else None)
            copy = copy.mul_(factor) if is_cast and factor != 1 else copy
            # No leaf, so that the model may write to it.
            return copy_of(copy.requires_grad_()) if with_gradients and tensor.requires_grad else copy

        return tree_map_only(Tensor, place, step.arguments)

    @contextmanager
    def blamed_for_errors(self, steps: Sequence[Step], **options: Any) -> Iterator[None]:
        """Turn an error into a `CrashError` if the model also raises while nothing watches it."""
        try:
            yield
        except (InputError, UnsupportedError, CrashError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:
            self.run_plainly(steps, **options)
            raise

    def run_plainly(self, steps: Sequence[Step], **options: Any) -> None:
        try:
            self.run(steps, **options)
        except (UnsupportedError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            names = {id(module): name for name, module in self.model.named_modules()}
            owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
            module = ["", *(names[owner] for owner in owners if owner in names)][-1]
            raise CrashError(module, described(error), _refusal(error)) from error


def _refusal(error: Exception) -> str:
    """The error's type, if a `raise` or an `assert` turned the input down, and no operation failed."""
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    is_raised = (
        place is not None and dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
    )
    return type(error).__name__ if is_raised and isinstance(error, _REFUSALS) else ""


def _drop_gradient(weight: Tensor) -> None:
    with DisableTorchFunction():
        weight.grad = None  # a whole set would be as large as the model


def _backward(outputs: Outputs, cotangents: Outputs) -> None:
    if not (names := [name for name in cotangents if outputs[name].requires_grad]):
        raise _NoGradientsError("computes no gradients")
    torch.autograd.backward(
        [outputs[name] for name in names], [cotangents[name].to(outputs[name]) for name in names]
    )


def fixed_cotangents(step: Step, outputs: Outputs) -> Outputs:
    """For the loss alone where there is one, else for the logits alone, else for every output."""
    if "loss" in outputs:
        return {"loss": torch.full_like(outputs["loss"], _LOSS_SCALE)}
    floats = [name for name, output in outputs.items() if output.is_floating_point()]
    cotangents = {}
    for index, name in enumerate(["logits"] if "logits" in floats else floats):
        output = outputs[name].detach()
        # Each output has its own, or the gradients of two could be swapped unnoticed.
        drawn = seeded_integers(tuple(output.shape), 4 + index).to(output) * (output > _MASKED) / 256
        layout = layout_of(output.shape, step.grid) or plain_layout(output.shape)
        cotangents[name] = torch.zeros_like(drawn)
        layout.write(cotangents[name], layout.rows(drawn))
    return cotangents
