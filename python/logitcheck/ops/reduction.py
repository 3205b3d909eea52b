"""Scan, then merge: over tiles, shards in a list and ranks. The same code serves one side and a pair."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.ops.native import module, operators
from logitcheck.ops.sources import Side, Tile
from logitcheck.ops.tiling import Tiling
from logitcheck.ops.transform import Block, rows_of

_RECORD_WORDS = module.RECORD_WORDS

# Merging this many records at a time bounds the memory that a head's many slices take.
_RECORDS_HELD = 16


class Query(NamedTuple):
    ids: Tensor | None = None  # int64 [..., m]
    k: int = 0
    rank: bool = False
    stats: bool = True  # False asks a pair for its KL alone


def reduce_rows(sides: Sequence[Side], tiling: Tiling, query: Query) -> list[Tensor]:
    """The rows' records, then their results in the operators' order. One collective, two with ranks."""
    if tiling.is_one_tile():
        return _scan(sides, tiling.tiles()[0], query, [None] * len(sides), finish=True)
    # A rank counts above the target's logit, which another tile may hold.
    targets: Sequence[Tensor | None] = [None] * len(sides)
    if query.rank and query.ids is not None:
        targets = [picked.squeeze(-1) for picked in pick(sides, tiling, [query.ids] * len(sides))]
    records = local_records(sides, tiling, query, targets)
    stacked = records.unsqueeze(0) if tiling.shard is None else tiling.shard.gather(records)
    return _merge(sides, (), stacked, query, finish=True)


def local_records(
    sides: Sequence[Side], tiling: Tiling, query: Query, targets: Sequence[Tensor | None]
) -> Tensor:
    """A stored record for each row, over the tiling's columns."""
    device = sides[0].tensors[0].device
    merged = []
    for block in tiling.blocks:
        held: list[Tensor] = []
        for index, (start, end) in enumerate(tiling.ranges):
            held.append(_scan(sides, Tile(block, start, end), query, targets, finish=False)[0].to(device))
            if len(held) == _RECORDS_HELD or (index + 1 == len(tiling.ranges) and len(held) > 1):
                held = _merge(sides, block, torch.stack(held), query, finish=False)
        merged.append(held[0])
    if len(merged) == 1:
        return merged[0]
    return torch.cat([part.flatten(0, -2) for part in merged]).unflatten(0, sides[0].source.leading)


def pick(sides: Sequence[Side], tiling: Tiling, ids: Sequence[Tensor]) -> Tensor:
    """Each side's raw logits at its ids, `[sides, ..., m]`; -inf for ids outside the vocabulary.

    A head multiplies the very tiles that the scan does, so that both see the same rounding.
    """
    picked = torch.full((len(sides), *ids[0].shape), -torch.inf, dtype=torch.float32, device=ids[0].device)
    for tile in tiling.tiles():
        if tile.start == tile.end:
            continue
        for index, side in enumerate(sides):
            logits = side.read(tile)
            columns = (ids[index][tile.block] - tile.start).to(logits.device)
            inside = columns.clamp(0, logits.shape[-1] - 1)
            values = torch.where(inside == columns, logits.gather(-1, inside), -torch.inf)
            best = picked[index][tile.block]
            best.copy_(torch.maximum(best, values.to(best)))
    if tiling.shard is not None:
        tiling.shard.max_(picked)
    return picked


def logprobs_of_picked(side: Side, records: Tensor, ids: Tensor, picked: Tensor) -> Tensor:
    stored = torch.cat([records, picked.double().view(torch.int64)], dim=-1)
    return _merge([side], (), stored.unsqueeze(0), Query(ids), finish=True)[-1]


def side_records(pair_records: Tensor, index: int) -> Tensor:
    return pair_records[..., index * _RECORD_WORDS : (index + 1) * _RECORD_WORDS]


def _scan(
    sides: Sequence[Side], tile: Tile, query: Query, targets: Sequence[Tensor | None], finish: bool
) -> list[Tensor]:
    arguments: list[Any] = []
    for index, side in enumerate(sides):
        logits = side.read(tile)
        device = logits.device
        arguments += [logits, rows_of(targets[index], tile.block, device)]
        arguments += side.source.transform.for_tile(tile.block, device)
    scan = operators.scan.default if len(sides) == 1 else operators.scan_pair.default
    return scan(*arguments, tile.start, *_query_arguments(sides, tile.block, device, query), finish)


def _merge(sides: Sequence[Side], block: Block, stacked: Tensor, query: Query, finish: bool) -> list[Tensor]:
    transforms = [value for side in sides for value in side.source.transform.for_tile(block, stacked.device)]
    merge = operators.merge.default if len(sides) == 1 else operators.merge_pair.default
    return merge(stacked, *transforms, *_query_arguments(sides, block, stacked.device, query), finish)


def _query_arguments(
    sides: Sequence[Side], block: Block, device: torch.device, query: Query
) -> tuple[Any, ...]:
    common = (sides[0].source.vocab_size, rows_of(query.ids, block, device), query.k, query.rank)
    return common if len(sides) == 1 else (*common, query.stats)
