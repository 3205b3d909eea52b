"""Gradients. Forward keeps the inputs and a record a row; backward reads the logits once and writes once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.native import operators
from logitcheck.ops.reduction import Query, reduce_rows
from logitcheck.ops.sources import Side, Source, Tile, view_of
from logitcheck.ops.tiling import Tiling
from logitcheck.ops.transform import rows_of


def needs_gradient(side: Side) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in side.tensors)


class TokenStatsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Source, tiling: Tiling, ids: Tensor | None, k: int, rank: bool, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        records, *results = reduce_rows([Side(source, tensors)], tiling, Query(ids, k, rank))
        ctx.source, ctx.tiling = source, tiling
        ctx.save_for_backward(records, ids, results[-1] if k > 0 else None, *tensors)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        records, ids, top_ids, *tensors = ctx.saved_tensors
        named = [(ids, upstream[2])] if ids is not None else []
        if top_ids is not None:
            named.append((top_ids, upstream[-2]))
        sorted_ids, id_upstream = _sorted_by_id([(i, g) for i, g in named if g is not None])
        total = (
            records.new_zeros(records.shape[:-1], dtype=torch.float32) if upstream[0] is None else upstream[0]
        )
        if id_upstream is not None:
            total = total - id_upstream.sum(-1)
        entropy = None if upstream[1] is None else upstream[1].contiguous()
        per_row = (records, total.contiguous(), entropy, sorted_ids, id_upstream)
        side = Side(ctx.source, tuple(tensors))
        return (None,) * 5 + _stats_gradients(side, ctx.tiling, ctx.needs_input_grad[5:], per_row)


def write_log_softmax(side: Side, tiling: Tiling, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """The rows' records, and the result in as many pieces as the source has."""
    source = side.source
    records = reduce_rows([side], tiling, Query())[0]
    edges = source.result_edges()
    pieces = [
        side.tensors[i].new_empty((*source.leading, edges[i + 1] - edges[i]), dtype=dtype)
        for i in range(len(edges) - 1)
    ]
    for tile in tiling.tiles():
        out = view_of(pieces, edges, tile)
        operators.log_softmax_into.default(
            *_tile_arguments(side, tile), rows_of(records, tile.block, out.device), out
        )
    return records, pieces


class LogSoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Source, tiling: Tiling, dtype: torch.dtype, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        records, pieces = write_log_softmax(Side(source, tensors), tiling, dtype)
        ctx.source, ctx.tiling = source, tiling
        ctx.save_for_backward(records, *tensors)
        return tuple(pieces)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        records, *tensors = ctx.saved_tensors
        total = torch.stack([operators.row_sum.default(piece).to(records.device) for piece in upstream]).sum(
            0
        )
        if ctx.tiling.shard is not None:
            ctx.tiling.shard.sum_(total)
        per_row = (records, -total.float(), None, None, None)
        side = Side(ctx.source, tuple(tensors))
        return (None,) * 3 + _stats_gradients(side, ctx.tiling, ctx.needs_input_grad[3:], per_row, upstream)


class KlFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: Source, q: Source, tiling: Tiling, p_count: int, *tensors: Tensor) -> Tensor:
        sides = [Side(p, tensors[:p_count]), Side(q, tensors[p_count:])]
        records, kl = reduce_rows(sides, tiling, Query(stats=False))
        ctx.p, ctx.q, ctx.tiling, ctx.p_count = p, q, tiling, p_count
        # A copy, so that callers may mask the result in place.
        ctx.save_for_backward(records, kl.clone(), *tensors)
        return kl

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        records, kl, *tensors = ctx.saved_tensors
        parts = (slice(0, ctx.p_count), slice(ctx.p_count, len(tensors)))
        sides = [Side(ctx.p, tuple(tensors[parts[0]])), Side(ctx.q, tuple(tensors[parts[1]]))]
        needed = [ctx.needs_input_grad[4:][part] for part in parts]
        sinks = [
            sides[i].source.sink(sides[i].tensors, needed[i]) if any(needed[i]) else None for i in (0, 1)
        ]
        per_row = (records, kl, upstream.contiguous())
        for tile in ctx.tiling.tiles():
            arguments = (*_tile_arguments(sides[0], tile), *_tile_arguments(sides[1], tile))
            outs = [None if sink is None else sink.buffer(tile) for sink in sinks]
            rows = [rows_of(values, tile.block, arguments[0].device) for values in per_row]
            operators.kl_gradient_into.default(*arguments, *rows, *outs)
            for sink, out in zip(sinks, outs, strict=True):
                if sink is not None and out is not None:
                    sink.absorb(tile, out)
        gradients: list[Tensor | None] = [None] * 4
        for side, sink in zip(sides, sinks, strict=True):
            gradients += [None] * len(side.tensors) if sink is None else sink.finish()
        return tuple(gradients)


def _refuse_second_derivative() -> None:
    # once_differentiable would stay silent where the upstream gradient is a constant.
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            "logitcheck has no second derivatives, so create_graph=True cannot pass through it"
        )


def _tile_arguments(side: Side, tile: Tile) -> tuple[Any, ...]:
    logits = side.read(tile)
    return (logits, *side.source.transform.for_tile(tile.block, logits.device))


def _sorted_by_id(named: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor | None, Tensor | None]:
    """Joins lists of ids and their upstream gradients. Padding ids get none, whatever was sent."""
    if not named:
        return None, None
    ids, upstream = (
        named[0] if len(named) == 1 else (torch.cat(each, dim=-1) for each in zip(*named, strict=True))
    )
    if ids.shape[-1] > 1:
        ids, order = ids.sort(dim=-1, stable=True)
        upstream = upstream.gather(-1, order)
    return ids.contiguous(), torch.where(ids < 0, 0.0, upstream).contiguous()


def _stats_gradients(
    side: Side,
    tiling: Tiling,
    needed: Sequence[bool],
    per_row: Sequence[Tensor | None],
    column_upstream: Sequence[Tensor] = (),
) -> tuple[Tensor | None, ...]:
    sink = side.source.sink(side.tensors, needed)
    for tile in tiling.tiles():
        out = sink.buffer(tile)
        operators.stats_gradient_into.default(
            *_tile_arguments(side, tile),
            tile.start,
            *[rows_of(values, tile.block, out.device) for values in per_row],
            view_of(column_upstream, side.source.result_edges(), tile) if column_upstream else None,
            out,
        )
        sink.absorb(tile, out)
    return tuple(sink.finish())
