"""A row as a few listed tokens and one more for all the others, from one read and one collective.

The others are summed by themselves. One minus the list's probability would be noise below 1e-6.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.autograd import _completed, _restore, _save, needs_gradient
from logitcheck.ops.collectives import is_transformed, outside_vocabulary
from logitcheck.ops.columnwise import _gradient_shapes
from logitcheck.ops.copies import put, take
from logitcheck.ops.func import transformed
from logitcheck.ops.native import describe, module, operators
from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.reduction import _scan_tiles, merged_records, stacked_records
from logitcheck.ops.results import Query
from logitcheck.ops.tangents import _over_ranks, _pulled, _tiles
from logitcheck.ops.tiling import scan_tiling, tiling_of
from logitcheck.ops.tracing import composite_operator, opaque_operator

_RECORD_WORDS = module.RECORD_WORDS

describe(
    "scan_unlisted",
    lambda *given: given[-1].new_empty((*given[-1].shape[:-1], _RECORD_WORDS + given[-1].shape[-1])),
)


def listed_logits(side: Operand, ids: Tensor) -> tuple[Tensor, Tensor]:
    """float64 `[..., m + 1]`: the transformed logits at distinct ids, then the logsumexp of the others.

    Negative ids give -inf. Second come the rows that hold NaN or +inf, in which every logit is given as 0.
    """
    is_outside = outside_vocabulary(ids, side.vocab_size).any(-1, keepdim=True)
    if is_transformed():
        picks, tail = transformed(lambda sides, i: differentiable_listed(sides, i), _tangents, [side], ids)
    else:
        picks, tail = differentiable_listed([side], ids)
    tail = tail.unsqueeze(-1)
    is_spoiled = is_outside | ~(tail < inf) | ~(picks < inf).all(-1, keepdim=True)
    # No NaN or infinity may meet a gradient of 0.
    is_masked = picks.isneginf()
    values, transform = picks.masked_fill(is_masked | is_spoiled, 0), side.transform
    if transform.softcap:
        values = transform.softcap * (values * (transform.scale / transform.softcap)).tanh()
    factor = transform.factor()
    values = values * (factor.unsqueeze(-1) if isinstance(factor, Tensor) else factor)
    logits = torch.cat([values.masked_fill(is_masked, -inf), tail], -1)
    return logits.masked_fill(is_spoiled, 0), is_spoiled.squeeze(-1)


@composite_operator("Tensor ids")
def differentiable_listed(sides: Operands, ids: Any) -> list[Tensor]:
    if needs_gradient(sides[0]):
        return list(_Listed.apply(sides, ids, *sides[0].tensors))
    return _split(sides, ids)[1:]


class _Listed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, ids: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        records, picks, tail = _split(sides, ids)
        _save(ctx, sides, records, ids)
        return picks, tail

    @staticmethod
    def backward(ctx: Any, of_picks: Tensor, of_tail: Tensor) -> tuple[Tensor | None, ...]:
        sides, needed, (records, ids) = _restore(ctx)
        per_row = records, of_tail.float().contiguous(), ids, of_picks
        return None, None, *_completed(sides, needed, local_listed_gradients(sides, needed, *per_row))


def _split(sides: Operands, ids: Tensor) -> list[Tensor]:
    """The record of the unlisted columns, the raw logits at the ids, and the former's logsumexp."""
    stacked = stacked_records(sides, local_listed_records(sides, ids)[0])
    records = merged_records(sides, stacked[..., :_RECORD_WORDS].contiguous(), Query())
    maxima, masses = records.view(torch.float64)[..., :2].unbind(-1)
    picks = stacked.view(torch.float64)[..., _RECORD_WORDS:].amax(0)
    return [records, picks, maxima * sides[0].transform.factor() + masses.log()]


def _record_shapes(sides: Operands, ids: Tensor) -> list[Tensor]:
    return [ids.new_empty((*ids.shape[:-1], _RECORD_WORDS + ids.shape[-1]))]


@opaque_operator("Tensor ids", _record_shapes)
def local_listed_records(sides: Operands, ids: Tensor) -> list[Tensor]:
    return [_scan_tiles(scan_tiling(sides), Query(ids, unlisted=True))]


@opaque_operator(
    "bool[] needed, Tensor records, Tensor of_tail, Tensor ids, Tensor of_picks", _gradient_shapes
)
def local_listed_gradients(sides: Operands, needed: Sequence[bool], *per_row: Tensor) -> list[Tensor]:
    """The kernel takes every column for an unlisted one, and the listed ones are then written over."""
    tiling = tiling_of(sides)
    (source,) = tiling.sources
    sink = source.sink(needed)
    for tile in tiling.tiles():
        if tile.start == tile.end:
            continue
        out = sink.buffer(tile)
        records, of_tail, ids, of_picks = (values[tile.block].to(out.device) for values in per_row)
        operators.stats_gradient_into.default(
            *source.arguments(tile), tile.start, records, of_tail, None, None, None, None, out
        )
        put(out, ids - tile.start, of_picks.to(out.dtype))
        sink.absorb(tile, out)
    return sink.finish()


def _tangents(sides: Operands, ids: Any, tangents: Sequence[Tensor]) -> list[Tensor]:
    records = _split(sides, ids)[0]
    totals = records.new_zeros((*ids.shape[:-1], ids.shape[-1] + 1), dtype=torch.float64)
    for tile, arguments, (tangent,) in _tiles(sides, tangents):
        columns = (ids[tile.block] - tile.start).to(tangent.device)
        found, shares = take(tangent, columns), _pulled(arguments, tile, records, logsumexp=1)
        put(shares, columns, torch.zeros_like(found))
        parts = [found.masked_fill(found.isneginf(), 0), shares.mul_(tangent).sum(-1, keepdim=True)]
        totals[tile.block] += torch.cat(parts, -1).to(totals)
    totals = _over_ranks(sides, totals)
    return [totals[..., :-1].clone(), totals[..., -1].clone()]
