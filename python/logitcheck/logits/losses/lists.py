"""Logits against a list of logprobs: both become distributions over the listed tokens, and perhaps a tail."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.ops import Logits, TopK
from logitcheck.ops.arguments import checked_ids
from logitcheck.ops.collectives import can_raise_on
from logitcheck.ops.counted import CountedRows
from logitcheck.ops.listed import listed_logits

List = TopLogprobs | TopK

# float32 logprobs cannot tell a smaller tail from none, and none would make the reverse KL infinite.
_LEAST_TAIL = 1e-7
# Up to here a list's tail may be rounding, and is taken for that where the logits have no other token.
_ROUNDED_TAIL = 1e-5


def against_list(logits: Logits, given: List, tail: str, terms: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The sum of `terms(the logits' logprobs, the list's)`."""
    ids, logprobs = _entries(given, logits)
    if logits.mask is not None:
        rows = CountedRows(logits)
        return rows.spread(
            against_list(rows.of(logits), TopK(logprobs[rows.index], ids[rows.index]), tail, terms)
        )
    own, is_spoiled = listed_logits(logits.operand, ids)
    logprobs = logprobs.double().masked_fill(ids < 0, -math.inf)
    is_spoiled = is_spoiled | _has_repeats(ids) | own.isneginf().all(-1) | ~(logprobs < math.inf).all(-1)
    logprobs = logprobs.masked_fill(is_spoiled.unsqueeze(-1), 0)
    if tail == "bucket":
        rest = 1 - logprobs.exp().sum(-1, keepdim=True)
        is_complete = own[..., -1:].isneginf() & (rest < _ROUNDED_TAIL)
        logprobs = torch.cat(
            [logprobs, rest.clamp(min=_LEAST_TAIL).log().masked_fill(is_complete, -math.inf)], -1
        )
    else:
        own = own[..., :-1]
    # A row without entries says nothing. One whose listed tokens are all masked cannot be renormalised.
    is_blank = (ids < 0).all(-1)
    is_empty = own.isneginf().all(-1) | logprobs.isneginf().all(-1)
    both = (each.masked_fill(is_empty.unsqueeze(-1), 0).log_softmax(-1) for each in (own, logprobs))
    total = terms(*both).sum(-1)
    # Rounding may leave it below 0, where clamping would also stop the gradient.
    total = total - total.detach().clamp(max=0)
    return total.masked_fill(is_spoiled | (is_empty & ~is_blank), math.nan).float()


def _has_repeats(ids: Tensor) -> Tensor:
    """The rows whose mass would be counted twice, as when lists are padded with id 0."""
    ordered = ids.sort().values
    repeats = ((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any(-1)
    if can_raise_on(repeats) and repeats.any():
        raise ValueError("a row of the list holds an id twice; pad short lists with the id -1")
    return repeats


def _entries(given: List, logits: Logits) -> tuple[Tensor, Tensor]:
    """The ids and their logprobs on the logits' device. A target that the list lacks is added to it."""
    if isinstance(given, TopK):
        logprobs, ids = given
    else:
        ids, logprobs = given.ids, given.logprobs
        if given.targets is not None and given.target_logprobs is not None:
            targets = given.targets.unsqueeze(-1)
            is_added = given.target_known.unsqueeze(-1) & (ids != targets).all(-1, keepdim=True)
            ids = torch.cat([ids, targets.where(is_added, -1)], -1)
            logprobs = torch.cat([logprobs, given.target_logprobs.unsqueeze(-1)], -1)
    if ids.shape[:-1] != logits.shape[:-1] or logprobs.shape != ids.shape:
        raise ValueError(
            f"the list has shape {list(logprobs.shape)}, but logits of shape {list(logits.shape)} need one "
            "list of ids and logprobs for each row"
        )
    ids, logprobs = (each.to(logits.device, non_blocking=each.is_cpu) for each in (ids, logprobs))
    return checked_ids(ids, tuple(logits.shape[:-1]), logits.device)[0], logprobs
