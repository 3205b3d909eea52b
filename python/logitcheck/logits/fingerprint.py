"""Logits as a side of a check, and taking their fingerprint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.formats.arrays import LOGIT_DTYPES
from logitcheck.formats.fingerprint import NOTES_KEY, Fingerprint, range_edges
from logitcheck.formats.side import Side, Sketch
from logitcheck.logits.inputs import (
    checked_dtype,
    checked_targets,
    checked_top_k,
    cpu_by_default,
    read_logits,
)
from logitcheck.ops.checking import stats_and_ranges

_MAX_RANGES = 128  # 512 of a token's 760 bytes
_MIN_RANGE_WIDTH = 8


@cpu_by_default()
def fingerprint(logits: Any, *, top_k: int = 20, targets: Any = None, dtype: Any = None) -> Fingerprint:
    """Reduce logits to a small summary, which stands in for them in `compare`.

    The logits are read once. Under a process group every rank must call this, and all get the same result.

    Args:
        logits: Logits `[..., V]`: a tensor, an array, shards, a `Logits` or a model's output.
        top_k: How many of each position's likeliest tokens to store.
        targets: The id that each position should predict, or a negative number for none. Their logprobs are
            stored too, and give a comparison its perplexities.
        dtype: The precision that the logits were computed in, if they came back in another.

    Returns:
        The fingerprint. It is on the CPU, has no gradient, and takes 760 bytes a token at `top_k=20`.

    Examples:
        >>> logits = 3 * torch.randn(32, 5000)
        >>> taken = lc.fingerprint(logits)
        >>> lc.compare(logits.bfloat16(), taken).passed, lc.compare(logits.flip(-1), taken).passed
        (True, False)
    """
    logits, notes = read_logits(logits)
    taken = _take(logits, checked_top_k(top_k), checked_targets(targets, logits.shape))[0]
    if notes:
        taken = replace(taken, metadata={NOTES_KEY: "; ".join(notes)})
    return taken if dtype is None else replace(taken, dtype=LOGIT_DTYPES[checked_dtype(dtype)])


@dataclass
class LogitsSide:
    whole: ops.Logits
    leading: torch.Size
    vocab_size: int | None
    dtype: torch.dtype
    notes: Sequence[str]
    top_k: int | None = None
    tokens: Tensor | None = None
    targets: Tensor | None = None

    def sketch(self, top_k: int, targets: Tensor | None, like: Sketch | None = None) -> Sketch:
        if like is None:
            return _take(self.whole, top_k, targets)[0].sketch(top_k, targets)
        width, ranges = like.top_ids.shape[-1], like.range_logprobs.shape[-1]
        taken, probed = _take(self.whole, width, targets, like.top_ids.reshape(*self.leading, width), ranges)
        return replace(taken.sketch(top_k, targets), probed=probed.reshape(-1, width))


def as_side(given: Any) -> Side:
    if hasattr(given, "sketch"):
        return given
    logits, notes = read_logits(given)
    return LogitsSide(logits, logits.shape[:-1], logits.shape[-1], logits.dtype, notes)


@torch.no_grad()
def _take(
    logits: ops.Logits, top_k: int, targets: Tensor | None, other_ids: Tensor | None = None, ranges: int = 0
) -> tuple[Fingerprint, Tensor]:
    """The fingerprint, and from the same read the logprobs at `other_ids`, which are `[..., m]`."""
    *rows, vocab_size = logits.shape
    ids = (torch.full(rows, -1) if targets is None else targets).unsqueeze(-1)
    if other_ids is not None:
        ids = torch.cat([ids, other_ids], dim=-1)
    ranges = ranges or min(_MAX_RANGES, max(vocab_size // _MIN_RANGE_WIDTH, 1))
    ids, top_k = ids.to(logits.device), min(top_k, vocab_size)
    if ranges <= _MAX_RANGES:
        stats, range_logprobs = stats_and_ranges(logits, ids, top_k, ranges)
    else:  # the format allows more than a scan can carry
        stats = ops.token_stats(logits, ids, top_k=top_k)
        range_logprobs = ops.range_logprobs(logits, range_edges(vocab_size, ranges))
    logsumexp, entropy, logprobs, top_logprobs, top_ids = (x.cpu() for x in stats if x is not None)
    result = Fingerprint(
        vocab_size=vocab_size,
        dtype=logits.dtype,
        logsumexp=logsumexp,
        entropy=entropy,
        top_ids=top_ids,
        top_logprobs=top_logprobs,
        range_logprobs=range_logprobs.cpu(),
        targets=None if targets is None else targets.clone(),
        target_logprobs=None if targets is None else logprobs[..., 0].clone(),
    )
    return result, logprobs[..., 1:]
