"""What the operator benchmark runs: each job with logitcheck, and as one would write it in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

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
    beside: str | None = None  # a cliff is measured against this workload of ours, in the same turns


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
    return [
        tensors[name] if name in tensors else _DERIVED[name](tensors["noisy"]) for name in workload.inputs
    ]


def _filtered(logits: Tensor, mask: float) -> Tensor:
    return logits.masked_fill(logits < logits.topk(50).values[:, -1:], mask)


_DERIVED: dict[str, Callable[[Tensor], Tensor]] = {
    "ascending": lambda logits: logits[0].sort().values.repeat(len(logits), 1),
    "unrelated": lambda logits: logits.flip(-1),
    "top-50": lambda logits: _filtered(logits, -torch.inf),
    "top-50 over min": lambda logits: _filtered(logits, torch.finfo(logits.dtype).min),
}


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(-1)


def plain_stats(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    logprobs = _log_softmax(logits)
    return logprobs.gather(-1, targets[:, None])[:, 0], _entropy(logprobs)


def plain_top_k(logits: Tensor, targets: Tensor, top_k: int = 20) -> tuple[Tensor, ...]:
    logprobs = _log_softmax(logits)
    return logprobs.gather(-1, targets[:, None])[:, 0], _entropy(logprobs), logprobs.topk(top_k).values


def plain_kl(p: Tensor, q: Tensor) -> tuple[Tensor, ...]:
    p_logprobs = _log_softmax(p)
    return ((p_logprobs.exp() * (p_logprobs - _log_softmax(q))).sum(-1),)


def plain_masked_kl(p: Tensor, q: Tensor) -> tuple[Tensor, ...]:
    p_logprobs = _log_softmax(p)
    return ((p_logprobs.exp() * (p_logprobs - _log_softmax(q))).where(p > -torch.inf, 0).sum(-1),)


def plain_fingerprint(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    logprobs = _log_softmax(logits)
    ranges = logprobs.tensor_split([logits.shape[-1] * index // 128 for index in range(1, 128)], -1)
    return (
        _entropy(logprobs),
        logprobs.topk(20).values,
        torch.stack([part.logsumexp(-1) for part in ranges], -1),
    )


def our_fingerprint(logits: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    taken = lc.fingerprint(logits, targets=targets)
    return taken.entropy, taken.top_logprobs, taken.range_logprobs


def our_kl(p: Tensor, q: Tensor) -> tuple[Tensor, ...]:
    return (lc.kl_divergence(p, q),)


def our_compare(p: Tensor, q: Tensor) -> tuple[Tensor, ...]:
    comparison = lc.compare(q, p, profile="bfloat16")
    assert comparison.passed
    return (comparison.kl,)


def _capped(job: Job, cap: Callable[[Tensor], Any]) -> Job:
    return lambda *inputs: job(*(cap(each) if each.is_floating_point() else each for each in inputs))


def _our_cap(logits: Tensor) -> lc.Logits:
    return lc.Logits(logits, softcap=30)


def _plain_cap(logits: Tensor) -> Tensor:
    return 30 * (logits.to(torch.promote_types(logits.dtype, torch.float32)) / 30).tanh()


def our_stats(logits: Tensor, targets: Tensor, top_k: int = 0) -> tuple[Tensor, ...]:
    stats = lc.token_stats(logits, targets, top_k=top_k)
    return tuple(each for each in (stats.logprob, stats.entropy, stats.top_logprobs) if each is not None)


our_top_k = partial(our_stats, top_k=20)

_ONE, _PAIR = ("logits", "targets"), ("logits", "noisy")

WORKLOADS = (
    Workload("stats", "logprob + entropy", _ONE, our_stats, plain_stats, passes=1),
    Workload("top", "the same + top-20", _ONE, our_top_k, plain_top_k, passes=1),
    Workload("kl", "KL", _PAIR, our_kl, plain_kl, passes=2),
    Workload(
        "backward",
        "entropy + backward",
        ("logits",),
        lambda logits: (lc.entropy(logits),),
        lambda logits: (_entropy(_log_softmax(logits)),),
        passes=3,
        has_backward=True,
    ),
    Workload("compare", "compare, passing", _PAIR, our_compare, plain_kl, 2, beside="kl"),
    Workload("fingerprint", "fingerprint", _ONE, our_fingerprint, plain_fingerprint, 1, beside="top"),
    Workload(
        "capped",
        "logprob + entropy, softcap",
        _ONE,
        _capped(our_stats, _our_cap),
        _capped(plain_stats, _plain_cap),
        1,
        beside="stats",
    ),
    Workload(
        "capped-kl",
        "KL, softcap",
        _PAIR,
        _capped(our_kl, _our_cap),
        _capped(plain_kl, _plain_cap),
        2,
        beside="kl",
    ),
    Workload("filtered-p", "KL, top-50 of p", ("top-50", "logits"), our_kl, plain_masked_kl, 2, beside="kl"),
    Workload("filtered-q", "KL, top-50 of q", ("logits", "top-50"), our_kl, plain_kl, 2, beside="kl"),
    Workload(
        "lowest-q",
        "KL, top-50 of q over finfo.min",
        ("logits", "top-50 over min"),
        our_kl,
        plain_kl,
        2,
        beside="kl",
    ),
    Workload("unrelated", "KL, unrelated sides", ("logits", "unrelated"), our_kl, plain_kl, 2, beside="kl"),
    Workload(
        "ascending", "top-20, ascending", ("ascending", "targets"), our_top_k, plain_top_k, 1, beside="top"
    ),
    Workload(
        "top-1024",
        "top-1024",
        _ONE,
        partial(our_stats, top_k=1024),
        partial(plain_top_k, top_k=1024),
        1,
        beside="top",
    ),
)
BY_KEY = {workload.key: workload for workload in WORKLOADS}
