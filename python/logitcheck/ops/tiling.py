"""How one or two sides are cut into tiles that each can supply."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from logitcheck.ops.shards import VocabShard
from logitcheck.ops.sources import Source, Tile
from logitcheck.ops.transform import Block


class Tiling(NamedTuple):
    blocks: list[Block]
    ranges: list[tuple[int, int]]  # never empty: a rank without columns has one empty range
    shard: VocabShard | None

    def tiles(self) -> list[Tile]:
        """In column order."""
        return [Tile(block, start, end) for start, end in self.ranges for block in self.blocks]

    def is_one_tile(self) -> bool:
        return self.shard is None and len(self.ranges) == 1 and len(self.blocks) == 1


def tiling_of(sources: Sequence[Source], cuts: Sequence[int] = ()) -> Tiling:
    """A side that is not sharded contributes only the columns that this rank holds of one that is."""
    owner = sources[-1] if sources[0].shard is None else sources[0]
    edges = owner.edges
    if cuts or sources[0].edges != sources[-1].edges:
        wanted = {*cuts, *sources[0].edges, *sources[-1].edges}
        edges = sorted(edge for edge in wanted if edges[0] <= edge <= edges[-1])
    ranges = [(edges[i], edges[i + 1]) for i in range(len(edges) - 1) if edges[i] < edges[i + 1]]
    limits = [source.max_rows for source in sources if source.max_rows is not None]
    blocks = _row_blocks(owner.leading, min(limits)) if limits else [()]
    return Tiling(blocks, ranges or [(edges[0], edges[0])], owner.shard)


def _row_blocks(leading: tuple[int, ...], max_rows: int) -> list[Block]:
    """Basic indices, so that a block is a view whatever the strides."""
    if prod(leading) <= max_rows:
        return [()]
    axis = 0
    while prod(leading[axis + 1 :]) > max_rows:
        axis += 1
    step = max_rows // prod(leading[axis + 1 :])
    return [
        (*outer, slice(start, start + step))
        for outer in product(*(range(size) for size in leading[:axis]))
        for start in range(0, leading[axis], step)
    ]
