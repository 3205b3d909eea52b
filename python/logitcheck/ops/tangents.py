"""Forward mode. A row's tangent is its gradient, from the gradient kernels, times the logits' tangent.

`tangents` has one for each tensor of the sides. The results' follow the operators' order, without the ids.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.native import operators
from logitcheck.ops.operand import Operand, Operands, place_of
from logitcheck.ops.reduction import reduce_rows
from logitcheck.ops.results import Query
from logitcheck.ops.sources import Source, Tile, view_of
from logitcheck.ops.tiling import source_of, tiling_of
from logitcheck.ops.transform import rows_of

_TILE_ELEMENTS = 1 << 22


def stats_tangents(sides: Operands, tangents: Sequence[Tensor], query: Query) -> list[Tensor]:
    records, *results = reduce_rows(sides, query)
    lists = [ids for ids in (query.ids, query.named(results).top_ids) if ids is not None]
    ids = torch.cat([records[..., :0], *lists], -1)
    totals = records.new_zeros((*records.shape[:-1], 2 + ids.shape[-1]), dtype=torch.float32)
    for tile, arguments, (tangent,) in tangent_tiles(sides, tangents):
        columns = ids[tile.block].to(tangent.device) - tile.start
        inside = columns.clamp(0, tangent.shape[-1] - 1)
        parts = [
            _pulled(arguments, tile, records, logsumexp=1).mul_(tangent).sum(-1, keepdim=True),
            _pulled(arguments, tile, records, entropy=1).mul_(tangent).sum(-1, keepdim=True),
            _pulled(arguments, tile, records, tangent).gather(-1, inside).where(inside == columns, 0),
        ]
        totals[tile.block] += torch.cat(parts, -1).to(totals.device)
    totals = summed_over_ranks(sides, totals)
    logprobs = (totals[..., 2:] - totals[..., :1]).where(ids >= 0, 0)
    widths = [each.shape[-1] for each in lists]
    return [each.clone() for each in (totals[..., 0], totals[..., 1], *logprobs.split(widths, -1))]


def log_softmax_tangents(sides: Operands, tangents: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    (side,), records = sides, reduce_rows(sides, Query())[0]
    logsumexp = stats_tangents(sides, tangents, Query())[0].unsqueeze(-1)
    pieces = [
        tensor.new_empty((*side.leading(), end - start), dtype=dtype)
        for tensor, (start, end) in zip(side.tensors, pairwise(side.edges()), strict=False)
    ]
    for tile, arguments, (tangent,) in tangent_tiles(sides, tangents):
        shift = logsumexp[tile.block].to(tangent.device)
        view_of(pieces, side.edges(), tile).copy_(_pulled(arguments, tile, records, tangent).sub_(shift))
    return pieces


def tangent_tiles(
    sides: Operands, tangents: Sequence[Tensor]
) -> Iterator[tuple[Tile, list[Any], list[Tensor]]]:
    """Each tile, the operators' arguments for it, and each side's tangent of its logits in float32."""
    tiling = tiling_of(sides, max_rows=max(1, _TILE_ELEMENTS // max(1, *(t.shape[-1] for t in tangents))))
    rest = iter(tangents)
    terms = [_terms(side, [next(rest) for _ in side.tensors]) for side in sides]
    for tile in tiling.tiles():
        if tile.start < tile.end:
            arguments = [value for source in tiling.sources for value in source.arguments(tile)]
            read = [[source.read(tile).float() for source in sources] for sources in terms]
            yield tile, arguments, [sum(parts[1:], parts[0]).contiguous() for parts in read]


def _terms(side: Operand, tangents: Sequence[Tensor]) -> list[Source]:
    side = side.with_floors(None)._replace(support=None)
    if side.head_dtype is None:
        return [source_of(side._replace(tensors=tuple(tangents)))]
    products = (tangents[0], side.tensors[1]), (side.tensors[0], *tangents[1:])
    return [source_of(side._replace(tensors=tensors, head_dtype=torch.float32)) for tensors in products]


def _pulled(
    arguments: list[Any],
    tile: Tile,
    records: Tensor,
    columns: Tensor | None = None,
    logsumexp: int = 0,
    entropy: int = 0,
) -> Tensor:
    """The gradient of one result, or what the transform makes of a tangent in `columns`."""
    out = arguments[0].new_empty(arguments[0].shape, dtype=torch.float32)
    upstream = [out.new_full(out.shape[:-1], value) for value in (logsumexp, entropy)]
    rows = rows_of(records, tile.block, out.device)
    operators.stats_gradient_into.default(*arguments, tile.start, rows, *upstream, None, None, columns, out)
    return out


def summed_over_ranks(sides: Operands, local: Tensor) -> Tensor:
    place = place_of(sides)
    return local if place is None else place.reduce(local, "sum")
