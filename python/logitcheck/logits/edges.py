"""Two sides that went through the same top-k or top-p, whose edge noise has moved.

A token just inside the filter on one side may be just outside on the other, and the KL is then infinite. Such
a row is compared on the tokens that both keep. Noise moves an edge both ways, and another filter only one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.logits.rows import Edges
from logitcheck.ops.comparing import NO_MASS

MASKED = -5000.0  # a logprob below this comes from a mask
_LEAST_KL = 1e-6
_ROWS_FOR_A_K, _STANDARD_ERRORS = 8, 3.0
# These are multiples of a row's noise, the most by which a kept token's logit has moved.
_MOVED_MASS = 0.5  # the mass that crosses the edge, beside the last token
_LAST_MASS = 1000.0  # of that token: noise has a chance to move the edge past it
_SPAN = 4.0  # between the logits that cross, beyond 1


class EdgeSearch(NamedTuple):
    """How to look for moved edges."""

    dtype: torch.dtype  # of the less precise side
    is_filtered: bool  # earlier rows had a moved edge, so any row may have one


class Shared(NamedTuple):
    """`expected` and `actual` without the tokens that only one of them keeps."""

    edges: Edges
    expected: Tensor
    actual: Tensor


def may_have_moved(kl: Tensor, gap: Tensor) -> Tensor:
    """Noise gives a KL far below the gap's square. A dropped token gives more, or a huge gap."""
    return (gap > -NO_MASS / 2) | (kl > gap.square().clamp(min=_LEAST_KL))


def shared_tokens(
    expected: Tensor, actual: Tensor, dtype: torch.dtype, is_partial: Tensor | bool = False
) -> Shared:
    """Of logits `[rows, columns]`, at the precision `dtype`. Where a row `is_partial`, more may be kept."""
    logits = torch.stack([expected, actual])
    logprobs = logits.log_softmax(-1)
    kept = logprobs > MASKED
    shared = kept.all(0)
    extra = kept & ~shared

    def lowest(chosen: Tensor) -> Tensor:
        return logits.where(chosen, math.inf).amin(-1)

    change = (actual - expected).where(shared, math.nan)
    moved = (change - change.nanmean(-1, keepdim=True)).abs().nan_to_num(0).amax(-1)
    size = logits.abs().where(kept, 0).amax((0, -1)).clamp(min=1)
    noise = moved.maximum(size * torch.finfo(dtype).eps / 2)

    last, highest_extra = lowest(kept), logits.where(extra, -math.inf).amax(-1)
    is_last = kept & (logits == last[..., None])
    mass = logprobs.exp().where(extra, 0)
    # Near ties may change places with the last token, or with one that the other side keeps instead.
    lost = mass.where(logits > (last + 2 * noise)[..., None], 0).sum(-1) - mass.sum(-1).flip(0)
    is_near = (
        (highest_extra <= lowest(shared) + 2 * noise)
        & (highest_extra <= last + 1 + _SPAN * noise)
        & (lost <= _MOVED_MASS * noise)
        & (mass.sum(-1) <= _LAST_MASS * noise)
    )
    is_moved = (is_near & ~kept.all(-1)).all(0) & shared.any(-1) & (extra.any((0, -1)) | is_partial)
    most = kept.sum(-1)
    counts = torch.stack([most + 1 - is_last.sum(-1), most], -1).transpose(0, 1).int()
    return Shared(Edges(is_moved, counts, torch.zeros_like(is_moved)), *logits.where(shared, -math.inf))


def no_edges(rows: int) -> Edges:
    nothing = torch.zeros(rows, dtype=torch.bool)
    return Edges(nothing, torch.zeros(rows, 2, 2, dtype=torch.int32), nothing.clone())


def edge_bias(edges: Edges) -> tuple[float, float]:
    """The share of the rows in which one side keeps more tokens: as seen, and less what chance may give.

    Some samplers keep all the ties at their threshold and others do not, so ties count for neither side.
    """
    counts = edges.counts[edges.is_moved & ~edges.is_unsure]
    least, most = counts.unbind(-1)
    excess = (least - most.flip(-1)).sign()
    if len(counts) >= _ROWS_FOR_A_K and ((least.amax(0) <= most.amin(0)) & (most.amin(0) > 1)).all():
        # Both sides are top-k, and no noise changes a k.
        return (float((excess > 0).any()),) * 2
    seen = float(excess.sum(0).max().clamp(min=0))
    beyond_chance = max(seen - _STANDARD_ERRORS * math.sqrt(len(counts)), 0)
    return seen / len(edges.counts), beyond_chance / len(edges.counts)
