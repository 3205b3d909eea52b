"""The logprob and entropy helpers of `trl.trainer.utils`, and `GKDTrainer`'s loss."""

from typing import cast

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.compat._conventions import in_dtype_of, narrowed, strict_ids, strict_logprobs
from logitcheck.logits import losses
from logitcheck.logits.losses.terms import js_terms
from logitcheck.ops.arguments import sent_to

__all__ = [
    "entropy_from_logits",
    "generalized_jsd_loss",
    "selective_log_softmax",
    "selective_log_softmax_and_entropy",
]


def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """The log-probabilities of `index`, which is `[...]` or `[..., K]`, and 0 where `row_mask` is 0.

    Examples:
        >>> selective_log_softmax(torch.zeros(2, 4), torch.tensor([3, 0]), row_mask=torch.tensor([1, 0]))
        tensor([-1.3863,  0.0000])
    """
    return strict_logprobs(logits, index, temperature=temperature, mask=row_mask)


def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    """Each row's entropy. `chunk_size` has no effect.

    Examples:
        >>> entropy_from_logits(torch.zeros(1, 4))
        tensor([1.3863])
    """
    return in_dtype_of(logits, ops.entropy(narrowed(logits)))


def selective_log_softmax_and_entropy(
    logits: Tensor,
    index: Tensor,
    entropy_requires_grad: bool = True,
    temperature: float = 1.0,
    row_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Both from one read.

    Examples:
        >>> selective_log_softmax_and_entropy(torch.zeros(1, 4), torch.tensor([3]))
        (tensor([-1.3863]), tensor([1.3863]))
    """
    source = ops.Logits(narrowed(logits), temperature=temperature)
    stats = ops.token_stats(source, strict_ids(source, index, mask=row_mask))
    entropy = stats.entropy if entropy_requires_grad else stats.entropy.detach()
    if row_mask is not None:
        entropy = entropy.masked_fill(row_mask == 0, 0)
    return in_dtype_of(logits, cast(Tensor, stats.logprob)), in_dtype_of(logits, entropy)


def generalized_jsd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """`lc.js_divergence(teacher, student, beta)` over the rows not labelled -100, reduced as TRL does.

    Any reduction but "batchmean", "sum" and "mean" gives a term for every token, and so builds whole tensors.
    The result is float32.

    Examples:
        >>> generalized_jsd_loss(torch.tensor([[[0.0, 1.0]]]), torch.tensor([[[1.0, 0.0]]]))
        tensor(0.1109)
    """
    p, q = (ops.Logits(narrowed(each), temperature=temperature) for each in (teacher_logits, student_logits))
    counted = None if labels is None else labels != -100
    if counted is not None and counted.shape != q.shape[:-1]:
        raise ValueError(
            f"labels have shape {list(counted.shape)}, but the logits' rows {list(q.shape[:-1])}"
        )
    if num_items_in_batch is None and reduction not in ("batchmean", "sum", "mean"):
        terms = js_terms(ops.log_softmax(p), ops.log_softmax(q), beta)
        return terms if counted is None else terms[counted]
    rows = losses.js_divergence(p, q, beta)
    total = (rows if counted is None else rows.where(counted, 0)).sum()
    if num_items_in_batch is not None:
        total = total / sent_to(torch.as_tensor(num_items_in_batch), total.device)
    elif reduction == "batchmean":
        total = total / (max(q.shape[0], 1) if counted is None else counted.sum().clamp(min=1))
    elif reduction == "mean":
        total = total / ((rows.numel() if counted is None else counted.sum()) * q.shape[-1])
    return total
