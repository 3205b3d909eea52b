"""Taking a fingerprint of logits."""

from typing import Any

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.checks.inputs import checked_targets, checked_top_k
from logitcheck.formats.fingerprint import Fingerprint, range_edges

_MAX_RANGES = 128  # 512 of a token's 900 bytes
_MIN_RANGE_WIDTH = 8


def fingerprint(logits: Any, *, top_k: int = 20, targets: Any = None) -> Fingerprint:
    """Reduce logits to a `Fingerprint`, which stands in for them in `compare`.

    It is on the CPU, holds no gradient, and takes 760 bytes a token at `top_k=20`. Under a process group
    every rank must call this, and all get the same fingerprint.
    """
    logits = ops.as_logits(logits)
    targets = checked_targets(targets, logits.shape)
    return fingerprint_and_probe(logits, checked_top_k(top_k), targets)[0]


@torch.no_grad()
def fingerprint_and_probe(
    logits: ops.Logits, top_k: int, targets: Tensor | None, probe_ids: Tensor | None = None
) -> tuple[Fingerprint, Tensor]:
    """The fingerprint, and from the same read the logprobs at `probe_ids`, which are `[..., m]`."""
    *rows, vocab_size = logits.shape
    ids = (torch.full(rows, -1) if targets is None else targets).unsqueeze(-1)
    if probe_ids is not None:
        ids = torch.cat([ids, probe_ids], dim=-1)
    stats = ops.token_stats(logits, ids.to(logits.device), top_k=min(top_k, vocab_size))
    assert stats.logprob is not None
    assert stats.top_ids is not None
    assert stats.top_logprobs is not None
    logprobs = stats.logprob.cpu()
    ranges = min(_MAX_RANGES, max(vocab_size // _MIN_RANGE_WIDTH, 1))
    result = Fingerprint(
        vocab_size=vocab_size,
        dtype=logits.dtype,
        logsumexp=stats.logsumexp.cpu(),
        entropy=stats.entropy.cpu(),
        top_ids=stats.top_ids.cpu(),
        top_logprobs=stats.top_logprobs.cpu(),
        range_logprobs=ops.range_logprobs(logits, range_edges(vocab_size, ranges)).cpu(),
        targets=None if targets is None else targets.clone(),
        target_logprobs=None if targets is None else logprobs[..., 0].clone(),
    )
    return result, logprobs[..., 1:]
