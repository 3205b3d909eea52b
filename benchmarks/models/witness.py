"""A second opinion on an alarm, from plain calls of the models that share no code with `check_model`."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import logitcheck as lc
from logitcheck.errors import reason

from .tiny import VOCABULARY

# Of the logits' size, for the worst token: far beyond each dtype's rounding in two layers.
_REAL = {torch.float32: 3e-5, torch.float16: 2e-2, torch.bfloat16: 0.15}
_PADDING = 9


def witness(actual: Any, expected: Any, result: lc.ModelResult) -> str | None:
    """Words for what plain calls show on the failed probe's kind of input, if they show a difference."""
    (failed,) = (run for run in result.probes if run.status == "failed")
    padding = -_PADDING if "right" in failed.title else _PADDING if "padded" in failed.title else 0
    length = max(failed.tokens, 37) if failed.name == "long" or "across" in failed.title else 37
    ids = torch.randint(3, VOCABULARY - 8, (3, length), generator=torch.Generator().manual_seed(1))
    try:
        with torch.no_grad():
            ours, plain = _two_ways(actual, ids, failed.name, padding)
            theirs = plain if expected is None else _two_ways(expected, ids, failed.name, padding)[0]
    except Exception as error:
        crashed = any(cause.kind == "crash" for cause in result.causes)
        return f"a plain call raises {reason(error)}" if crashed else None
    gap = float(((ours.double() - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
    return None if gap <= _REAL[actual.dtype] else f"plain calls differ by {gap:.1e} of the logits' size"


def _two_ways(model: Any, ids: Tensor, probe: str, padding: int) -> tuple[Tensor, Tensor]:
    """The logits as the probe asks for them, and by a plainer call."""
    length = ids.shape[1]
    if probe == "packed":
        positions = torch.arange(length).remainder(length // 2 + 1)[None]
        packed = model(ids[:1], position_ids=positions, use_cache=False).logits[:, length // 2 + 1 :]
        return packed, _call(model, ids[:1, length // 2 + 1 :], None, use_cache=False).logits
    if probe == "reordered":
        cache, order = model(ids[:, :-1], use_cache=True).past_key_values, torch.tensor([2, 0, 1])
        cache.reorder_cache(order)
        last = model(ids[order, -1:], past_key_values=cache).logits
        return last, _call(model, ids[order], None, use_cache=False).logits[:, -1:]
    if padding < 0:
        kept = (torch.arange(length) < length + padding).long().expand_as(ids)
        padded = model(ids, attention_mask=kept, use_cache=False).logits[:, :padding]
        return padded, _call(model, ids[:, :padding], None, use_cache=False).logits
    mask = (torch.arange(length) >= padding).long().expand_as(ids) if padding else None
    whole = _call(model, ids, mask, use_cache=False).logits[:, padding:]
    if probe == "causal":
        return whole[:, : length // 2], _call(model, ids[:, : length // 2], None, use_cache=False).logits
    if probe == "batched":
        return whole, torch.cat([_call(model, row[None], None, use_cache=False).logits for row in ids])
    if probe == "padded":
        return whole, _call(
            model, ids[:, padding:], torch.ones_like(ids[:, padding:]), use_cache=False
        ).logits
    ends = {"decode": range(length - 6, length), "chunked": (13, 24), "long": (128, length - 18)}.get(probe)
    return torch.cat(list(_pieces(model, ids, mask, [*ends, length])), 1)[
        :, padding:
    ] if ends else whole, whole


def _call(model: Any, ids: Tensor, mask: Tensor | None, **arguments: Any) -> Any:
    if mask is not None:
        arguments["attention_mask"] = mask
        if "position_ids" in inspect.signature(model.forward).parameters:
            arguments["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    return model(ids.contiguous(), **arguments)


def _pieces(model: Any, ids: Tensor, mask: Tensor | None, ends: list[int]) -> Iterator[Tensor]:
    cache: dict[str, Any] = {}
    for start, end in zip([0, *ends], ends, strict=False):
        output = _call(
            model, ids[:, start:end], None if mask is None else mask[:, :end], use_cache=True, **cache
        )
        cache = {
            name: output[name] for name in ("past_key_values", "cache_params", "state") if name in output
        }
        yield output.logits
