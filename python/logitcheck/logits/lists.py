"""Cutting a side down to a list of top tokens, so that it knows no more than another side does."""

import math
from typing import Any

import torch
from torch import Tensor

from logitcheck.formats.side import Side, look_up
from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.logits.fingerprint import as_side

_UNKNOWN = torch.finfo(torch.float32).min  # a sentinel


def equally_short(sides: list[Side], targets: Tensor | None) -> list[Side]:
    """The sides as lists of one length, so that the bounds on them can be held against each other."""
    top_k = min(side.top_k for side in sides if side.top_k is not None)
    return [
        side if (side.vocab_size, side.top_k) == (None, top_k) else as_side(as_list(side, top_k, targets))
        for side in sides
    ]


def as_list(given: Any, top_k: int, targets: Tensor | None) -> TopLogprobs:
    """The side's `top_k` likeliest tokens, and the `targets` where it knows them."""
    side = as_side(given)
    sketch = side.sketch(max(top_k, 1), targets)
    is_broken = ~sketch.logsumexp.isfinite()
    ids = sketch.top_ids[:, :top_k]
    logprobs = sketch.top_logprobs[:, :top_k].masked_fill(is_broken[:, None], math.nan)
    values = None
    if targets is not None:
        values = sketch.target_logprobs
        if values is None:
            values = look_up(targets.reshape(-1, 1), sketch.top_ids, sketch.top_logprobs)[:, 0]
        values = (
            values.where(~values.isnan(), _UNKNOWN).masked_fill(is_broken, math.nan).reshape(side.leading)
        )
    shape = (*side.leading, ids.shape[-1])
    return TopLogprobs(
        ids.reshape(shape), logprobs.reshape(shape), targets=targets, target_logprobs=values, dtype=side.dtype
    )
