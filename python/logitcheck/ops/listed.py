"""Logits against a list of logprobs, from one read and one collective.

kernels/common/lists.h has the formulas. The unlisted tokens are summed by themselves, because one minus the
listed probability would be noise below 1e-6.

Below, the list's logprobs are the second of two sides, so that they get derivatives as the logits do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.autograd import all_gradients, needs_gradient, restore, save
from logitcheck.ops.collectives import can_raise_on, is_transformed, outside_vocabulary
from logitcheck.ops.columnwise import gradient_shapes
from logitcheck.ops.copies import put
from logitcheck.ops.func import transformed
from logitcheck.ops.native import describe, module, operators
from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.reduction import merged_over_ranks, scan_tiles
from logitcheck.ops.results import Query
from logitcheck.ops.sources import Tile
from logitcheck.ops.tangents import summed_over_ranks, tangent_tiles
from logitcheck.ops.tiling import scan_tiling, tiling_of
from logitcheck.ops.tracing import composite_operator, opaque_operator
from logitcheck.ops.transform import Transform

_RECORD_WORDS = module.RECORD_WORDS


def _record_shape(*arguments: Any) -> Tensor:
    ids: Tensor = arguments[-1]
    return ids.new_empty((*ids.shape[:-1], _RECORD_WORDS + ids.shape[-1]))


def _result_shapes(*arguments: Any) -> list[Tensor]:
    ids = arguments[-5]
    shapes = (ids.shape[:-1], ids.shape[:-1], ids.shape, ids.shape)
    return [ids.new_empty(shape, dtype=torch.float32) for shape in shapes]


describe("scan_unlisted", _record_shape)
describe("list_divergence", _result_shapes)


def list_divergence_of(
    side: Operand, ids: Tensor, logprobs: Tensor, beta: float | None, list_is_p: bool, has_tail: bool
) -> Tensor:
    """KL(p || q) for a beta of 0, total variation for None, and otherwise Jensen-Shannon.

    Negative ids are padding. With `has_tail`, all the unlisted tokens together are one more outcome.
    """
    if can_raise_on(ids):  # elsewhere the kernels make such rows NaN
        outside_vocabulary(ids, side.vocab_size)
        ordered = ids.sort().values
        if ((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any():
            raise ValueError("a row of the list holds an id twice; pad short lists with the id -1")
    sides = [side, Operand((logprobs,), None, side.vocab_size, Transform(1.0, 0.0, 1.0, None), None)]
    if not is_transformed():
        return differentiable_list_divergence(sides, ids, beta, list_is_p, has_tail)[0]
    return transformed(
        lambda both, own: differentiable_list_divergence(both, own, beta, list_is_p, has_tail),
        lambda both, own, tangents: _tangents(both, own, tangents, (beta, list_is_p, has_tail)),
        sides,
        ids,
    )[0]


@composite_operator("Tensor ids, float? beta, bool list_is_p, bool has_tail")
def differentiable_list_divergence(sides: Operands, ids: Any, *formula: Any) -> list[Tensor]:
    logits, listed = sides
    if needs_gradient(logits) or needs_gradient(listed):
        return [_ListDivergence.apply(sides, ids, formula, *logits.tensors, *listed.tensors)]
    return _values_and_slopes(sides, ids, formula)[:1]


class _ListDivergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sides: Operands, ids: Tensor, formula: Any, *_: Tensor) -> Tensor:
        values, *slopes = _values_and_slopes(sides, ids, formula)
        save(ctx, sides, ids, *slopes)
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (side, _), (*needed, list_is_needed), (ids, by_tail, by_picks, by_logprobs, records) = restore(ctx)
        local = []
        if any(needed):
            per_row = records.contiguous(), by_tail * upstream, ids, by_picks * upstream.unsqueeze(-1)
            local = local_listed_gradients([side], needed, *per_row)
        of_list = by_logprobs * upstream.unsqueeze(-1) if list_is_needed else None
        return None, None, None, *all_gradients([side], needed, local), of_list


def _values_and_slopes(sides: Operands, ids: Tensor, formula: Any) -> list[Tensor]:
    """The values; their derivatives by the tail, the listed logits and the list; and the tail's records."""
    side, logprobs = sides[0], sides[1].tensors[0].double().contiguous()
    records = merged_over_ranks(side, local_listed_records([side], ids)[0], Query(ids))
    results = operators.list_divergence.default(
        records, *side.transform, side.vocab_size, ids, logprobs, *formula
    )
    return [*results, records[..., :_RECORD_WORDS]]


@opaque_operator("Tensor ids", lambda _, ids: [_record_shape(ids)])
def local_listed_records(sides: Operands, ids: Tensor) -> list[Tensor]:
    return [scan_tiles(scan_tiling(sides), Query(ids, unlisted=True))]


@opaque_operator(
    "bool[] needed, Tensor records, Tensor of_tail, Tensor ids, Tensor of_picks", gradient_shapes
)
def local_listed_gradients(sides: Operands, needed: Sequence[bool], *per_row: Tensor) -> list[Tensor]:
    tiling = tiling_of(sides)
    (source,) = tiling.sources
    sink = source.sink(needed)
    for tile in tiling.tiles():
        if tile.start < tile.end:
            sink.absorb(tile, _write_gradient(tile, source.arguments(tile), per_row, sink.buffer(tile)))
    return sink.finish()


def _write_gradient(tile: Tile, arguments: Sequence[Any], per_row: Sequence[Tensor], out: Tensor) -> Tensor:
    """The kernel takes every column for an unlisted one, and the listed ones are then written over."""
    records, of_tail, ids, of_picks = (values[tile.block].to(out.device) for values in per_row)
    operators.stats_gradient_into.default(
        *arguments, tile.start, records, of_tail.contiguous(), None, None, None, None, out
    )
    put(out, ids - tile.start, of_picks.to(out.dtype))
    return out


def _tangents(sides: Operands, ids: Any, tangents: Sequence[Tensor], formula: Any) -> list[Tensor]:
    values, by_tail, by_picks, by_logprobs, records = _values_and_slopes(sides, ids, formula)
    total, per_row = torch.zeros_like(values), (records.contiguous(), by_tail, ids, by_picks)
    for tile, arguments, (tangent,) in tangent_tiles(sides[:1], tangents[:-1]):
        gradient = _write_gradient(tile, arguments, per_row, torch.empty_like(tangent))
        total[tile.block] += gradient.mul_(tangent).sum(-1).to(total.device)
    return [summed_over_ranks(sides[:1], total) + (by_logprobs * tangents[-1].float()).sum(-1)]
