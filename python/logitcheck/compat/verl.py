"""verl's logprob and entropy helpers. docs/migrating-nemo-rl.md lists what differs."""

from importlib import import_module
from typing import Any

import torch.distributed as dist
from torch import Tensor

from logitcheck import ops
from logitcheck.compat import _vocab_parallel
from logitcheck.compat._conventions import in_dtype_of, strict_logprobs

__all__ = [
    "entropy_from_logits",
    "entropy_from_logits_with_chunking",
    "logprobs_from_logits",
    "logprobs_from_logits_v2",
    "vocab_parallel_entropy",
    "vocab_parallel_log_probs_from_logits",
]


def entropy_from_logits(logits: Tensor) -> Tensor:
    """Each row's entropy."""
    return in_dtype_of(logits, ops.entropy(logits))


def entropy_from_logits_with_chunking(logits: Tensor, chunk_size: int = 2048) -> Tensor:
    """Each row's entropy, in float32. `chunk_size` has no effect."""
    return ops.entropy(logits)


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """The labels' log-probabilities. As with flash-attn, -100 gives 0. The logits are never written."""
    return strict_logprobs(logits, labels, ignored=-100)


def logprobs_from_logits_v2(logits: Tensor, labels: Tensor) -> Tensor:
    """The labels' log-probabilities. Every label must be in the vocabulary."""
    return strict_logprobs(logits, labels)


def vocab_parallel_entropy(vocab_parallel_logits: Tensor) -> Tensor:
    """Each row's entropy over Megatron's tensor-parallel group."""
    entropy = _vocab_parallel.entropy(vocab_parallel_logits, _megatron_group())
    return entropy.to(vocab_parallel_logits.dtype)


def vocab_parallel_log_probs_from_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """The labels' log-probabilities over Megatron's tensor-parallel group, in float32 as Megatron's are."""
    group = _megatron_group()
    return _vocab_parallel.logprobs(logits, labels, group, dist.get_rank(group) * logits.shape[-1])


def _megatron_group() -> Any:
    try:
        parallel_state = import_module("megatron.core.parallel_state")
    except ImportError as error:
        raise ImportError(
            "verl's vocab_parallel functions take their process group from megatron-core, which cannot be "
            "imported; without it, use logitcheck.Logits(logits, shard=logitcheck.VocabShard(group, width))"
        ) from error
    return parallel_state.get_tensor_model_parallel_group()
