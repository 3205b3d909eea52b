"""Getting logits from an implementation: a module, or any function of the token ids."""

import math
from collections.abc import Callable
from typing import Any

import torch

from logitcheck.errors import InputError
from logitcheck.formats.arrays import as_tensor
from logitcheck.traces.facts import text_config
from logitcheck.traces.outputs import named_parts

Implementation = Callable[..., Any]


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
