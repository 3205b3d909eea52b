"""Comparing rows of a llama.cpp base file, which stores every logprob below a cut-off as that cut-off.

Read as they stand, those logprobs add up to a false mass of some 1e-3, and as much false KL. Each is taken
here to be the nearest to the other side's that it could be, so the KL stays a lower bound.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from logitcheck import ops
from logitcheck.formats.llama_cpp import BaseRows
from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.logits.fingerprint import LogitsSide, as_side
from logitcheck.memory import release_freed_memory
from logitcheck.ops.quantized import QuantizedLogprobs

BYTES_A_LOGIT = 32  # that a base file's rows need at the most, while they are compared

# The file does not say what wrote it. llama.cpp keeps its attention cache in float16 whatever the weights.
_DTYPE = torch.float16
_LISTED = 256
_WINDOW_BYTES = 2**26


def in_windows(sides: Mapping[str, Any]) -> Iterator[tuple[slice, dict[str, Any]]]:
    """`comparable` for one sequence, cut so that a base file's rows stay within a bounded memory."""
    rows = sides["expected"].shape[0]
    widths = [side.shape[-1] for side in sides.values() if isinstance(side, BaseRows)]
    step = max(_WINDOW_BYTES // (BYTES_A_LOGIT * widths[0]), 1) if widths else rows
    for start in range(0, rows, step):
        window = slice(start, start + step)
        yield window, comparable({role: side[window] for role, side in sides.items()})
        release_freed_memory()


def comparable(sides: Mapping[str, Any]) -> dict[str, Any]:
    """The sides "expected", "actual" and perhaps "baseline", with a base file's rows made comparable."""
    stored = {role: side for role, side in sides.items() if isinstance(side, BaseRows)}
    if not stored:
        return dict(sides)
    others = {role: as_side(side) for role, side in sides.items() if role not in stored}
    if any(side.whole is None for side in others.values()):
        return {**sides, **{role: listed(rows) for role, rows in stored.items()}}
    clipped = {role: QuantizedLogprobs(*rows.read()) for role, rows in stored.items()}
    logprobs = {role: _logprobs(side.whole) for role, side in others.items()}
    if "actual" in clipped and "expected" in clipped:
        logprobs["actual"] = clipped["actual"].with_tail_spread()  # for the ids that both hide
    for role, other in (("expected", "actual"), ("actual", "expected"), ("baseline", "expected")):
        if role in clipped:
            logprobs[role] = clipped[role].nearest_to(logprobs[other])
    dtypes = dict.fromkeys(clipped, _DTYPE)
    if "baseline" in sides and "expected" in clipped:
        # Expected now has actual's tail. A baseline that paid for differing from that would excuse too much.
        logprobs["baseline"] = clipped["expected"].copy_unseen(logprobs["baseline"], logprobs["expected"])
        dtypes.setdefault("baseline", others["baseline"].dtype if "baseline" in others else _DTYPE)
    device = next((side.whole.device for side in others.values()), "cpu")
    return {**sides, **{role: _as_side(logprobs[role].to(device), dtype) for role, dtype in dtypes.items()}}


def listed(rows: BaseRows) -> TopLogprobs:
    """The likeliest tokens and the next one of the text, where those are above the cut-off."""
    known, targets = QuantizedLogprobs(*rows.read()).known(), rows.targets()
    top_logprobs, top_ids = known.topk(min(_LISTED, known.shape[-1]))
    values = known.gather(-1, targets[:, None])[:, 0]
    return TopLogprobs(
        top_ids.where(top_logprobs != -math.inf, -1),
        top_logprobs,
        targets=targets,
        target_logprobs=values.clamp(min=torch.finfo(values.dtype).min),  # a sentinel
        dtype=_DTYPE,
    )


def _logprobs(logits: ops.Logits) -> Tensor:
    shards = ops.log_softmax(logits)
    return (shards if isinstance(shards, Tensor) else torch.cat(shards, -1)).cpu()


def _as_side(logprobs: Tensor, dtype: torch.dtype) -> LogitsSide:
    return LogitsSide(ops.Logits(logprobs), logprobs.shape[:-1], logprobs.shape[-1], dtype, ())
