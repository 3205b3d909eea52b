"""From a list of logprobs, as users give it, to the tensors that the operator takes."""

import torch
from torch import Tensor

from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.ops import Logits, TopK
from logitcheck.ops.arguments import checked_ids, sent_to
from logitcheck.ops.counted import CountedRows
from logitcheck.ops.listed import list_divergence_of


def against_list(
    logits: Logits, given: TopLogprobs | TopK, beta: float | None, list_is_p: bool, has_tail: bool
) -> Tensor:
    ids, logprobs = _entries(given, logits)
    if logits.mask is None:
        return list_divergence_of(logits.operand, ids, logprobs, beta, list_is_p, has_tail)
    rows = CountedRows(logits)
    counted = TopK(logprobs[rows.index], ids[rows.index])
    return rows.spread(against_list(rows.of(logits), counted, beta, list_is_p, has_tail))


def _entries(given: TopLogprobs | TopK, logits: Logits) -> tuple[Tensor, Tensor]:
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
    ids, logprobs = (sent_to(each, logits.device) for each in (ids, logprobs))
    return checked_ids(ids, tuple(logits.shape[:-1]), logits.device)[0], logprobs
