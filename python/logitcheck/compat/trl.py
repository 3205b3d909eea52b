"""The logprob and entropy helpers of `trl.trainer.utils`. docs/migrating-nemo-rl.md lists what differs."""

from torch import Tensor

from logitcheck import ops
from logitcheck.compat._conventions import in_dtype_of, strict_logprobs

__all__ = ["entropy_from_logits", "selective_log_softmax"]


def selective_log_softmax(logits: Tensor, index: Tensor) -> Tensor:
    """The log-probabilities of `index`, which is `[...]` or `[..., K]`."""
    return strict_logprobs(logits, index)


def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    """Each row's entropy. `chunk_size` has no effect."""
    return in_dtype_of(logits, ops.entropy(logits))
