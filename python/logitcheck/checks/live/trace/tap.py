"""Showing a visitor every tensor that crosses a module's boundary, and going on with what it returns."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import is_dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitcheck.checks.live.probes.probe import Step
from logitcheck.checks.live.trace.layout import Layout, layout_of
from logitcheck.checks.live.trace.places import LOGITS, ROOT, Call, Edge, Event, Site
from logitcheck.runners.models.borrowing import version_of

_READABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32)


class Visitor:
    def watching(self, index: int, step: Step) -> AbstractContextManager[Any]:
        """Encloses one call of the model, and its backward pass."""
        return nullcontext()

    def visit(self, site: Site, call: Call, rows: Tensor) -> Tensor | None:
        """See a tensor as `[tokens, width]`. Rows that are returned take its place."""

    def revisit(self, site: Site, call: Call, first: Site) -> bool:
        """The tensor that was seen at `first` is here again, unchanged. True asks for a visit anyway."""
        return False

    def visit_weight(self, name: str, gradient: Tensor) -> None:
        """See a parameter's gradient."""

    def note(self, event: Event, call: Call) -> None:
        """Hear of something that a call did."""

    def shields(self, call: Call) -> bool:
        """Whether the call is to get copies of its arguments, so that its writes to them are lost."""
        return False


class _Seen(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    site: Site
    replacement: Tensor | None


class _Frame(NamedTuple):
    call: Call
    arguments: list[
        tuple[Tensor, Tensor, int]
    ]  # as the caller gave it, as the module got it, and its version


class Tap:
    """The hooks. Each call of the model lies between `begin` and `finish`."""

    def __init__(self, visitor: Visitor, *, with_gradients: bool) -> None:
        self._visitor, self._with_gradients = visitor, with_gradients

    def begin(self, step: Step) -> None:
        self._step = step
        self._frames = [_Frame(ROOT, [])]
        self.repeats: Counter[str] = Counter()
        self._seen: dict[int, _Seen] = {}

    def before(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not self._frames:
            return None
        frame = _Frame(Call(name, self.repeats[name], self._frames[-1].call), [])
        self.repeats[name] += 1
        self._frames.append(frame)

        def enter(slot: str, tensor: Tensor) -> Tensor:
            given = self._cross(frame.call, "input", slot, tensor)
            if self._visitor.shields(frame.call):
                return given.clone()
            frame.arguments.append((tensor, given, version_of(given)))
            return given

        return (
            tuple(_mapped(value, str(index), enter) for index, value in enumerate(args)),
            {key: _mapped(value, key, enter) for key, value in kwargs.items()},
        )

    def after(self, name: str, _: nn.Module, __: object, output: Any) -> Any:
        if torch.compiler.is_compiling() or not self._frames:
            return None
        while self._frames[-1].call.module != name:  # an exception left a call, and the model caught it
            self._frames.pop()
        call, arguments = self._frames.pop()
        for original, given, version in arguments:
            if version_of(given) != version:
                self._visitor.note("overwrites", call)
                if given is not original:  # the caller may count on the write, or suffer from it
                    original.copy_(given)
        is_attached = any(given.requires_grad for _, given, _ in arguments)

        def leave(slot: str, tensor: Tensor) -> Tensor:
            if self._with_gradients and is_attached and slot == "0" and not tensor.requires_grad:
                self._visitor.note("detaches", call)
            return self._cross(call, "output", slot, tensor)

        if isinstance(output, Mapping) and is_dataclass(output):
            for key, value in list(output.items()):
                output[key] = _mapped(value, key, leave)  # type: ignore[index]
            return output
        if isinstance(output, Tensor):  # under the same name as the first of a tuple
            return leave("0", output)
        return _mapped(output, "", leave)

    def finish(self, logits: Tensor) -> None:
        self._frames.clear()  # checkpointing calls modules again, during the backward pass
        self._seen.clear()
        self._visitor.visit(LOGITS, ROOT, Layout(self._step, (0, 1)).rows(logits))

    def _cross(self, call: Call, edge: Edge, slot: str, tensor: Tensor) -> Tensor:
        is_readable = type(tensor) is Tensor and tensor.dtype in _READABLE_DTYPES
        layout = layout_of(tensor.shape, self._step) if is_readable and not tensor.is_nested else None
        if layout is None:
            return tensor
        site = Site(call.module, call.repeat, edge, slot)
        seen = self._seen.get(id(tensor))
        if seen and seen.version == version_of(tensor) and not self._visitor.revisit(site, call, seen.site):
            first, result = seen.site, tensor if seen.replacement is None else seen.replacement
        else:
            if self._step.mask is not None and tensor.isnan().any() and not layout.rows(tensor).isnan().any():
                self._visitor.note("nan_in_padding", call if edge == "output" else call.caller or ROOT)
            first, result = site, self._visited(site, call, layout, tensor)
            self._remember(tensor, site, None if result is tensor else result)
            self._remember(result, site, None)
        if self._with_gradients and result.requires_grad and torch.is_grad_enabled():
            # A node of its own, whose gradient is only what flows back across this boundary.
            result = result.clone()
            result.register_hook(partial(self._visited, site._replace(is_gradient=True), call, layout))
            self._remember(result, first, None)
        return result

    def _visited(self, site: Site, call: Call, layout: Layout, tensor: Tensor) -> Tensor:
        rows = None if tensor is None else self._visitor.visit(site, call, layout.rows(tensor))
        if rows is None:
            return tensor
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self._with_gradients and not site.is_gradient),
        ):
            replacement = tensor.clone()  # the tensor itself may be a view of a weight or of a cache
        layout.write(replacement, rows)
        return replacement

    def _remember(self, tensor: Tensor, site: Site, replacement: Tensor | None) -> None:
        if tensor.is_inference():  # it has no version, so a write to it would go unnoticed
            return
        seen, key = self._seen, id(tensor)
        seen[key] = _Seen(
            weakref.ref(tensor, lambda _: seen.pop(key, None)), version_of(tensor), site, replacement
        )


def _mapped(value: Any, slot: str, function: Callable[[str, Tensor], Tensor]) -> Any:
    """Lists and dicts are left alone: to rebuild one would lose a module's writes to it, as to a cache."""
    if isinstance(value, Tensor):
        return function(slot, value)
    if type(value) is not tuple and not (isinstance(value, tuple) and hasattr(value, "_fields")):
        return value
    items = [_mapped(item, f"{slot}.{index}".lstrip("."), function) for index, item in enumerate(value)]
    return tuple(items) if type(value) is tuple else type(value)(*items)
