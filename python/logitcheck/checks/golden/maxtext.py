"""What MaxText's checker computes beside the KL, and how it alters the logits before the KL."""

import math
from collections.abc import Callable, Iterator

import torch

from logitcheck.checks.golden.record_result import LogitGap, LogitGaps, TopToken, TopTokenOverlap, nan_first
from logitcheck.formats.fingerprint import Fingerprint
from logitcheck.ops import log_softmax, range_logprobs, topk_logprobs

_CHUNK_LOGITS = 2**22
_TABLE_SIZE = 10
_DIVISOR_FOR_ZERO = 1e-8


def row_chunks(positions: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK_LOGITS // width)
    return (slice(start, start + step) for start in range(0, positions, step))


def clip_probabilities(logits: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Logits whose softmax is that of `logits`, raised to at least `epsilon` and normalised again."""
    return log_softmax(logits).clamp_(min=math.log(epsilon))


def mass_beyond(logits: torch.Tensor, width: int, mask: torch.Tensor) -> float:
    """The most probability that a selected position has in the columns from `width` on."""
    return range_logprobs(logits, [0, width, logits.shape[-1]])[:, 1][mask].max().exp().item()


def logit_gaps(
    actual: torch.Tensor, golden: torch.Tensor, mask: torch.Tensor, atol: float | None, rtol: float
) -> LogitGaps:
    absolute: list[LogitGap] = []
    relative: list[LogitGap] = []
    outside = 0
    selected = mask.nonzero().flatten()
    for chunk in row_chunks(len(selected), golden.shape[-1]):
        positions = selected[chunk]
        ours, theirs = actual[positions].float(), golden[positions].float()
        # Equal infinities are no gap.
        gap = (ours - theirs).abs_().masked_fill_(ours == theirs, 0)
        scale = theirs.abs().nan_to_num_(posinf=1).masked_fill_(theirs == 0, _DIVISOR_FOR_ZERO)
        for found, sizes in ((absolute, gap), (relative, gap / scale)):
            at = divmod(int(sizes.argmax()), sizes.shape[-1])
            found.append(
                LogitGap(float(sizes[at]), int(positions[at[0]]), at[1], float(theirs[at]), float(ours[at]))
            )
        if atol is not None:
            outside += int(torch.isclose(ours, theirs, rtol=rtol, atol=atol).logical_not_().sum())
    return LogitGaps(_largest(absolute), _largest(relative), None if atol is None else outside)


def _largest(gaps: list[LogitGap]) -> LogitGap:
    return max(gaps, key=lambda gap: nan_first(gap.size))


def top_tokens(
    actual: torch.Tensor | Fingerprint,
    golden: torch.Tensor | Fingerprint,
    position: int,
    decode: Callable[[int], str] | None,
) -> TopTokenOverlap:
    sides = [_likeliest(side, position) for side in (golden, actual)]
    size = min(_TABLE_SIZE, *map(len, sides))
    theirs, ours = (
        [TopToken(token, decode(token) if decode else None, logit) for token, logit in side[:size]]
        for side in sides
    )
    overlap = len({token.id for token in ours} & {token.id for token in theirs})
    same_rank = sum(one.id == other.id for one, other in zip(ours, theirs, strict=True))
    return TopTokenOverlap(
        position, theirs, ours, overlap, overlap / (2 * size - overlap), 100 * same_rank / size
    )


def _likeliest(side: torch.Tensor | Fingerprint, position: int) -> list[tuple[int, float]]:
    """(id, raw logit), largest first."""
    if isinstance(side, Fingerprint):
        ids, logits = side.top_ids[position], side.top_logprobs[position] + side.logsumexp[position]
    else:
        ids = topk_logprobs(side[position], min(_TABLE_SIZE, side.shape[-1])).indices
        logits = side[position, ids]
    return list(zip(ids.tolist(), logits.tolist(), strict=True))
