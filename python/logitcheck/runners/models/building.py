"""A model from its description: a Hugging Face name or folder, or a function of the user's."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import nn

from logitcheck.errors import InputError, described, reason
from logitcheck.runners.models.casting import is_cast_with_weights
from logitcheck.runners.models.loading import checked_device, load_model, load_tokenizer
from logitcheck.traces.visibility import is_plain


def build_model(
    source: str, *, dtype: str | None, device: str | None, attention: str | None, trust_remote_code: bool
) -> nn.Module:
    if not _is_function(source):
        return load_model(
            source,
            dtype=dtype or "float32",
            device=device or "cpu",
            attention=attention,
            trust_remote_code=trust_remote_code,
        )
    function = import_callable(source)
    try:
        model = function if isinstance(function, nn.Module) else function()
        if attention is not None:
            model.set_attn_implementation(attention)  # type: ignore[operator]
    except Exception as error:
        raise InputError(f"{source}: cannot build the model: {described(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{source}: it returned a {type(model).__name__}, not a torch.nn.Module")
    if dtype is not None:
        cast_weights(model, getattr(torch, dtype))
    return model if device is None else model.to(checked_device(device))


def import_callable(spec: str) -> Callable[..., Any]:
    """The function named by "module:function" or "file.py:function". The current folder is searched first."""
    where, _, attribute = spec.rpartition(":")
    if not where or not attribute:
        raise InputError(f"{spec}: write it as module:function or file.py:function")
    folder, name = os.getcwd(), where
    if where.endswith(".py"):
        folder, name = os.path.split(os.path.abspath(where[:-3]))
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        module = import_module(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"{spec}: cannot import it: {type(error).__name__}: {reason(error)}") from error
    if where.endswith(".py") and os.path.realpath(module.__file__ or "") != os.path.realpath(where):
        raise InputError(f"{spec}: the module name {name!r} is taken by another module; rename the file")
    function: Any = module
    for part in attribute.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        raise InputError(f"{spec}: {where} has no function {attribute!r}")
    return function


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Like `model.to(dtype)`, except for rotary frequencies and the like."""
    buffers = (held for name, held in model.named_buffers() if is_cast_with_weights(name, held))
    for tensor in filter(is_plain, [*model.parameters(), *buffers]):
        tensor.data = tensor.data.to(dtype)


def find_tokenizer(sources: Iterable[str], *, trust_remote_code: bool) -> Any:
    """That of the first Hugging Face model which has one, or None."""
    for source in sources:
        if not _is_function(source):
            with suppress(InputError):
                return load_tokenizer(source, trust_remote_code=trust_remote_code)
    return None


def _is_function(source: str) -> bool:
    return ":" in source and not os.path.isdir(source)
