"""Patching the reference as it runs, with other values at its boundaries and other choices."""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction

from logitcheck.replay.routing import Selection
from logitcheck.traces.choices import SELECTIONS, choice_in
from logitcheck.traces.layout import Layout, layout_of, plain_layout
from logitcheck.traces.nested import tensors_in
from logitcheck.traces.operations import OperationLog, results_of
from logitcheck.traces.recorder import READABLE_DTYPES
from logitcheck.traces.recording import Call, Site, Step
from logitcheck.traces.usage import Usage
from logitcheck.traces.watching import Watcher, version_of


class _Seen(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    site: Site
    replacement: Tensor | None


class _Argument(NamedTuple):
    site: Site
    original: Tensor  # as the caller gave it
    patched: Tensor
    given: Tensor  # as the module got it
    version: int


class Patcher(Watcher):
    """It finds the tensors and puts values in. A subclass decides on the values, as rows."""

    def __init__(
        self, *, with_gradients: bool = False, log: OperationLog | None = None, usage: Usage | None = None
    ) -> None:
        super().__init__(usage)
        self.index = -1  # of the step
        self._with_gradients, self._log = with_gradients, log

    def patch(self, site: Site, call: Call, layout: Layout, rows: Tensor) -> Tensor | None:
        """See a tensor or a gradient. Returned rows take its place, but not at the model's own edges."""

    def compares_again(self, site: Site, call: Call, first: Site) -> bool:
        """The tensor that was seen at `first` is here again, unchanged. True asks to see it anyway."""
        return False

    def choose(self, site: Site, call: Call, selection: Selection) -> Tensor | None:
        """See a selection. Indices that are returned, as rows, take the place of its own."""

    def overwrite(self, site: Site) -> Tensor | None:
        """What an argument is to hold after its call."""

    def see_outputs(self, call: Call, outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> None:
        """See what the model returned, and its arguments as it left them."""

    def see_weight_gradient(self, name: str, gradient: Tensor) -> None:
        pass

    @contextmanager
    def step(self, step: Step, arguments: Mapping[str | int, Any], model: nn.Module) -> Iterator[None]:
        self.index += 1
        self.grid, self._inputs = step.grid, dict(tensors_in(dict(arguments)))
        self._versions = {slot: version_of(tensor) for slot, tensor in self._inputs.items()}
        self._seen: dict[int, _Seen] = {}
        self._arguments: dict[Call, list[_Argument]] = {}
        self._choices: Counter[Call] = Counter()
        with self.model_call(model) as call:
            with DisableTorchFunction():
                for slot, tensor in self._inputs.items():
                    self._see_input(Site("", 0, "input", slot), call, tensor)
            with self:
                yield

    def finish(self, outputs: Mapping[str, Tensor]) -> None:
        with DisableTorchFunction():
            self.see_outputs(self.stack[0], outputs, self._inputs)
        self._seen.clear()

    def watch_weights(self, weights: Mapping[str, Tensor]) -> list[Any]:
        def see(name: str, gradient: Tensor | None) -> None:
            if gradient is not None:
                with DisableTorchFunction():
                    self.see_weight_gradient(name, gradient)

        return [weight.register_hook(partial(see, name)) for name, weight in weights.items()]

    def has_written_to(self, argument: str) -> bool:
        return version_of(self._inputs[argument]) != self._versions[argument]

    def layout_at_edge(self, tensor: Tensor) -> Layout:
        return layout_of(tensor.shape, self.grid) or plain_layout(tensor.shape)

    def visit(self, site: Site, call: Call, tensor: Tensor) -> Tensor:
        is_readable = (
            type(tensor) is Tensor and tensor.dtype in READABLE_DTYPES and tensor.layout == torch.strided
        )
        if not is_readable or tensor.is_nested or (layout := layout_of(tensor.shape, self.grid)) is None:
            return tensor
        arguments = self._arguments.setdefault(call, [])
        first, patched = self._patched(site, call, layout, tensor)
        # Autograd must see each tensor cross a call once: not twice as an argument, nor back as an output.
        for earlier in arguments if patched.requires_grad else ():
            if patched is earlier.patched and site.edge == "input":
                return earlier.given
            if patched is earlier.given and version_of(patched) == earlier.version:
                return earlier.patched
        given = patched
        if self._with_gradients and patched.requires_grad and torch.is_grad_enabled():
            given = patched.clone()  # a node of its own, whose gradient is only what flows back across here
            given.register_hook(partial(self._patch_gradient, site.gradient, call, layout))
            self._remember(given, first, None)
        if site.edge == "input":
            arguments.append(_Argument(site, tensor, patched, given, version_of(given)))
        return given

    def leave(self, call: Call, output: Any) -> Any:
        for _, original, _, given, version in self._arguments.get(call, ()):
            if given is not original and version_of(given) != version:  # the caller may count on the write
                original.copy_(given)
        output = super().leave(call, output)
        for site, original, *_ in self._arguments.pop(call, ()):
            if (rows := self.overwrite(site)) is not None:
                self.layout_at_edge(original).write(original, rows)
        return output

    def operation(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if self._log or function in SELECTIONS:
            with DisableTorchFunction():
                if function in SELECTIONS:
                    result = self._chosen(function, args, kwargs, result)
                if self._log and (results := results_of(function, args, result)):
                    self._log.add(self.stack[-1], args, kwargs, results)
        return result

    def _chosen(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if (own := choice_in(function, args, kwargs, result)) is None:
            return result
        call = self.stack[-1]
        site = Site(call.module, call.repeat, "choice", str(self._choices[call]))
        self._choices[call] += 1
        if (layout := layout_of(own.shape, self.grid)) is None:
            return result
        is_sorted = kwargs.get("sorted", args[4] if len(args) > 4 else True)
        selection = Selection(args[0].detach(), own, layout, is_sorted)
        if (rows := self.choose(site, call, selection)) is None:
            return result
        chosen = selection.with_rows(rows)
        if isinstance(result, Tensor):
            return chosen.view_as(result)
        return type(result)((args[0].gather(-1, chosen).view_as(result[0]), chosen.view_as(result[1])))

    def _see_input(self, site: Site, call: Call, tensor: Tensor) -> None:
        if tensor.dtype in READABLE_DTYPES and tensor.numel():
            layout = self.layout_at_edge(tensor)
            self.patch(site, call, layout, layout.rows(tensor))
            self._remember(tensor, site, None)
            if tensor.requires_grad:
                tensor.register_hook(partial(self._patch_gradient, site.gradient, call, layout))

    def _patched(self, site: Site, call: Call, layout: Layout, tensor: Tensor) -> tuple[Site, Tensor]:
        """The site at which this value was first seen, and the tensor to go on with."""
        seen = self._seen.get(id(tensor))
        if seen and seen.version == version_of(tensor):
            tensor = tensor if seen.replacement is None else seen.replacement
            if not self.compares_again(site, call, seen.site):
                return seen.site, tensor
        else:
            seen = None
        rows = self.patch(site, call, layout, layout.rows(tensor))
        result = tensor if rows is None else _with_rows(tensor, layout, rows)
        if seen is None:
            self._remember(tensor, site, None if result is tensor else result)
        if result is not tensor:
            self._remember(result, site, None)
        return site, result

    def _patch_gradient(
        self, site: Site, call: Call, layout: Layout, gradient: Tensor | None
    ) -> Tensor | None:
        if gradient is None:
            return None
        with DisableTorchFunction():
            rows = self.patch(site, call, layout, layout.rows(gradient))
            return None if rows is None else _with_rows(gradient, layout, rows)

    def _remember(self, tensor: Tensor, site: Site, replacement: Tensor | None) -> None:
        if not tensor.is_inference():  # it has no version, so a write to it would go unnoticed
            seen, key = self._seen, id(tensor)
            held = weakref.ref(tensor, lambda _: seen.pop(key, None))
            seen[key] = _Seen(held, version_of(tensor), site, replacement)


def _with_rows(tensor: Tensor, layout: Layout, rows: Tensor) -> Tensor:
    result = tensor.clone()  # the tensor itself may be a view of a weight or of a cache
    layout.write(result, rows)
    return result
