"""Seeing every call of a model's modules, and every tensor that enters or leaves one."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode

from logitcheck.traces.nested import mapped, members_of
from logitcheck.traces.outputs import CACHE_NAMES
from logitcheck.traces.recording import Call, Edge, Site
from logitcheck.traces.usage import Usage

Run = Callable[..., Any]
Around = Callable[[str, nn.Module, Run, tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def intercepted(modules: Mapping[str, nn.Module], around: Around) -> Iterator[None]:
    """Make each module's call `around(name, module, run, args, kwargs)`, where `run` is the call as it was.

    These are no hooks. A module's own hooks count as part of it, and torch takes its fused paths as before.
    """

    def call(name: str, module: nn.Module, run: Run, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return run(*args, **kwargs)
        return around(name, module, run, args, kwargs)

    swapped = []
    try:
        for name, module in modules.items():
            held = vars(module)
            attribute = "_compiled_call_impl" if held.get("_compiled_call_impl") else "_call_impl"
            swapped.append((held, attribute, held.get(attribute)))
            held[attribute] = partial(call, name, module, getattr(module, attribute))
        yield
    finally:
        for held, attribute, before in swapped:
            held.pop(attribute, None)
            held.update({attribute: before} if before else {})


class Watcher(TorchFunctionMode):
    """Give `around` to `intercepted`, and run the model inside `model_call`.

    A subclass overrides `visit`, or `enter` and `leave`. Entered as a context, it also sees each operation.
    """

    def __init__(self, usage: Usage | None = None) -> None:
        super().__init__()
        self.usage = usage
        # Empty outside the model's call, as when checkpointing runs modules again.
        self.stack: list[Call] = []
        self._repeats: Counter[str] = Counter()

    @contextmanager
    def model_call(self, model: nn.Module) -> Iterator[Call]:
        if self.usage:
            self.usage.note_call(model)
        self._repeats.clear()
        self.stack.append(Call(""))
        try:
            yield self.stack[0]
        finally:
            self.stack.clear()

    def around(
        self, name: str, module: nn.Module, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self.stack:
            return run(*args, **kwargs)
        call = Call(name, self._repeats[name], self.stack[-1])
        self._repeats[name] += 1
        if self.usage and self.usage.has_unused:
            self.usage.note_call(module)
        with DisableTorchFunction():
            args, kwargs = self.enter(call, module, args, kwargs)
        self.stack.append(call)
        try:
            output = run(*args, **kwargs)
        finally:
            self.stack.pop()
        with DisableTorchFunction():
            return self.leave(call, output)

    def enter(
        self, call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """An argument has its parameter's name, whether it is given by name or by position."""
        visit, names = partial(self._visit_slot, call, "input"), _parameter_names(module.__class__)  # type: ignore[arg-type]
        args = tuple([mapped(one, names.get(index) or str(index), visit) for index, one in enumerate(args)])
        return args, kwargs and {name: mapped(one, name, visit) for name, one in kwargs.items()}

    def leave(self, call: Call, output: Any) -> Any:
        if isinstance(output, Tensor):  # under the same name as the first of a tuple
            return self.visit(Site(call.module, call.repeat, "output", "0"), call, output)
        visit = partial(self._visit_slot, call, "output")
        for name, part in (members_of(output) or {}).items():
            if name not in CACHE_NAMES and (visited := mapped(part, str(name), visit)) is not part:
                (setitem if isinstance(output, Mapping) else object.__setattr__)(output, name, visited)
        return mapped(output, "", visit)

    def visit(self, site: Site, call: Call, tensor: Tensor) -> Tensor:
        """The model goes on with what this returns."""
        return tensor

    def operation(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """The same for an operation's result."""
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        if self.usage and self.usage.has_unused:
            self.usage.note_operation(function, args, kwargs)
        return self.operation(function, args, kwargs, result)

    def _visit_slot(self, call: Call, edge: Edge, slot: str, tensor: Tensor) -> Tensor:
        return self.visit(Site(call.module, call.repeat, edge, slot), call, tensor)


def version_of(tensor: Tensor) -> int:
    """Grows with every write in place that goes through torch."""
    return 0 if tensor.is_inference() else tensor._version


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def random_state(tensors: Iterable[Tensor]) -> list[list[int]]:
    """That of the CPU and of the tensors' devices. It changes when a random number is drawn."""
    devices = dict.fromkeys(tensor.device for tensor in tensors if tensor.device.type != "cpu")
    states = (getattr(torch, device.type).get_rng_state(device) for device in devices)
    return [state.tolist() for state in (torch.get_rng_state(), *states)]


@cache
def _parameter_names(kind: type) -> dict[int, str]:
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    return dict(enumerate(code.co_varnames[1 : code.co_argcount])) if code else {}
