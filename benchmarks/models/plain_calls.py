"""A fixed, wide set of inputs, run by plain calls that share no code with `check_model`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .tiny import VOCABULARY

CONTEXT, END_OF_TEXT = 512, 2

_ALL_IDS = torch.randperm(CONTEXT, generator=torch.Generator().manual_seed(5))[None] % VOCABULARY
_IDS = _ALL_IDS[0, :240].view(4, 60)
_MASK = (torch.arange(60) < torch.tensor([[60], [55], [31], [12]])).long()


def plain_results(model: Any) -> dict[str, Tensor]:
    """Logits, losses and gradients, by name."""
    with torch.no_grad():
        found = dict(_logits(model.eval()))
    for mode in (False, True):
        found |= {f"{name}, training={mode}": one for name, one in _step(model.train(mode))}
    return {name: one.detach().double() for name, one in found.items()}


def _logits(model: Any) -> Iterator[tuple[str, Tensor]]:
    whole = model(_ALL_IDS, use_cache=False).logits[0]
    yield from (("whole context", whole), ("far end", whole[-8:]))
    for token in (END_OF_TEXT, VOCABULARY - 1):
        yield f"id {token}", whole[_ALL_IDS[0] == token]
    for turn in range(2):
        yield f"batch {turn}", model(_IDS.roll(turn, 0), use_cache=False).logits
    left = _MASK.flip(1)
    positions = (left.cumsum(-1) - 1).clamp(min=0)
    yield "left", model(_IDS, attention_mask=left, position_ids=positions, use_cache=False).logits[left > 0]
    yield "packed", model(_IDS[:1], position_ids=torch.arange(60)[None] % 25, use_cache=False).logits
    cache = model(_IDS[:, :52], use_cache=True).past_key_values
    yield "chunk", model(_IDS[:, 52:59], past_key_values=cache).logits
    yield "decode", model(_IDS[:, 59:], past_key_values=cache).logits


def _step(model: Any) -> Iterator[tuple[str, Tensor]]:
    labels = _IDS.masked_fill((_MASK == 0) | (torch.arange(60) < torch.tensor([[0], [20], [9], [3]])), -100)
    model.zero_grad()
    output = model(_IDS, attention_mask=_MASK, labels=labels, use_cache=False)
    (output.loss / 4).backward()
    yield from (("right", output.logits[_MASK > 0]), ("loss", output.loss))
    for name, weight in model.named_parameters():
        yield f"gradient of {name}", torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()
