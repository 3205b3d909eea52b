"""The loops that write a value for each of this process's columns: log-softmax and the gradients.

`needed` has a flag for each tensor of the sides, and the gradients returned are those that it asks for.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.native import operators
from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.sources import Tile, view_of
from logitcheck.ops.tiling import tiling_of
from logitcheck.ops.tracing import opaque_operator
from logitcheck.ops.transform import rows_of


def _piece_shapes(sides: Operands, _: Tensor, dtype: torch.dtype) -> list[Tensor]:
    (side,) = sides
    return [
        tensor.new_empty((*side.leading(), end - start), dtype=dtype)
        for tensor, (start, end) in zip(side.tensors, pairwise(side.edges()), strict=False)
    ]


@opaque_operator("Tensor records, ScalarType dtype", _piece_shapes)
def local_log_softmax(sides: Operands, records: Tensor, dtype: torch.dtype) -> list[Tensor]:
    pieces, edges, tiling = _piece_shapes(sides, records, dtype), sides[0].edges(), tiling_of(sides)
    for tile in tiling.tiles():
        out = view_of(pieces, edges, tile)
        operators.log_softmax_into.default(
            *tiling.sources[0].arguments(tile), rows_of(records, tile.block, out.device), out
        )
    return pieces


def _is_bare(side: Operand) -> bool:
    """One tensor without padding needs no tiles, and a few rows should not pay for them."""
    return side.is_one_tensor() and side.tensors[0].shape[-1] == side.vocab_size


def gradient_shapes(sides: Operands, needed: Sequence[bool], *_: Any) -> list[Tensor]:
    gradients = [
        tensor.new_empty(tensor.shape, dtype=torch.float32)
        if side.head_dtype is not None and index == 0
        else torch.empty_like(tensor)
        for side in sides
        for index, tensor in enumerate(side.tensors)
    ]
    return [gradient for gradient, is_needed in zip(gradients, needed, strict=True) if is_needed]


@opaque_operator(
    "bool[] needed, Tensor[] column_upstream, Tensor records, Tensor logsumexp_upstream, "
    "Tensor? entropy_upstream, Tensor? sorted_ids, Tensor? id_upstream",
    gradient_shapes,
)
def local_stats_gradients(
    sides: Operands, needed: Sequence[bool], column_upstream: Sequence[Tensor], *per_row: Tensor | None
) -> list[Tensor]:
    if _is_bare(sides[0]):
        (logits,), out = sides[0].tensors, torch.empty_like(sides[0].tensors[0])
        upstream = column_upstream[0] if column_upstream else None
        operators.stats_gradient_into.default(logits, *sides[0].transform, 0, *per_row, upstream, out)
        return [out]
    tiling = tiling_of(sides)
    (source,) = tiling.sources
    sink = source.sink(needed)
    for tile in tiling.tiles():
        out = sink.buffer(tile)
        operators.stats_gradient_into.default(
            *source.arguments(tile),
            tile.start,
            *[rows_of(values, tile.block, out.device) for values in per_row],
            view_of(column_upstream, sides[0].edges(), tile) if column_upstream else None,
            out,
        )
        sink.absorb(tile, out)
    return sink.finish()


@opaque_operator("bool[] needed, Tensor records, Tensor kl, Tensor upstream", gradient_shapes)
def local_kl_gradients(sides: Operands, needed: Sequence[bool], *per_row: Tensor) -> list[Tensor]:
    if _is_bare(sides[0]) and _is_bare(sides[1]):
        whole = [value for side in sides for value in (*side.tensors, *side.transform)]
        outs = [
            torch.empty_like(side.tensors[0]) if flag else None
            for side, flag in zip(sides, needed, strict=True)
        ]
        operators.kl_gradient_into.default(*whole, *per_row, *outs)
        return [out for out in outs if out is not None]

    def write(_: Tile, arguments: list[Any], rows: list[Any], outs: list[Any]) -> None:
        operators.kl_gradient_into.default(*arguments, *rows, *outs)

    return _pair_gradients(sides, needed, per_row, write)


@opaque_operator("bool[] needed, float? beta, Tensor records, Tensor sums, Tensor upstream", gradient_shapes)
def local_divergence_gradients(
    sides: Operands, needed: Sequence[bool], beta: float | None, *per_row: Tensor
) -> list[Tensor]:
    def write(_: Tile, arguments: list[Any], rows: list[Any], outs: list[Any]) -> None:
        operators.divergence_gradient_into.default(*arguments, *rows, beta, *outs)

    return _pair_gradients(sides, needed, per_row, write)


@opaque_operator(
    "bool[] needed, Tensor records, Tensor kl, Tensor upstream, "
    "Tensor p_logsumexp_upstream, Tensor p_entropy_upstream, Tensor? p_sorted_ids, Tensor? p_id_upstream, "
    "Tensor q_logsumexp_upstream, Tensor q_entropy_upstream, Tensor? q_sorted_ids, Tensor? q_id_upstream",
    gradient_shapes,
)
def local_pair_stats_gradients(sides: Operands, needed: Sequence[bool], *per_row: Any) -> list[Tensor]:
    def write(tile: Tile, arguments: list[Any], rows: list[Any], outs: list[Any]) -> None:
        operators.pair_stats_gradient_into.default(*arguments, tile.start, *rows, *outs)

    return _pair_gradients(sides, needed, per_row, write)


def _pair_gradients(
    sides: Operands, needed: Sequence[bool], per_row: Sequence[Tensor | None], write: Callable[..., None]
) -> list[Tensor]:
    tiling, count = tiling_of(sides), len(sides[0].tensors)
    sinks = [
        source.sink(flags) if any(flags) else None
        for source, flags in zip(tiling.sources, (needed[:count], needed[count:]), strict=True)
    ]
    for tile in tiling.tiles():
        arguments = [value for source in tiling.sources for value in source.arguments(tile)]
        outs = [None if sink is None else sink.buffer(tile) for sink in sinks]
        write(tile, arguments, [rows_of(values, tile.block, arguments[0].device) for values in per_row], outs)
        for sink, out in zip(sinks, outs, strict=True):
            if sink is not None and out is not None:
                sink.absorb(tile, out)
    return [gradient for sink in sinks if sink is not None for gradient in sink.finish()]
