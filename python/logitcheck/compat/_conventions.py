"""Where the peers agree with each other, and differ from logitcheck's own functions."""

from typing import Any

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.ops.arguments import checked_ids
from logitcheck.ops.collectives import can_raise_on


def narrowed(tensor: Any) -> Tensor:
    """float64 is rounded to float32, in which the kernels work."""
    return tensor.float() if isinstance(tensor, Tensor) and tensor.dtype == torch.float64 else tensor


def in_dtype_of(logits: Tensor, result: Tensor) -> Tensor:
    """Results have the logits' dtype, except where CUDA's autocast would run the softmax in float32."""
    is_upcast = logits.is_cuda and torch.is_autocast_enabled("cuda") and logits.dtype != torch.float64
    return result if is_upcast else result.to(logits.dtype)


def strict_ids(
    source: ops.Logits, ids: Tensor, ignored: int | None = None, mask: Tensor | None = None
) -> Tensor:
    """A negative id other than `ignored` is as wrong as one that is too large. Masked ids become padding."""
    *leading, vocab_size = source.shape
    ids, one_a_row = checked_ids(ids, tuple(leading), source.device)
    ids = ids.squeeze(-1) if one_a_row else ids
    refused = ids < 0 if ignored is None else (ids < 0) & (ids != ignored)
    if mask is not None:
        ids, refused = ids.masked_fill(mask == 0, -1), refused & (mask != 0)
    if can_raise_on(refused) and refused.any():
        raise IndexError(f"token id {int(ids[refused][0])} is outside the vocabulary of {vocab_size}")
    return ids.masked_fill(refused, vocab_size)


def strict_logprobs(
    logits: Tensor,
    ids: Tensor,
    ignored: int | None = None,
    temperature: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    source = ops.Logits(narrowed(logits), temperature=temperature)
    return in_dtype_of(logits, ops.logprobs(source, strict_ids(source, ids, ignored, mask)))
