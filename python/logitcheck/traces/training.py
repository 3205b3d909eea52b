"""Watching what a training step does to a model's weights and gradients. It only reads.

A step may reduce, clip and update with any code, so the operations outside the model are watched. A gradient
is kept twice: before it is written to once a norm has been taken, which is clipping, and when its weight is
written to, its optimizer steps, or it is dropped.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from logitcheck.traces.aliasing import Addresses, name_of_operation, written_by
from logitcheck.traces.operations import tensors_among
from logitcheck.traces.ranks import Held, cuts_of, is_distributed, local_tensor, summands_of
from logitcheck.traces.sketches import sketch
from logitcheck.traces.step import Mishap, RankStep, WeightHistory
from logitcheck.traces.store import Store, same_bits
from logitcheck.traces.visibility import is_plain
from logitcheck.traces.watching import is_in_backward

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_SET_GRADIENT = (Tensor.grad.__set__, Tensor.grad.__delete__)  # type: ignore[union-attr]
_ZEROING = ("zero_", "_foreach_zero_", "fill_")
_MANY = {"", "?"}  # stands for the gradients of any several weights
_LARGEST_BUFFER = 1 << 22  # a larger one is a mask or a table, whose effect shows in the activations


class WeightWatcher(TorchFunctionMode):
    """It fills in `step`, and keeps no weight unless a backward pass runs or `start` is called.

    `is_in_model` says whether a call of the model is under way.
    """

    def __init__(
        self, model: nn.Module, step: RankStep, store: Store, is_in_model: Callable[[], bool]
    ) -> None:
        super().__init__()
        self.step, self.is_over = step, False
        self.weights: dict[str, Tensor] = {}
        self.writes: Counter[str] = Counter()  # to each gradient, since the last backward pass
        self._model, self._store, self._is_in_model = model, store, is_in_model
        self._hooks, self._hooked = ExitStack(), WeakIdKeyDictionary()
        self._names: dict[str, list[str]] = {}
        self._cuts_in_use: dict[str, Any] = {}
        self._sketches: dict[str, Tensor] = {}
        self._losses: list[Tensor] = []
        self._buffers: dict[str, Tensor] = {}
        self._weight_addresses, self._gradient_addresses = Addresses(), Addresses()
        self._from_gradients = WeakIdKeyDictionary()
        self._norms = 0  # how many have been taken
        self._norms_when_written: dict[str, int] = {}
        self._settled: set[str] = set()  # the weights whose gradients have been kept
        self._updated: set[str] = set()
        self._is_pass_open = False
        self._masters: dict[str, Tensor] = {}  # float32 copies that an optimizer steps in the weights' place
        self._owners: dict[int, str] = {}  # of weights and of those, by their identity
        self._squares: dict[str, Tensor] = {}
        self._roots: list[Tensor] = []  # of the backward pass that is about to run
        self.optimizers: list[torch.optim.Optimizer] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        for module in self._gathering_modules():
            module.reshard()  # an earlier call may have left the gathered weights in the stored ones' place
        with self._hooks:
            self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
            with self:
                yield
            self.finish()
            if not self.step.has_later_steps:  # it may have written more after calling the model again
                self._keep_end()

    def before_call(self) -> None:
        """The weights are looked up only now, since a step may first wrap or move its model."""
        with DisableTorchFunction():
            self._end_pass()
        if self.step.has_updated:
            self.finish()
        if self._names:
            return
        names = defaultdict(list)
        with DisableTorchFunction():
            for name, weight in self._model.named_parameters(remove_duplicate=False):
                if weight.is_floating_point() and (is_plain(weight) or is_distributed(weight)):
                    names[id(weight)].append(name)
                    self.weights[names[id(weight)][0]] = weight
            self._names = {own[0]: own for own in names.values()}
            self._owners = {id(weight): name for name, weight in self.weights.items()}
            self._hook_weights("", self._model)
            self._buffers = {
                name: buffer.detach().clone()
                for name, buffer in self._model.named_buffers()
                if type(buffer) is Tensor and not buffer.is_meta and buffer.numel() <= _LARGEST_BUFFER
                if is_plain(buffer) or buffer.dtype in (torch.int64, torch.bool)
            }
        gathering = self._gathering_modules()
        for name, module in self._model.named_modules():
            if module in gathering:
                self._hooks.enter_context(module.register_forward_pre_hook(partial(self._hook_weights, name)))

    def start(self) -> None:
        """Keep the weights as they are now."""
        if self.step.weights:
            return
        with DisableTorchFunction():
            self.step.buffers = {name: self._held(buffer) for name, buffer in self._buffers.items()}
            for name, weight in self.weights.items():
                history = WeightHistory(
                    self._held(weight), tuple(weight.shape), self._names[name], weight.requires_grad
                )
                self.step.weights[name] = history

    def finish(self) -> None:
        if self.is_over:
            return
        with DisableTorchFunction():
            self._end_pass()
            self.is_over = True
            self.step.differentiated = [float(loss) for loss in self._losses]
            for name, history in self.step.weights.items():
                self._settle(name)
                history.cuts_in_use = self._cuts_in_use.get(name, history.before.cuts)
                history.computed = self._held(self._sketches[name]) if name in self._sketches else None
                history.computed_squares = float(self._squares.get(name, 0))
        self._keep_end()

    def _keep_end(self) -> None:
        with DisableTorchFunction():
            for name, history in self.step.weights.items():
                after = self._held(self.weights[name], history.after or history.before)
                history.after = None if after is history.before else after
                self.step.has_updated |= history.after is not None
            for name, buffer in self._model.named_buffers():
                if (before := self.step.buffers.get(name)) and type(buffer) is Tensor:
                    after = self._held(buffer, before)
                    self.step.buffers_after |= {} if after is before else {name: after}

    def gradient_of(self, name: str) -> Tensor | None:
        weight = self._masters.get(name, self.weights[name])
        return getattr(weight, "main_grad", weight.grad)  # Megatron accumulates there

    def after_writing(self, name: str) -> None:
        """The backward pass, or the step's own code, has written to this weight's gradient."""

    def before_stepping(self, name: str, stepped: Tensor, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer is about to step this weight, or its master copy."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.is_over:
            return function(*args, **kwargs)
        with DisableTorchFunction():
            self._end_pass()
            if function in _BACKWARDS:
                roots = tensors_among(args[:1])
                self._roots = [local_tensor(one).detach().clone() for one in roots if one.numel() == 1]
            is_watched = self.step.backward_passes and not self._is_in_model() and not is_in_backward()
            written = self._before(function, args, kwargs) if is_watched else []
        result = function(*args, **kwargs)
        if is_watched:
            with DisableTorchFunction():
                self._after(args, result, written)
        return result

    def _before(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """It returns the weights whose gradients the operation changes."""
        operation = name_of_operation(function)
        if function in _SET_GRADIENT:
            is_dropping = len(args) < 2 or args[1] is None
            if not is_dropping and id(args[0]) not in self._owners:
                return self._adopt(args[0], args[1])
            name = self._owners.get(id(args[0]), "")
            names = [name] if name and self.gradient_of(name) is args[0].grad else []
        else:
            targets = written_by(function, args, kwargs)
            for name in self._weight_addresses.names_in(targets):
                self._settle(name)
                self._updated.add(name)
                self.step.has_updated = True
            names = self._gradient_addresses.names_in(targets)
            is_dropping = operation in _ZEROING
        is_first = any(name not in self._norms_when_written for name in names)
        self._norms += is_first and ("clamp" in operation or "clip" in operation)  # it needs no norm
        for name in names:
            if is_dropping:
                self._settle(name)
            elif name not in self._settled and self._norms > self._norms_when_written.get(name, 0):
                self._norms_when_written[name] = self._norms
                self.step.weights[name].unclipped = self._held_gradient(name)
        return names

    def _after(self, args: tuple[Any, ...], result: Any, written: list[str]) -> None:
        for name in written:
            self._gradient_addresses.put(name, self.gradient_of(name))
            if name not in self._settled:
                self.writes[name] += 1
                self.after_writing(name)
        given, made = tensors_among(args), tensors_among([result])
        sources = self._sources(given) if made else set()
        for tensor in made if sources else ():
            if tensor.numel() > 1:
                self._from_gradients[tensor] = sources if len(sources) == 1 else _MANY
            elif tensor.is_floating_point() and not written:
                self._norms += 1

    def _sources(self, tensors: list[Tensor]) -> set[str]:
        """The weights whose gradients these were computed from."""
        derived = (name for one in tensors for name in self._from_gradients.get(one, ()))
        return {*self._gradient_addresses.names_in(tensors), *derived}

    def _adopt(self, master: Tensor, gradient: Tensor | None) -> list[str]:
        """A tensor that is given a copy of one weight's gradient stands for that weight from now on."""
        names = self._sources([] if gradient is None else [gradient])
        if (
            len(names) != 1
            or (name := names.pop()) in self._updated
            or master.shape != self.weights[name].shape
        ):
            return []
        self._masters[name], self._owners[id(master)] = master, name
        self._settled.discard(name)
        return [name]

    def _hook_weights(self, prefix: str, module: nn.Module, *_: Any) -> None:
        """Called again inside each of FSDP's calls, where the modules hold other, gathered weights."""
        with DisableTorchFunction():
            for name, weight in module.named_parameters(prefix):
                if name in self.weights and weight.requires_grad and weight not in self._hooked:
                    self._hooked[weight] = True
                    self._cuts_in_use[name] = cuts_of(weight)
                    self._hooks.enter_context(weight.register_hook(partial(self._see_gradient, name)))

    def _see_gradient(self, name: str, gradient: Tensor | None) -> None:
        if self.is_over or gradient is None:
            self.step.has_later_steps |= self.is_over
            return
        with DisableTorchFunction():
            if not self._is_pass_open:
                self._begin_pass()
            if (piece := local_tensor(gradient)).numel():
                own = sketch(piece, False)
                self._sketches[name] = own + self._sketches.get(name, 0)
                self._squares[name] = own.double().square().sum() + self._squares.get(name, 0)

    def _begin_pass(self) -> None:
        self.start()
        for name, history in self.step.weights.items():
            if mishap := self._mishap(name, history):
                history.mishaps.append(mishap)
            if name not in self._updated:
                history.unclipped = history.gradient = None
                self._settled.discard(name)
        self._is_pass_open, self._norms, self._norms_when_written = True, 0, {}
        self.step.backward_passes += 1
        self._losses, self._roots = self._losses + self._roots, []
        self.writes.clear()
        self._masters.clear()

    def _mishap(self, name: str, history: WeightHistory) -> Mishap | None:
        if not self.step.backward_passes:
            gradient = self.gradient_of(name)
            return "stale" if gradient is not None and local_tensor(gradient).to_dense().any() else None
        if history.gradient and history.gradient.load().any():
            return "dropped"
        is_clipped = history.unclipped and self._held_gradient(name) is not history.unclipped
        return "clipped" if is_clipped else None

    def _end_pass(self) -> None:
        if not self._is_pass_open or is_in_backward():
            return
        self._is_pass_open = False
        for name, weight in self.weights.items():
            self._weight_addresses.put(name, weight)
            self._gradient_addresses.put(name, self.gradient_of(name))
            self.after_writing(name)

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.optimizers.append(optimizer)
        if self.is_over or not self.step.backward_passes:
            return
        with DisableTorchFunction():
            self._end_pass()
            for stepped in (one for group in optimizer.param_groups for one in group["params"]):
                if id(stepped) not in self._owners:
                    is_clipped = any(one.unclipped for one in self.step.weights.values())
                    self.step.clips_elsewhere |= (
                        bool(self._norms) and not is_clipped and stepped.grad is not None
                    )
                    self._adopt(stepped, stepped.grad)
                if (name := self._owners.get(id(stepped))) and name not in self._updated:
                    self._settled.discard(name)  # one optimizer may wrap another, and clip in between
                    self._masters |= {} if stepped is self.weights[name] else {name: stepped}
                    self._settle(name)
                    self.step.has_updated, self.step.optimizer = True, type(optimizer).__name__
                    kept = optimizer.state.get(stepped, {}).items()
                    self.step.weights[name].state = {
                        key: self._held(one) for key, one in kept if isinstance(one, Tensor)
                    }
                    self.before_stepping(name, stepped, optimizer)

    def _settle(self, name: str) -> None:
        if name not in self._settled:
            self._settled.add(name)
            self.step.weights[name].gradient = self._held_gradient(name)

    def _held_gradient(self, name: str) -> Held | None:
        gradient = self.gradient_of(name)
        return None if gradient is None else self._held(gradient, self.step.weights[name].unclipped)

    def _held(self, tensor: Tensor, earlier: Held | None = None) -> Held:
        piece = local_tensor(tensor).detach().to_dense()
        layout = cuts_of(tensor), *summands_of(tensor)
        if earlier and earlier[3:] == layout and same_bits(earlier.load(), piece):
            return earlier
        return Held(self._store.put(piece), tuple(piece.shape), piece.dtype, *layout)

    def _gathering_modules(self) -> list[Any]:
        return [one for one in self._model.modules() if hasattr(type(one), "unshard")]
