"""What the checks ask of a side: logits, a fingerprint, or anything else that knows some logprobs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from logitcheck.formats.table import RowTable


@dataclass(frozen=True)
class Sketch(RowTable):
    """What is known of one distribution for each row, on the CPU. The leading axes are flattened."""

    top_ids: (
        Tensor  # likeliest first, perhaps with the target last; -1 is no entry, and has a logprob of -inf
    )
    top_logprobs: Tensor
    ceiling: Tensor  # the largest logprob that an id outside the list can have
    range_logprobs: Tensor  # the mass in each of `range_edges`' ranges; one range is the whole
    logsumexp: Tensor  # not finite for a broken row; 0 where a side has only logprobs
    entropy: Tensor | None = None
    target_logprobs: Tensor | None = None  # NaN where unknown
    probed: Tensor | None = None  # the logprobs at another sketch's top ids, if the side knows them all
    mass_error: Tensor | None = None  # how far the listed mass may be off, beyond float32's rounding
    left_out: Tensor | None = None  # how many entries of the list were lost


class Side(Protocol):
    """The checks learn all that they know of a side from these, and never ask for its class."""

    leading: torch.Size  # the shape of the rows
    vocab_size: int | None  # None for a bare list, which knows nothing of the raw logits either
    top_k: int | None  # how many tokens it lists for a row; None if it is whole
    dtype: torch.dtype  # the precision that it was computed in
    whole: Any  # every logit, as the operators take them; None if it holds only some
    tokens: Tensor | None  # the input id at each row, if it knows what the model saw
    targets: Tensor | None  # the only targets that it has logprobs for; None if it has all or none
    notes: Sequence[str]  # what reading it changed or left out, each to follow the side's name

    def sketch(self, top_k: int, targets: Tensor | None, like: Sketch | None = None) -> Sketch:
        """A whole side answers as asked, at the ranges and ids of `like`. Others give what they hold."""


def look_up(ids: Tensor, known_ids: Tensor, known_logprobs: Tensor) -> Tensor:
    """Row by row, the logprobs at `ids`, or NaN where they are not among `known_ids`."""
    ordered, order = known_ids.sort(dim=-1)
    slots = torch.searchsorted(ordered.contiguous(), ids.contiguous()).clamp(max=ordered.shape[-1] - 1)
    is_known = (ordered.gather(-1, slots) == ids) & (ids >= 0)
    return known_logprobs.gather(-1, order.gather(-1, slots)).where(is_known, math.nan)
