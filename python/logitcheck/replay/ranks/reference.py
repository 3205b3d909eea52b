"""Running the one-device step, each time on a new copy of expected."""

import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from logitcheck.errors import InputError
from logitcheck.replay.ranks.tokens import main_input
from logitcheck.runners.collectives import collectives_refused
from logitcheck.runners.models.casting import is_cast_with_weights
from logitcheck.runners.models.state import RandomState, Snapshot
from logitcheck.traces.aliasing import Addresses, written_by
from logitcheck.traces.facts import facts_of
from logitcheck.traces.ranks import is_distributed, is_wrapped_for_ranks, local_tensor
from logitcheck.traces.step import RankStep
from logitcheck.traces.store import Store
from logitcheck.traces.tf32 import exact_products, product_dtype
from logitcheck.traces.training import WeightWatcher
from logitcheck.traces.visibility import is_plain, uncompiled, visible_modules, weights_of
from logitcheck.traces.watching import Run, intercepted, is_in_backward, random_state

TrainingStep = Callable[[Any], Any]

_ALONE = (
    "the one-device step runs on one rank alone, but it starts a collective ({}); give a step_expected that "
    "talks to no other rank, and an expected that is not wrapped"
)
_NOT_ITS_COPY = (
    "the one-device step trains expected itself or actual, and not the copy that it is given; it must make "
    "its optimizer from its argument, and no hook or patched forward may refer to expected's own modules"
)


class Arithmetic(NamedTuple):
    dtype: torch.dtype | None = None  # of the weights; None leaves all as the user has it
    autocast: torch.dtype | None = None
    has_exact_products: bool = False


class CallWatcher(Protocol):
    def outermost(self, arguments: Mapping[Any, Any]) -> AbstractContextManager[Any]: ...

    def around(self, name: str, module: nn.Module, run: Run, args: Any, kwargs: Any) -> Any: ...


class Substitutes(Protocol):
    """Actual's values, for a copy to go on with."""

    def put_weights(self, model: nn.Module) -> None: ...

    def put_gradient(self, name: str, gradient: Tensor) -> None: ...

    def put_state(self, name: str, weight: Tensor, optimizer: torch.optim.Optimizer) -> None: ...


@dataclass(eq=False)
class Survey:
    """What one plain run shows of the one-device step."""

    weights: dict[str, Tensor]  # expected's own
    names: dict[str, list[str]]  # of each, several if it is tied
    modules: dict[str, str]  # with their classes
    dtype: torch.dtype | None
    order: dict[str, int] = field(default_factory=dict)  # in which the modules are first called
    calls: list[tuple[Mapping[Any, Any], bool]] = field(default_factory=list)  # and if autograd was on
    backward_passes: int = 0
    writes: Counter[str] = field(default_factory=Counter)  # to each gradient after the last of those
    is_random: bool = False

    def __post_init__(self) -> None:
        self.first_names = {alias: name for name, aliases in self.names.items() for alias in aliases}

    @contextmanager
    def outermost(self, arguments: Mapping[Any, Any]) -> Iterator[None]:
        def copied(tensor: Tensor) -> Tensor:
            return tensor.detach().clone().requires_grad_(tensor.grad_fn is not None)

        self.calls.append((tree_map_only(Tensor, copied, arguments), torch.is_grad_enabled()))
        before = random_state(self.weights.values())
        yield
        self.is_random |= random_state(self.weights.values()) != before

    def around(self, name: str, module: nn.Module, run: Run, args: Any, kwargs: Any) -> Any:
        self.order.setdefault(name, len(self.order))
        return run(*args, **kwargs)


class StepReference:
    """Each run draws the random numbers that follow `state`, and then puts the generators back.

    `protected` are actual's weights and optimizers. No run may touch those, or expected's own weights.
    """

    def __init__(
        self,
        expected: nn.Module,
        step: TrainingStep,
        state: RandomState,
        memory: int,
        protected: Sequence[Any] = (),
    ) -> None:
        self.protected = [*expected.parameters(), *protected]
        self.expected, self._step, self._state, self.memory = expected, step, state, memory
        self.facts, weights, names = facts_of(expected), weights_of(expected), defaultdict(list)
        for name, weight in expected.named_parameters(remove_duplicate=False):
            names[id(weight)].append(name)
        self.device = next(iter(weights.values())).device
        classes = {name: type(module).__name__ for name, module in expected.named_modules()}
        aliases = {name: names[id(weight)] for name, weight in weights.items()}
        self.survey = survey = Survey(weights, aliases, classes, self.facts.dtype)
        self.is_surveyed, self._default_device = False, torch.get_default_device()
        watched = self._run(Arithmetic(), survey, None)
        if not survey.calls:
            raise InputError(
                "the one-device step never called the model that it was given; it is run on copies of "
                "expected, so it must make its optimizer and its calls from its argument"
            )
        survey.backward_passes, survey.writes = watched.step.backward_passes, watched.writes
        survey.calls = [one for one in survey.calls if one[1] or not survey.backward_passes]
        self.is_surveyed = True

    def run(self, arithmetic: Arithmetic, watcher: CallWatcher, substitutes: Substitutes) -> RankStep:
        return self._run(arithmetic, watcher, substitutes).step

    def _run(
        self, arithmetic: Arithmetic, watcher: CallWatcher, substitutes: Substitutes | None
    ) -> "_Updater":
        model, calls = self._copy(arithmetic.dtype), _Calls(self, arithmetic, watcher)
        if substitutes:
            substitutes.put_weights(model)
        updater = calls.updater = _Updater(model, self, calls, substitutes)
        with ExitStack() as context:
            context.enter_context(self._leaving_expected_alone())
            context.enter_context(self._state.restored())
            is_moved = torch.get_default_device() != self._default_device  # the step may rely on the user's
            context.enter_context(self._default_device if is_moved else nullcontext())
            context.enter_context(collectives_refused(_ALONE))
            context.enter_context(uncompiled(model))
            if arithmetic.has_exact_products and product_dtype(model, self.device):
                context.enter_context(exact_products())
            context.enter_context(intercepted({"": model} | visible_modules(model), calls.around))
            context.enter_context(updater.watching())
            returned = self._step(model)
            updater.start()
        updater.step.loss = loss_in(returned, "the one-device step")
        for name, gradient in updater.own_gradients.items():
            updater.step.weights[name].gradient = gradient
        return updater

    def _copy(self, dtype: torch.dtype | None) -> nn.Module:
        memo: dict[int, Any] = {}
        for weight in self.survey.weights.values() if dtype else ():
            memo[id(weight)] = nn.Parameter(weight.detach().to(dtype, copy=True), weight.requires_grad)
            vars(memo[id(weight)]).update(copy.deepcopy(vars(weight), memo))
        for name, buffer in self.expected.named_buffers() if dtype else ():
            if is_plain(buffer) and (dtype == torch.float32 or is_cast_with_weights(name, buffer)):
                memo[id(buffer)] = buffer.detach().to(dtype, copy=True)
        return copy.deepcopy(self.expected, memo)

    @contextmanager
    def _leaving_expected_alone(self) -> Iterator[None]:
        protected = {id(one) for one in self.protected}

        def refuse(_: Tensor) -> None:
            raise InputError(_NOT_ITS_COPY)

        def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            stepped = (one for group in optimizer.param_groups for one in group["params"])
            if not protected.isdisjoint(map(id, (optimizer, *stepped))):
                raise InputError(_NOT_ITS_COPY)

        with ExitStack() as context:
            context.enter_context(Snapshot(self.expected).restoring())
            context.enter_context(register_optimizer_step_pre_hook(check))
            for weight in self.protected:
                if isinstance(weight, Tensor) and weight.requires_grad:
                    context.enter_context(weight.register_hook(refuse))
            yield


def checked_reference(expected: object) -> nn.Module:
    if not isinstance(expected, nn.Module):
        raise TypeError(f"expected must be a torch.nn.Module, not {type(expected).__name__}")
    if any(map(is_distributed, expected.parameters())) or any(map(is_wrapped_for_ranks, expected.modules())):
        raise InputError("expected is sharded or wrapped; give the plain model for one device")
    if any(weight.is_meta for weight in expected.parameters()):
        raise InputError("expected has weights on the meta device, which hold no values")
    if not weights_of(expected):
        raise InputError("expected has no weights, so it has no training step")
    return expected


def loss_in(returned: Any, subject: str) -> float | None:
    """The loss in what a step returns: itself, a tuple's first item, or a field named `loss`."""
    loss = (
        returned[0]
        if isinstance(returned, tuple) and returned and not hasattr(returned, "loss")
        else returned
    )
    loss = loss.get("loss", loss) if isinstance(loss, Mapping) else getattr(loss, "loss", loss)
    loss = local_tensor(loss).detach() if isinstance(loss, Tensor) else loss
    if loss is None:
        return None
    if not hasattr(loss, "__float__") or (isinstance(loss, Tensor) and loss.numel() != 1):
        what = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise InputError(f"{subject} must return its loss as one number, or None, and not {what}")
    return float(loss)


class _Calls:
    """The outermost calls: of the model, or of a part that the step calls by itself."""

    updater: "_Updater"

    def __init__(self, reference: StepReference, arithmetic: Arithmetic, watcher: CallWatcher) -> None:
        self._reference, self._arithmetic, self._watcher = reference, arithmetic, watcher
        self.is_inside, self._is_watched, self._count = False, False, 0

    def around(self, name: str, module: nn.Module, run: Run, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_inside or is_in_backward():
            is_watched = self._is_watched and not is_in_backward()
            return (
                self._watcher.around(name, module, run, args, kwargs) if is_watched else run(*args, **kwargs)
            )
        self.updater.before_call()
        (dtype, autocast, _), survey = self._arithmetic, self._reference.survey
        named = dict(zip(inspect.signature(module.forward).parameters, args, strict=False))
        arguments = (named if len(named) == len(args) else dict(enumerate(args))) | kwargs
        self._is_watched = not self.updater.is_over and (
            torch.is_grad_enabled() or not survey.backward_passes
        )
        with ExitStack() as context:
            self.is_inside = True
            context.callback(setattr, self, "is_inside", False)
            if dtype:
                device = self._reference.device.type
                context.enter_context(torch.autocast(device, autocast, enabled=autocast is not None))
                args, kwargs = _cast((args, kwargs), dtype)
            if self._is_watched:
                self._check_repeat(arguments)
            context.enter_context(self._watcher.outermost(arguments) if self._is_watched else nullcontext())
            return self.around(name, module, run, args, kwargs)

    def _check_repeat(self, arguments: Mapping[Any, Any]) -> None:
        calls, self._count = self._reference.survey.calls, self._count + 1
        if not self._reference.is_surveyed or (now := main_input(arguments)) is None or now.grad_fn:
            return
        first = main_input(calls[self._count - 1][0]) if self._count <= len(calls) else None
        if (
            first is None
            or first.shape != now.shape
            or not torch.allclose(first.double(), now.double(), 0.02, 0.02, True)
        ):
            raise InputError(
                "the one-device step is run several times, and gave the model other data the second time; "
                "take the batch before the check, and not from an iterator inside the step"
            )


class _Updater(WeightWatcher):
    """Once a gradient is final it is recorded, and actual's takes its place, to judge the update alone."""

    def __init__(
        self, model: nn.Module, reference: StepReference, calls: _Calls, substitutes: Substitutes | None
    ) -> None:
        store = Store(reference.memory) if substitutes else Store(0, 0)  # a survey needs no values
        super().__init__(model, RankStep(0, reference.facts), store, lambda: calls.is_inside)
        self.own_gradients: dict[str, Any] = {}
        self._survey, self._substitutes = reference.survey, substitutes
        self._protected = Addresses()
        for number, one in enumerate(reference.protected):
            self._protected.put(str(number), one if isinstance(one, Tensor) else None)

    def _before(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        if self._protected.names_in(written_by(function, args, kwargs)):
            raise InputError(_NOT_ITS_COPY)
        return super()._before(function, args, kwargs)

    def after_writing(self, name: str) -> None:
        survey = self._survey
        if (self.step.backward_passes, self.writes[name]) == (survey.backward_passes, survey.writes[name]):
            self._substitute(name)

    def before_stepping(self, name: str, stepped: Tensor, optimizer: torch.optim.Optimizer) -> None:
        self._substitute(name)
        if self._substitutes:
            self._substitutes.put_state(name, stepped, optimizer)

    def _substitute(self, name: str) -> None:
        gradient = self.gradient_of(name)
        if self._substitutes and gradient is not None and name not in self.own_gradients:
            self.own_gradients[name] = self._held_gradient(name)
            if not gradient.is_sparse:
                self._substitutes.put_gradient(name, gradient)


def _cast(arguments: Any, dtype: torch.dtype) -> Any:
    """A vector, such as a diffusion model's time steps, keeps its digits."""

    def needs_cast(tensor: Tensor) -> bool:
        return (
            tensor.is_floating_point()
            and tensor.dtype != dtype
            and (dtype == torch.float32 or tensor.ndim > 1)
        )

    if not any(
        isinstance(one, Tensor) and needs_cast(one) for one in torch.utils._pytree.tree_leaves(arguments)
    ):
        return arguments  # the model may write to a container that it is given
    return tree_map_only(Tensor, lambda one: one.to(dtype) if needs_cast(one) else one, arguments)
