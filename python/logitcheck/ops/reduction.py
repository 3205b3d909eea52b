"""Scan, then merge: over tiles, shards in a list and ranks. The same code serves one side and a pair."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from logitcheck.ops.across import Across
from logitcheck.ops.agreement import with_checksums, without_checksums
from logitcheck.ops.collectives import UNKNOWN_VOCAB_SIZE, Place, outside_vocabulary
from logitcheck.ops.copies import DenseSource, take
from logitcheck.ops.native import module, operators, raise_typed, stored_words
from logitcheck.ops.operand import Operand, Operands, place_of
from logitcheck.ops.results import Query
from logitcheck.ops.sources import Tile
from logitcheck.ops.tiling import Tiling, scan_tiling, tiling_of
from logitcheck.ops.tracing import opaque_operator
from logitcheck.ops.transform import Block, above_floors, rows_of

_RECORD_WORDS = module.RECORD_WORDS
_SCANS = operators.scan.default, operators.scan_pair.default, operators.scan_ranges.default
_MERGES = operators.merge.default, operators.merge_pair.default, operators.merge_ranges.default

# Merging this many records at a time bounds the memory that a head's many slices take.
_RECORDS_HELD = 16


def reduce_rows(sides: Operands, query: Query, across: Across | None = None) -> list[Tensor]:
    """The records, a pair's KL, then what `Query.named` names. One collective, two with ranks."""
    try:
        if sides[0].is_one_tensor() and sides[-1].is_one_tensor() and not any(map(DenseSource.suits, sides)):
            return _scan_whole(sides, query)
        return _reduce_pieces(sides, query, across)
    except RuntimeError as error:
        raise_typed(error)


def _reduce_pieces(sides: Operands, query: Query, across: Across | None) -> list[Tensor]:
    # A rank counts above the target's logit, which another tile may hold.
    targets = None
    if query.rank and query.ids is not None:
        targets = pick(sides, [query.ids] * len(sides)).squeeze(-1)
    if query.ranges or across:  # only the checks ask for these, and they are never compiled
        records = scan_tiles(scan_tiling(sides), query, targets, across)
    else:
        (records,) = local_records(sides, targets, query.ids, query.k, query.rank, query.stats)
    place = place_of(sides)
    if place is None:
        stacked = records.unsqueeze(0)
    elif across:
        stacked = across.detach(_gather(sides, place, across.attach(records)))
    elif query.ids is None or sides[0].vocab_size < UNKNOWN_VOCAB_SIZE:
        stacked = _gather(sides, place, records)
    else:
        stacked, vocab_size = place.gather_with_vocab_size(records, sides[0].edges()[-1] - place.offset)
        ids = query.ids.masked_fill(outside_vocabulary(query.ids, vocab_size), UNKNOWN_VOCAB_SIZE)
        query = Query(ids, *query[1:])
    return _merge(sides, (), stacked, query, finish=True)


def _gather(sides: Operands, place: Place, words: Tensor) -> Tensor:
    return without_checksums(sides, place.gather(with_checksums(sides, words)), words.shape[-1])


def merged_over_ranks(side: Operand, local: Tensor, query: Query) -> Tensor:
    """From this process's stored record for each row, that of the whole vocabulary."""
    if side.place is None:
        return local
    return _merge([side], (), _gather([side], side.place, local), query, finish=False)[0]


def pick(sides: Operands, ids: list[Tensor]) -> Tensor:
    """Each side's raw logits at its ids, `[sides, ..., m]`; -inf for padding ids. One collective."""
    (picked,) = local_picks(sides, ids)
    place = place_of(sides)
    return picked if place is None else place.reduce(picked, "max")


def logprobs_of_picked(pair: Operands, index: int, records: Tensor, ids: Tensor, picked: Tensor) -> Tensor:
    """For one side of a pair, given the pair's records and what `pick` returned."""
    own = records[..., index * _RECORD_WORDS : (index + 1) * _RECORD_WORDS]
    stored = torch.cat([own, picked[index].double().view(torch.int64)], dim=-1)
    _, *stats = _merge([pair[index]], (), stored.unsqueeze(0), Query(ids), finish=True)
    return cast(Tensor, Query(ids).named(stats).logprob)


def _record_shapes(
    sides: Operands, _: Tensor | None, ids: Tensor | None, k: int, *flags: bool
) -> list[Tensor]:
    words = stored_words(len(sides), ids, k)
    return [sides[0].tensors[0].new_empty((*sides[0].leading(), words), dtype=torch.int64)]


@opaque_operator("Tensor? targets, Tensor? ids, SymInt k, bool rank, bool stats", _record_shapes)
def local_records(sides: Operands, targets: Tensor | None, *query: Any) -> list[Tensor]:
    """A stored record for each row, over this process's columns."""
    return [scan_tiles(scan_tiling(sides), Query(*query), targets)]


def _range_shapes(sides: Operands, edges: Sequence[int]) -> list[Tensor]:
    return [sides[0].tensors[0].new_empty((len(edges) - 1, *sides[0].leading(), 2), dtype=torch.float64)]


@opaque_operator("SymInt[] edges", _range_shapes)
def local_range_masses(sides: Operands, edges: Sequence[int]) -> list[Tensor]:
    """The max and the mass of this process's columns between consecutive edges, `[ranges, ..., 2]`."""
    tiling = tiling_of(sides, cuts=edges)
    records = [scan_tiles(tiling.within(low, high), Query())[..., :2] for low, high in pairwise(edges)]
    return [torch.stack(records).view(torch.float64)]


def _pick_shapes(sides: Operands, ids: Sequence[Tensor]) -> list[Tensor]:
    return [ids[0].new_empty((len(sides), *ids[0].shape), dtype=torch.float32)]


@opaque_operator("Tensor[] ids", _pick_shapes)
def local_picks(sides: Operands, ids: Sequence[Tensor]) -> list[Tensor]:
    """A head multiplies the very tiles that the scan does, so that both see the same rounding."""
    tiling = tiling_of(sides)
    if place_of(sides) is not None and ids[0].is_cpu:
        # Scanning no columns refuses bad ids ahead of the collective.
        scan_tiles(tiling.within(0, 0), Query(ids[0]))
    picked = _pick_shapes(sides, ids)[0].fill_(-torch.inf)
    for tile in tiling.tiles():
        if tile.start == tile.end:
            continue
        for index, source in enumerate(tiling.sources):
            logits, *_, floors = source.arguments(tile)
            columns = (ids[index][tile.block] - tile.start).to(logits.device)
            values = above_floors(take(logits, columns), floors)
            best = picked[index][tile.block]
            best.copy_(torch.maximum(best, values.to(best)))
    return [picked]


def _scan_whole(sides: Operands, query: Query) -> list[Tensor]:
    """The commonest call needs no tiles, and one row should not pay for them."""
    arguments: list[Any] = []
    for side in sides:
        arguments += [side.real_columns(), None, *side.transform]
    scan, last = _operator(_SCANS, sides, query)
    return scan(*arguments, 0, sides[0].vocab_size, query.ids, query.k, query.rank, *last, True)


def _operator(kinds: tuple[Any, ...], sides: Operands, query: Query) -> tuple[Any, tuple[int, ...]]:
    """The one for this query, and the argument that only it takes."""
    single, pair, with_ranges = kinds
    if len(sides) == 2:
        return pair, (query.stats,)
    return (with_ranges, (query.ranges,)) if query.ranges else (single, ())


def scan_tiles(
    tiling: Tiling, query: Query, targets: Tensor | None = None, across: Across | None = None
) -> Tensor:
    sides = [source.operand for source in tiling.sources]
    device = sides[0].tensors[0].device
    merged = []
    for block in tiling.blocks:
        held: list[Tensor] = []
        for index, (start, end) in enumerate(tiling.ranges):
            held.append(_scan(tiling, Tile(block, start, end), query, targets, across).to(device))
            if len(held) == _RECORDS_HELD or (index + 1 == len(tiling.ranges) and len(held) > 1):
                held = _merge(sides, block, torch.stack(held), query, finish=False)
        merged.append(held[0])
    if len(merged) == 1:
        return merged[0]
    return torch.cat([part.flatten(0, -2) for part in merged]).unflatten(0, sides[0].leading())


def _scan(tiling: Tiling, tile: Tile, query: Query, targets: Tensor | None, across: Across | None) -> Tensor:
    sides = [source.operand for source in tiling.sources]
    arguments: list[Any] = []
    for index, source in enumerate(tiling.sources):
        logits, *transform = source.arguments(tile)
        own_targets = None if targets is None else rows_of(targets[index], tile.block, logits.device)
        arguments += [logits, own_targets, *transform]
    scan, last = _operator(_SCANS, sides, query)
    asked = _query_arguments(sides, tile.block, logits.device, query)
    if query.unlisted:
        return cast(Tensor, operators.scan_unlisted.default(logits, *transform, tile.start, *asked[:2]))
    (records,) = scan(*arguments, tile.start, *asked, *last, False)
    if across:
        half = len(arguments) // 2
        across.note(tile, arguments[::half], arguments[half - 1 :: half], records)
    return records


def _merge(sides: Operands, block: Block, stacked: Tensor, query: Query, finish: bool) -> list[Tensor]:
    transforms = [value for side in sides for value in side.transform.for_tile(block, stacked.device)]
    merge, last = _operator(_MERGES, sides, query)
    return merge(stacked, *transforms, *_query_arguments(sides, block, stacked.device, query), *last, finish)


def _query_arguments(sides: Operands, block: Block, device: torch.device, query: Query) -> tuple[Any, ...]:
    return sides[0].vocab_size, rows_of(query.ids, block, device), query.k, query.rank
