"""Where verl and TRL agree with each other, and differ from logitcheck's own functions."""

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.ops.arguments import checked_ids
from logitcheck.ops.collectives import can_raise_on


def in_dtype_of(logits: Tensor, result: Tensor) -> Tensor:
    """Results have the logits' dtype, except where CUDA's autocast would run the softmax in float32."""
    return result if logits.is_cuda and torch.is_autocast_enabled("cuda") else result.to(logits.dtype)


def strict_logprobs(logits: Tensor, ids: Tensor, ignored: int | None = None) -> Tensor:
    """A negative id other than `ignored` is as wrong as one that is too large."""
    source = ops.Logits(logits)
    *leading, vocab_size = source.shape
    ids, one_a_row = checked_ids(ids, tuple(leading), source.device)
    refused = ids < 0 if ignored is None else (ids < 0) & (ids != ignored)
    if can_raise_on(refused) and refused.any():
        raise IndexError(f"token id {int(ids[refused][0])} is outside the vocabulary of {vocab_size}")
    values = ops.logprobs(source, ids.masked_fill(refused, vocab_size))
    return in_dtype_of(logits, values.squeeze(-1) if one_a_row else values)
