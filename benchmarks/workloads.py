"""What the operator benchmark runs: each job with logitcheck, and as one would write it in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import logitcheck as lc

Job = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True)
class Workload:
    key: str  # for the command line
    name: str
    inputs: tuple[str, ...]
    ours: Job
    plain: Job
    passes: int  # necessary traffic, in multiples of one tensor of logits
    has_backward: bool = False


def make_inputs(rows: int, vocab_size: int, dtype: torch.dtype, device: str) -> dict[str, Tensor]:
    """Peaked rows like a trained model's, and a second side with the noise of a bfloat16 run."""
    torch.manual_seed(0)
    logits = torch.empty(rows, vocab_size, dtype=dtype, device=device)
    noisy = torch.empty_like(logits)
    for part, noisy_part in zip(logits.split(64), noisy.split(64), strict=True):
        exact = 2 * torch.randn(part.shape, device=device)
        exact -= 0.8 * torch.rand_like(exact).clamp_min(1e-9).log()
        part.copy_(exact)
        noisy_part.copy_(exact + 0.03 * torch.randn_like(exact))
    return {"logits": logits, "noisy": noisy, "targets": torch.randint(vocab_size, (rows,), device=device)}


def inputs_of(workload: Workload, tensors: dict[str, Tensor]) -> list[Tensor]:
    if workload.key != "ascending":
        return [tensors[name] for name in workload.inputs]
    return [tensors["logits"][0].sort().values.repeat(len(tensors["logits"]), 1), tensors["targets"]]


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(-1)


def plain_stats(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    logprobs = _log_softmax(logits)
    return logprobs.gather(-1, targets[:, None])[:, 0], _entropy(logprobs)


def plain_top_k(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    logprobs = _log_softmax(logits)
    return logprobs.gather(-1, targets[:, None])[:, 0], _entropy(logprobs), logprobs.topk(20).values


def plain_kl(p: Tensor, q: Tensor) -> tuple[Tensor, ...]:
    p_logprobs = _log_softmax(p)
    return ((p_logprobs.exp() * (p_logprobs - _log_softmax(q))).sum(-1),)


def our_stats(logits: Tensor, targets: Tensor, top_k: int = 0) -> tuple[Tensor, ...]:
    stats = lc.token_stats(logits, targets, top_k=top_k)
    return tuple(each for each in (stats.logprob, stats.entropy, stats.top_logprobs) if each is not None)


our_top_k = partial(our_stats, top_k=20)

WORKLOADS = (
    Workload("stats", "logprob + entropy", ("logits", "targets"), our_stats, plain_stats, passes=1),
    Workload("top", "the same + top-20", ("logits", "targets"), our_top_k, plain_top_k, passes=1),
    Workload("ascending", "top-20, ascending", ("logits", "targets"), our_top_k, plain_top_k, passes=1),
    Workload("kl", "KL", ("logits", "noisy"), lambda p, q: (lc.kl_divergence(p, q),), plain_kl, passes=2),
    Workload(
        "backward",
        "entropy + backward",
        ("logits",),
        lambda logits: (lc.entropy(logits),),
        lambda logits: (_entropy(_log_softmax(logits)),),
        passes=3,
        has_backward=True,
    ),
)
