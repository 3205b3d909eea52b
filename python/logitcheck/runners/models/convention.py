"""Calling a causal language model as transformers does, with whichever arguments it takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from logitcheck.errors import InputError, reason

# The names under which models take their cache, and return it.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "kv_cache", "past", "state")


class UnsupportedError(Exception):
    """The model has no way to do what was asked, as opposed to failing at it. The message completes "it"."""


class Output(NamedTuple):
    """Each is None if the model returns none."""

    logits: Any
    cache: Any
    loss: Tensor | None


class Caller:
    """Calls `model(input_ids, ...)`, or the user's `function(model, input_ids, ...)` in its place."""

    def __init__(self, model: nn.Module, function: Callable[..., Any] | None = None) -> None:
        self._model, self._function = model, function
        inner = getattr(model, "_orig_mod", model)
        parameters = _parameters(function or inner.forward)
        if function is None and parameters and parameters[0].kind is parameters[0].VAR_POSITIONAL:
            parameters = _parameters(type(inner).forward)  # a patch that hands its arguments on
        self._names = {parameter.name for parameter in parameters}
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._names), None)

    def takes(self, name: str) -> bool:
        # A signature that spells out the mask would spell out the rest too, if it used it.
        return name in self._names or (self._takes_any and "attention_mask" not in self._names)

    def __call__(
        self,
        ids: Tensor,
        *,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool = False,
        cache: Any = None,
    ) -> Output:
        if mask is not None and not self.takes("attention_mask"):
            raise UnsupportedError("takes no attention_mask")
        optional = {"attention_mask": mask, "position_ids": positions, "labels": labels}
        arguments: dict[str, Any] = {
            name: value for name, value in optional.items() if value is not None and self.takes(name)
        }
        if "use_cache" in self._names or (use_cache and self._takes_any):
            arguments["use_cache"] = use_cache
        if cache is not None and self._cache_name:
            arguments[self._cache_name] = cache
        try:
            output = (
                self._function(self._model, ids, **arguments)
                if self._function
                else self._model(ids, **arguments)
            )
        except TypeError as error:
            # A wrapper takes any keyword, and the model inside it may not.
            for name in arguments.keys() - self._names:
                if f"unexpected keyword argument '{name}'" in str(error):
                    raise UnsupportedError(f"takes no {name}") from error
            raise
        if isinstance(output, Tensor):
            output = (output,)
        if isinstance(output, tuple | list) and not hasattr(output, "logits"):
            loss, *rest = output if "labels" in arguments and not output[0].ndim else (None, *output)
            output = {"loss": loss} | dict(zip(("logits", self._cache_name), rest, strict=False))
        cache = self._cache_in(output) if use_cache else None
        return Output(_field(output, "logits"), cache, _field(output, "loss"))

    def _cache_in(self, output: Any) -> Any:
        name = next((name for name in _CACHE_NAMES if _field(output, name) is not None), None)
        if self._cache_name is None and self._takes_any:
            self._cache_name = name
        if name is None or self._cache_name is None:
            raise UnsupportedError("returns no cache" if self._cache_name else "takes no cache")
        return _field(output, name)


def checked_logits(logits: Any, ids: Tensor) -> Tensor:
    if isinstance(logits, Tensor) and logits.is_floating_point() and logits.shape[:-1] == ids.shape:
        return logits
    found = (
        f"{logits.dtype} logits of shape {list(logits.shape)}" if isinstance(logits, Tensor) else "no logits"
    )
    raise InputError(f"it returned {found} for ids of shape {list(ids.shape)}")


def described(error: Exception) -> str:
    """What a model raised, on one line."""
    return reason(error) if isinstance(error, InputError) else f"{type(error).__name__}: {reason(error)}"


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a traced module has no signature
        return []


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
