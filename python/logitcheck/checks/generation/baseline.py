"""The noise floor for a server: the reference itself, run at the server's precision."""

from collections import Counter

import torch
from torch import Tensor, nn

from logitcheck.errors import InputError, reason
from logitcheck.formats.arrays import dtype_name
from logitcheck.runners.models.calling import Implementation, call_for_logits
from logitcheck.runners.models.casting import Cast, Casting, is_cast_with_weights
from logitcheck.traces.visibility import is_plain


def own_baseline(reference: Implementation, served: torch.dtype) -> Implementation | None:
    """None for a function, whose precision cannot be changed, and where both sides are float32."""
    if not isinstance(reference, nn.Module):
        return None
    sizes = Counter[torch.dtype]()
    for weight in filter(is_plain, reference.parameters()):
        sizes[weight.dtype] += weight.numel()
    held = max(sizes, key=sizes.__getitem__, default=None)
    if held is None or held == served == torch.float32:
        return None
    # A reference at the server's precision is as far from float32 as the server may be.
    return in_dtype(reference, torch.float32 if held == served else served)


def in_dtype(model: nn.Module, dtype: torch.dtype) -> Implementation:
    """A function that runs `model` in `dtype`. It makes no second copy, and leaves the model as it was."""

    def run(tokens: list[int]) -> Tensor:
        buffers = (held for name, held in model.named_buffers() if is_cast_with_weights(name, held))
        casts = {one: Cast(one, dtype, dtype) for one in filter(is_plain, [*model.parameters(), *buffers])}
        try:
            with Casting(model, casts).applied():
                return call_for_logits(model, tokens)
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"the reference does not run in {dtype_name(dtype)} ({reason(error)}); "
                "give a baseline or limits"
            ) from error

    return run
