"""A second opinion on an alarm, from plain calls of the models that share no code with `check_model`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import logitcheck as lc
from logitcheck.errors import reason

from .tiny import VOCABULARY, WINDOW

# Of the logits' size, for the worst token: far beyond each dtype's rounding in two layers.
_REAL = {torch.float32: 3e-5, torch.float16: 2e-2, torch.bfloat16: 0.15}
_PADDING = 9


def witness(actual: Any, expected: Any, result: lc.ModelResult, max_tokens: int) -> str | None:
    """Words for what plain calls show on the failed probe's kind of input, if they show a difference."""
    assert result.probe is not None
    length = {"long": min(299, max_tokens), "decode": WINDOW + 4}.get(result.probe, 37)
    ids = torch.randint(3, VOCABULARY - 8, (3, length), generator=torch.Generator().manual_seed(1))
    try:
        with torch.no_grad():
            ours, plain = _two_ways(actual, ids, result.probe)
            theirs = plain if expected is None else _two_ways(expected, ids, result.probe)[0]
    except Exception as error:
        crashed = any(cause.kind == "crash" for cause in result.causes)
        return f"a plain call raises {reason(error)}" if crashed else None
    gap = float(((ours.double() - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
    return None if gap <= _REAL[actual.dtype] else f"plain calls differ by {gap:.1e} of the logits' size"


def _two_ways(model: Any, ids: Tensor, probe: str) -> tuple[Tensor, Tensor]:
    """The logits as the probe asks for them, and by the plainest call."""
    length = ids.shape[1]
    if probe == "causal":
        return _logits(model, ids)[:, : length // 2], _logits(model, ids[:, : length // 2])
    if probe == "batched":
        return _logits(model, ids), torch.cat([_logits(model, row[None]) for row in ids])
    if probe == "padded":
        mask = (torch.arange(length) >= _PADDING).long().expand_as(ids)
        padded = _logits(model, ids, attention_mask=mask, position_ids=(mask.cumsum(-1) - 1).clamp(min=0))
        rest = ids[:, _PADDING:]
        return padded[:, _PADDING:], _logits(
            model, rest, position_ids=torch.arange(rest.shape[1]).repeat(3, 1)
        )
    ends = {"decode": range(length - 6, length), "chunked": (13, 24), "long": (128, length - 18)}.get(probe)
    whole = _logits(model, ids)
    return torch.cat(list(_pieces(model, ids, [*ends, length])), 1) if ends else whole, whole


def _logits(model: Any, ids: Tensor, **arguments: Any) -> Tensor:
    return model(ids, use_cache=False, **arguments).logits


def _pieces(model: Any, ids: Tensor, ends: list[int]) -> Iterator[Tensor]:
    cache: dict[str, Any] = {}
    for start, end in zip([0, *ends], ends, strict=False):
        output = model(ids[:, start:end].contiguous(), use_cache=True, **cache)
        cache = {
            name: output[name] for name in ("past_key_values", "cache_params", "state") if name in output
        }
        yield output.logits
