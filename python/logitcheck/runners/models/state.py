"""Running a user's model, and giving it back as it was."""

import logging
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.traces.watching import version_of

# In bytes. A larger tensor is a weight or a table, which no call writes to, or a cache, which it refills.
_LARGEST_COPY, _ALL_COPIES = 16 << 20, 256 << 20
_LARGEST_SEARCHED = 4096  # a longer container is data, such as a vocabulary
_CONTAINERS = (dict, list, set, tuple)
_NO_STATE = (type(None), int, float, str, ModuleType, logging.Logger)


class Snapshot:
    """All that a call may change: attributes, hooks, buffers, gradients, and modules' containers.

    The objects stay the same, so patches that close over a module or a weight go on working.
    """

    def __init__(self, model: nn.Module, *, with_weights_of: tuple[nn.Module, ...] = ()) -> None:
        self._model = model
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None, int]] = []
        self._weights: list[tuple[Tensor, bool, Tensor | None]] = []
        self._copied_weights = {weight for module in with_weights_of for weight in module.parameters(False)}
        self._take()

    def restore(self) -> None:
        for container, items in self._containers:
            if container or items:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(items)
        for tensor, data, copy, version in self._tensors:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = data
                # A batch norm's kernel writes its statistics without a new version.
                if copy is not None and (
                    version_of(tensor) != version or tensor.ndim < 2 or tensor in self._copied_weights
                ):
                    data.copy_(copy)
        for weight, requires_grad, gradient in self._weights:
            if weight.requires_grad != requires_grad or weight.grad is not gradient:
                weight.requires_grad_(requires_grad).grad = gradient

    @contextmanager
    def restoring(self, *, is_cast: bool = False) -> Iterator[None]:
        """Restores after the block. If the model rewrote its weights, as RWKV does once, its flags stay."""
        versions = [version_of(weight) for weight, _, _ in self._weights]
        try:
            yield
        finally:
            if is_cast or versions == [version_of(weight) for weight, _, _ in self._weights]:
                self.restore()
            else:
                self._containers, self._tensors = [], []
                self.restore()
                self._take()

    def _take(self) -> None:
        self._containers, self._tensors = [], []
        self._weights = [(weight, weight.requires_grad, weight.grad) for weight in self._model.parameters()]
        self._seen: set[int] = set()
        self._room = _ALL_COPIES
        for module in self._model.modules():
            self._search({} if isinstance(module, torch.jit.ScriptModule) else vars(module), may_open=True)

    def _search(self, value: Any, *, may_open: bool) -> None:
        if isinstance(value, _NO_STATE) or id(value) in self._seen or callable(value):
            return
        if isinstance(value, Tensor):
            self._keep(value)
        elif isinstance(value, _CONTAINERS) and len(value) <= _LARGEST_SEARCHED:
            self._seen.add(id(value))
            if type(value).__module__ in ("builtins", "collections") and not isinstance(value, tuple):
                self._containers.append((value, value.copy()))
            for item in list(value.values() if isinstance(value, dict) else value):
                self._search(item, may_open=may_open)
        elif may_open and hasattr(value, "__dict__"):  # a cache, or a config
            self._search(vars(value), may_open=False)

    def _keep(self, tensor: Tensor) -> None:
        self._seen.add(id(tensor))
        is_state = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
        if tensor in self._copied_weights or (is_state and tensor.nbytes <= min(_LARGEST_COPY, self._room)):
            self._room -= tensor.nbytes
            copy = tensor.detach().clone() if 0 not in tensor.stride() else None
            self._tensors.append((tensor, tensor.data, copy, version_of(tensor)))


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """By the model's own `train`, which may do more than set flags: an adapter merges itself there."""
    modes = {module: module.training for module in model.modules()}
    changed = [module for module, mode in modes.items() if mode != training]
    merging = tuple(module for module in changed if type(module).train is not nn.Module.train)
    with ExitStack() as undo:
        if merging:  # merging and unmerging would change the weights' last bits
            undo.enter_context(Snapshot(model, with_weights_of=merging).restoring())
        if changed:
            undo.callback(_set_modes, modes)
            model.train(training)
        yield


class RandomState:
    """That of every generator which a model with these tensors may draw from."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.devices = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
        self._setters = self._current()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """In the block the generators start from this state. Afterwards they go on as before it."""
        with ExitStack() as undo:
            for setter in self._current():
                undo.callback(setter)
            for setter in self._setters:
                setter()
            yield

    def _current(self) -> list[Callable[[], Any]]:
        setters = [
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(random.setstate, random.getstate()),
        ]
        if numpy := sys.modules.get("numpy"):  # another environment need not have it
            setters.append(partial(numpy.random.set_state, numpy.random.get_state()))
        for device in self.devices:
            backend = torch.get_device_module(device)
            setters.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
        return list(setters)


@contextmanager
def seeded(seed: int, tensors: Iterable[Tensor]) -> Iterator[None]:
    """Seeds, for the block, every generator which a model with these tensors may draw from."""
    state = RandomState(tensors)
    with state.restored():
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        for device in state.devices:
            first = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(first, device)
        yield


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():  # outer ones first, since `train` also sets the children
        if module.training != training:
            module.train(training)
