"""Getting logits from an implementation: a module, or any function of the token ids."""

import math
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from logitcheck.errors import InputError, reason
from logitcheck.formats.arrays import as_tensor
from logitcheck.traces.outputs import named_parts

Implementation = Callable[..., Any]


def import_callable(spec: str) -> Implementation:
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


def call_for_logits(implementation: Implementation, tokens: list[int]) -> torch.Tensor:
    """What the implementation returns for `tokens`, as a tensor of any shape and type."""
    if isinstance(implementation, torch.nn.Module):
        output = run_module(implementation, tokens)
    else:
        with torch.no_grad():
            output = implementation(list(tokens))
    parts = named_parts(output, has_cache=True, has_loss=True)
    # Not just any first output: one that has another name, such as `last_hidden_state`, is no logits.
    logits = as_tensor(parts.get("logits", parts.get("0")))
    if not isinstance(logits, torch.Tensor):
        raise InputError(f"it returned a {type(output).__name__}, not a torch, NumPy or JAX array of logits")
    return logits.detach()


def text_config(model: object) -> Any:
    """The language model's part of a transformers config; None for a model without one."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def context_length(model: object) -> int | None:
    length = getattr(text_config(model), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def run_module(model: torch.nn.Module, tokens: list[int]) -> Any:
    """Call a module on a batch of one sequence, in eval mode, and leave its mode as it was."""
    if hasattr(model, "get_input_embeddings"):
        size = getattr(model.get_input_embeddings(), "num_embeddings", math.inf)  # type: ignore[operator]
        if (unknown := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise InputError(f"token id {unknown} is outside the model's vocabulary of {size}")
    device = next((parameter.device for parameter in model.parameters()), None)
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad():
            return model.eval()(torch.tensor([tokens], device=device))
    except (IndexError, RuntimeError) as error:
        # Only now: rotary models run past their stated length, and people test exactly that.
        if (limit := context_length(model)) and len(tokens) > limit:
            raise InputError(f"{len(tokens)} tokens are more than the model's {limit} positions") from error
        raise
    finally:
        for module, mode in modes.items():
            module.training = mode
