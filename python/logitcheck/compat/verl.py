"""verl's logprob, entropy and distillation helpers."""

import sys
from importlib import import_module
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from logitcheck import ops
from logitcheck.compat import _vocab_parallel
from logitcheck.compat._conventions import in_dtype_of, narrowed, strict_ids, strict_logprobs
from logitcheck.logits.losses.terms import kl_terms

__all__ = [
    "FusedLinearForPPO",
    "calculate_sum_pi_squared_from_logits",
    "compute_forward_kl_topk",
    "entropy_from_logits",
    "entropy_from_logits_with_chunking",
    "kl_penalty",
    "logprobs_from_logits",
    "logprobs_from_logits_v2",
    "vocab_parallel_entropy",
    "vocab_parallel_entropy_with_chunking",
    "vocab_parallel_log_probs_from_logits",
]


def entropy_from_logits(logits: Tensor) -> Tensor:
    """Each row's entropy.

    Examples:
        >>> entropy_from_logits(torch.zeros(1, 4, dtype=torch.bfloat16))
        tensor([1.3828], dtype=torch.bfloat16)
    """
    return in_dtype_of(logits, ops.entropy(narrowed(logits)))


def entropy_from_logits_with_chunking(logits: Tensor, chunk_size: int = 2048) -> Tensor:
    """Each row's entropy, in float32. `chunk_size` has no effect.

    Examples:
        >>> entropy_from_logits_with_chunking(torch.zeros(1, 4, dtype=torch.bfloat16))
        tensor([1.3863])
    """
    return ops.entropy(narrowed(logits))


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """The labels' log-probabilities. As with flash-attn, -100 gives 0. The logits are never written.

    Examples:
        >>> logprobs_from_logits(torch.zeros(2, 4), torch.tensor([3, -100]))
        tensor([-1.3863,  0.0000])
    """
    return strict_logprobs(logits, labels, ignored=-100)


def logprobs_from_logits_v2(logits: Tensor, labels: Tensor) -> Tensor:
    """The labels' log-probabilities. Every label must be in the vocabulary.

    Examples:
        >>> logprobs_from_logits_v2(torch.zeros(1, 4), torch.tensor([3]))
        tensor([-1.3863])
    """
    return strict_logprobs(logits, labels)


def calculate_sum_pi_squared_from_logits(logits: Tensor) -> Tensor:
    """Each row's sum of squared probabilities, from two reads.

    Examples:
        >>> calculate_sum_pi_squared_from_logits(torch.zeros(1, 4))
        tensor([0.2500])
    """
    source = narrowed(logits)
    # Unlike two logsumexps, two logprobs of one token lose nothing to a constant added to the row.
    best = ops.topk_logprobs(source, 1)
    squared = ops.logprobs(ops.Logits(source, temperature=0.5), best.indices)
    return in_dtype_of(logits, (2 * best.values - squared).exp().squeeze(-1))


class FusedLinearForPPO(torch.nn.Module):
    """The float32 logprobs of `input_ids`, and the entropies, of an LM head. The options have no effect.

    Examples:
        >>> FusedLinearForPPO()(torch.ones(1, 8), torch.zeros(4, 8), torch.tensor([3]))
        (tensor([-1.3863]), tensor([1.3863]))
    """

    def __init__(self, chunk_size: int = 512, impl_backend: str = "torch") -> None:
        super().__init__()
        if impl_backend not in ("torch", "liger"):
            raise ValueError(f"impl_backend must be 'torch' or 'liger', got {impl_backend!r}")
        self.chunk_size, self.impl_backend = chunk_size, impl_backend

    def forward(
        self, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        head = ops.Logits.from_hidden(
            narrowed(hidden_states), narrowed(vocab_weights), temperature=temperature
        )
        stats = ops.token_stats(head, strict_ids(head, input_ids.long(), ignored=-100))
        return cast(Tensor, stats.logprob), stats.entropy.to(hidden_states.dtype)


def kl_penalty(logprob: Tensor, ref_logprob: Tensor, kl_penalty: str) -> Tensor:
    """An estimate of KL from each sampled token. A name that ends in + keeps its value, with k2's gradient.

    Examples:
        >>> kl_penalty(torch.tensor(0.1).log(), torch.tensor(0.5).log(), "k3")
        tensor(2.3906)
    """
    gap, name = logprob - ref_logprob, kl_penalty.removesuffix("+")
    if name in ("kl", "k1"):
        value = gap
    elif name == "abs":
        value = gap.abs()
    elif name in ("mse", "k2"):
        value = gap.square() / 2
    elif name in ("low_var_kl", "k3"):
        bounded = gap.clamp(-20, 20)
        value = ((-bounded).expm1() + bounded).clamp(max=10)
    else:
        raise NotImplementedError(
            f"kl_penalty must be kl, k1, abs, mse, k2, low_var_kl or k3, got {kl_penalty!r}"
        )
    return value if name == kl_penalty else value.detach() + gap.detach() * (gap - gap.detach())


def compute_forward_kl_topk(
    student_logits: Tensor,
    teacher_topk_log_probs: Tensor,
    teacher_topk_ids: Tensor,
    config: Any,
    data_format: str,
) -> dict[str, Tensor]:
    """That of `verl.trainer.distillation.fsdp.losses`: the sum of p log(p / q) over the teacher's list alone.

    The teacher's tensors are nested, or have the student's rows. `data_format` has no effect.

    Examples:
        >>> from types import SimpleNamespace
        >>> config = SimpleNamespace(distillation_loss=SimpleNamespace(log_prob_min_clamp=None))
        >>> teacher = torch.tensor([[[0.5]]]).log(), torch.tensor([[[2]]])
        >>> compute_forward_kl_topk(torch.zeros(1, 1, 4), *teacher, config, "thd")["distillation_losses"]
        tensor([[0.3466]])
    """
    teacher, ids = _own_positions(teacher_topk_log_probs), _own_positions(teacher_topk_ids)
    source = ops.Logits(narrowed(student_logits))
    stats = ops.token_stats(source, strict_ids(source, ids), top_k=ids.shape[-1])
    p, q = teacher.float(), cast(Tensor, stats.logprob)
    masses = in_dtype_of(student_logits, q.exp().sum(-1)), teacher.exp().sum(-1)
    if (least := config.distillation_loss.log_prob_min_clamp) is not None:
        p, q = p.clamp(min=least), q.clamp(min=least)
    terms = kl_terms(p, q)
    is_shared = (ids.unsqueeze(-1) == cast(Tensor, stats.top_ids).unsqueeze(-2)).any(-1)
    advantage = -terms.where(is_shared, 0).sum(-1) / is_shared.sum(-1).clamp(min=1)
    return {
        "distillation_losses": terms.sum(-1),
        "student_mass": masses[0],
        "teacher_mass": masses[1],
        "overlap_count": is_shared.sum(-1),
        "overlap_token_advantage": advantage.to(torch.promote_types(teacher.dtype, student_logits.dtype)),
    }


def vocab_parallel_entropy(vocab_parallel_logits: Tensor) -> Tensor:
    """Each row's entropy over Megatron's tensor-parallel group.

    Examples:
        >>> vocab_parallel_entropy(torch.zeros(1, 4, dtype=torch.bfloat16))
        tensor([1.3828], dtype=torch.bfloat16)
    """
    entropy = _vocab_parallel.entropy(narrowed(vocab_parallel_logits), _megatron_group())
    return entropy.to(vocab_parallel_logits.dtype)


def vocab_parallel_entropy_with_chunking(vocab_parallel_logits: Tensor, chunk_size: int = 2048) -> Tensor:
    """The same in float32. `chunk_size` has no effect.

    Examples:
        >>> vocab_parallel_entropy_with_chunking(torch.zeros(1, 1, 4, dtype=torch.bfloat16))
        tensor([[1.3863]])
    """
    return _vocab_parallel.entropy(narrowed(vocab_parallel_logits), _megatron_group())


def vocab_parallel_log_probs_from_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """The labels' log-probabilities over Megatron's tensor-parallel group, in float32 as Megatron's are.

    Examples:
        >>> vocab_parallel_log_probs_from_logits(torch.zeros(1, 4), torch.tensor([3]))
        tensor([-1.3863])
    """
    group = _megatron_group()
    return _vocab_parallel.logprobs(narrowed(logits), labels, group, dist.get_rank(group) * logits.shape[-1])


def _own_positions(values: Tensor) -> Tensor:
    """A nested tensor's sequences end to end, and of those this rank's share under verl's Ulysses."""
    if not values.is_nested:
        return values
    values, ulysses = values.values().unsqueeze(0), sys.modules.get("verl.utils.ulysses")
    if ulysses is None or ulysses.get_ulysses_sequence_parallel_world_size() == 1:
        return values
    return ulysses.slice_input_tensor(values, dim=1)


def _megatron_group() -> Any:
    try:
        parallel_state = import_module("megatron.core.parallel_state")
    except ImportError as error:
        raise ImportError(
            "verl's vocab_parallel functions take their process group from megatron-core, which cannot be "
            "imported; without it, use logitcheck.Logits(logits, shard=logitcheck.VocabShard(group, width))"
        ) from error
    return parallel_state.get_tensor_model_parallel_group()
