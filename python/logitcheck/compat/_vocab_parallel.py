"""Results over a process group for callers that know only where their own columns start.

The vocabulary's size travels with each call's one collective. Remembering it instead could hang: a rank
whose width had changed would ask the others, and they would not expect the question.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from logitcheck import ops
from logitcheck.ops.arguments import checked_ids, require_float_tensor
from logitcheck.ops.collectives import UNKNOWN_VOCAB_SIZE, Place, outside_vocabulary
from logitcheck.ops.filters import filtered, make_filter
from logitcheck.ops.functional import stats_of
from logitcheck.ops.logits import checked_head
from logitcheck.ops.operand import Operand
from logitcheck.ops.pairs import pair_stats_of
from logitcheck.ops.results import Query
from logitcheck.ops.transform import make_transform


def entropy(logits: Tensor, group: Any) -> Tensor:
    # Entropy names no token, so any offset will do.
    return stats_of(_side(logits, group, 0), Query(), False).entropy


def stats(
    logits: Tensor, ids: Tensor, group: Any, start: int, top_k: int | None = None, top_p: float | None = None
) -> ops.TokenStats:
    side = _side(logits, group, start)
    ids, one_a_row = checked_ids(ids, side.leading(), logits.device)
    side = filtered(side, make_filter(top_k, top_p, None, "transformers", UNKNOWN_VOCAB_SIZE))
    return stats_of(side, Query(ids), one_a_row)


def logprobs(logits: Tensor, ids: Tensor, group: Any, start: int, *top_k_and_p: Any) -> Tensor:
    return cast(Tensor, stats(logits, ids, group, start, *top_k_and_p).logprob)


def head_logprobs(hidden: Tensor, weight: Tensor, ids: Tensor, group: Any, start: int) -> Tensor:
    side = _side(hidden, group, start)._replace(
        tensors=(hidden, weight), head_dtype=checked_head((hidden, weight))
    )
    ids, one_a_row = checked_ids(ids, side.leading(), hidden.device)
    return cast(Tensor, stats_of(side, Query(ids), one_a_row).logprob)


def cross_entropy(p: Tensor, q: Tensor, group: Any) -> Tensor:
    both = pair_stats_of([_side(p, group, 0), _side(q, group, 0)], Query(), False)
    return both.p.entropy + both.kl


def raw_logits(logits: Tensor, ids: Tensor, place: Place | None, start: int) -> Tensor:
    """The float32 logits at ids `[..., m]`, and 0 at negative ids. Each gradient goes to the id's owner."""
    require_float_tensor("logits", logits)
    ids = checked_ids(ids, tuple(logits.shape[:-1]), logits.device)[0]
    width = logits.shape[-1]
    owned = (ids >= start) & (ids < start + width)
    columns = torch.where(owned, ids - start, 0)
    values = torch.where(owned, (logits if width else pad(logits, (0, 1))).gather(-1, columns).float(), 0.0)
    vocab_size: Tensor | int = start + width
    if place is not None:
        stacked, vocab_size = place.gather_with_vocab_size(values.detach().double().view(torch.int64), width)
        values = torch.where(owned, values, stacked.view(torch.float64).sum(0).float())
    return values.masked_fill(outside_vocabulary(ids, vocab_size), torch.nan)


@torch.no_grad()
def raw_top_k(logits: Tensor, k: int, place: Place) -> tuple[Tensor, Tensor]:
    """The k largest logits as float32, or all if there are fewer, and their ids. Ties go to the lowest id."""
    require_float_tensor("logits", logits)
    width = logits.shape[-1]
    values = logits.new_full((*logits.shape[:-1], k), -torch.inf, dtype=torch.float64)
    ids = torch.full_like(values, UNKNOWN_VOCAB_SIZE, dtype=torch.int64)
    if width:
        top = ops.token_stats(logits, top_k=min(k, width))
        assert top.top_ids is not None
        is_nan = top.logsumexp.isnan().unsqueeze(-1)
        values[..., :width] = logits.gather(-1, top.top_ids).masked_fill(is_nan, torch.nan)
        ids[..., :width] = top.top_ids + place.offset
    stacked, vocab_size = place.gather_with_vocab_size(torch.stack([values.view(torch.int64), ids]), width)
    words, ids = stacked.movedim(0, -2).flatten(-2)
    # By id first, so that a narrow shard's filler comes after a real -inf.
    ids, order = ids.sort()
    values, order = words.view(torch.float64).gather(-1, order).float().sort(descending=True, stable=True)
    # Reading the size waits for the GPU, so only a rank that cannot tell otherwise does it.
    if k > place.offset + width:
        k = min(k, int(vocab_size) or k)
    spoilt = values[..., :1].isnan() | (vocab_size == 0)
    return values[..., :k].masked_fill(spoilt, torch.nan), ids.gather(-1, order[..., :k])


def _side(logits: Tensor, group: Any, start: int) -> Operand:
    require_float_tensor("logits", logits)
    transform = make_transform(1.0, None, 1.0, logits)
    return Operand((logits,), None, UNKNOWN_VOCAB_SIZE, transform, Place.in_group(group, start))
