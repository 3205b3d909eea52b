"""Calling a model as transformers' are called, with whichever of the usual arguments it takes."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.runners.runner import UnsupportedError
from logitcheck.traces.outputs import CACHE_NAMES, cache_in, has_labels, main_output, named_parts
from logitcheck.traces.recording import Step

IGNORED_LABEL = -100
# A model without these has its own default for them.
_OPTIONAL = ("position_ids", "labels", "token_type_ids")
_ANY = "**"


class Caller:
    """Calls `model(input_ids, ...)`, or the user's `function(model, input_ids, ...)` in its place."""

    def __init__(self, model: nn.Module, function: Callable[..., Any] | None = None) -> None:
        self._model, self._function = model, function
        self.parameters = _names_taken_by(model) if function is None else _parameters(function)[1:]
        first, *others = self.parameters or [""]
        self._needs_named_ids = "input_ids" in others  # or else they go first, by position
        if function is not None and _ANY in self.parameters:
            inner = _names_taken_by(model)
            self.parameters = [*self.parameters[:-1], *inner]
            self._needs_named_ids |= first == _ANY or (first in inner and "input_ids" in inner)
        self._cache_name = next((name for name in CACHE_NAMES if name in self.parameters), None)
        self._keeps_cache = self._cache_name is None and "cache_position" in self.parameters

    def takes(self, name: str) -> bool:
        """By a parameter, or by `**kwargs`. A signature that names the mask would name the rest too."""
        return name in self.parameters or (
            _ANY in self.parameters and "attention_mask" not in self.parameters
        )

    def __call__(
        self, step: Step, arguments: Mapping[str | int, Any], cache: Any
    ) -> tuple[dict[str, Any], Any]:
        """The named parts of what it returns, and the cache for the next step."""
        arguments, labels = arguments_taken(step, arguments, self.takes), arguments.get("labels")
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        if step.order is not None:
            cache = self._reordered(cache, step.order.to(kwargs["input_ids"].device))
        if "input_ids" in kwargs and not args and not self._needs_named_ids:
            args = [kwargs.pop("input_ids")]
        kwargs |= self._cache_arguments(step, cache, [*args, *kwargs.values()])
        try:
            output = (
                self._function(self._model, *args, **kwargs)
                if self._function
                else self._model(*args, **kwargs)
            )
        except TypeError:
            self._check_signature(args, kwargs)
            raise
        has_cache = self._cache_name is not None or (step.use_cache and not self._keeps_cache)
        parts = named_parts(output, has_cache=has_cache, has_loss=has_labels(kwargs))
        main = parts.get(main_output(parts) or "")
        if step.is_continued and step.grid and isinstance(main, Tensor) and main.ndim == 3:
            length = step.grid.places.shape[1]
            if main.shape[1] == step.grid.past + length:  # as if its cache held only the earlier ids
                raise UnsupportedError("returns rows for the cached tokens too", is_offered=True)
        if step.needs_loss and "loss" not in parts:
            if "labels" in _parameters(self._function or self._model.forward):
                raise UnsupportedError("takes labels and returns no loss", is_offered=True)
            parts["loss"] = _next_token_loss(parts[main_output(parts) or "logits"], labels)
        return parts, self._cache_in(parts) if step.use_cache and not self._keeps_cache else None

    def _reordered(self, cache: Any, order: Tensor) -> Any:
        """As `generate` does it for beam search: by the model's own hook, or else by the cache's."""
        hooks = (one._reorder_cache for one in self._model.modules() if hasattr(one, "_reorder_cache"))
        if cache is not None and (hook := next(hooks, None)):
            return hook(cache, order)  # type: ignore[operator]
        if not hasattr(cache, "reorder_cache"):
            raise UnsupportedError("has no way to reorder its cache")
        cache.reorder_cache(order)
        return cache

    def _check_signature(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        function = partial(self._function, self._model) if self._function else self._model.forward
        with suppress(ValueError):  # it has no signature
            try:
                inspect.signature(function).bind(*args, **kwargs)
            except TypeError as error:
                raise UnsupportedError(
                    f"cannot be called with these arguments ({error})", is_offered=True
                ) from error

    def _cache_arguments(self, step: Step, cache: Any, given: list[Any]) -> dict[str, Any]:
        if self._keeps_cache:
            if not (step.use_cache and step.grid):
                return {}
            past, length = step.grid.past, step.grid.places.shape[1]
            return {"cache_position": torch.arange(past, past + length, device=given[0].device)}
        if step.use_cache and self._cache_name is None and _ANY not in self.parameters:
            raise UnsupportedError("takes no cache")
        arguments = {self._cache_name: cache} if cache is not None and self._cache_name else {}
        is_asked = "use_cache" in self.parameters or (step.use_cache and _ANY in self.parameters)
        return arguments | ({"use_cache": step.use_cache} if is_asked else {})

    def _cache_in(self, parts: dict[str, Any]) -> Any:
        if (cache := cache_in(parts)) is None:
            raise UnsupportedError("returns no cache", is_offered=self._cache_name is not None)
        self._cache_name = self._cache_name or next(name for name in CACHE_NAMES if parts.get(name) is cache)
        return cache


def arguments_taken(step: Step, arguments: Mapping[Any, Any], takes: Callable[[str], bool]) -> dict[Any, Any]:
    """Without those that the model lacks and can do without. It raises if the step needs one of them."""
    if step.needs_positions and not takes("position_ids"):
        raise UnsupportedError("takes no position_ids")
    taken = {key: value for key, value in arguments.items() if key not in _OPTIONAL or takes(key)}
    lacks_mask = isinstance(taken.get("attention_mask"), Tensor) and not takes("attention_mask")
    if lacks_mask and not taken.pop("attention_mask").all():
        raise UnsupportedError("takes no attention_mask")
    return taken


def _next_token_loss(logits: Tensor, labels: Any) -> Tensor:
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten().to(logits.device))


def _names_taken_by(model: nn.Module) -> list[str]:
    """A wrapper that takes any keyword takes those of the model inside it."""
    names = _parameters(model.forward)
    if (
        names[:1] in ([], ["*"], [_ANY])
        and "forward" in vars(model)
        and type(model).forward is not nn.Module.forward
    ):
        names = _parameters(type(model).forward)[1:]  # a patch that hands its arguments on
    children = list(model.children())
    inner = (
        children
        if len(children) == 1
        else [c for c in children if _parameters(c.forward)[:1] == ["input_ids"]]
    )
    if "_orig_mod" in model._modules:
        return _names_taken_by(children[0])
    if _ANY in names and inner:
        return list(dict.fromkeys([*(name for name in names if "*" not in name), *_names_taken_by(inner[0])]))
    return names


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a traced module or a built-in function has no signature
        return []
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: _ANY}
    return [stars.get(parameter.kind, parameter.name) for parameter in parameters]  # type: ignore[call-overload]
