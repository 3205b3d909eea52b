"""How one or two sides are cut into tiles that each can supply."""

from collections.abc import Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from logitcheck.ops.copies import DenseSource, JoinedSource, SupportSource
from logitcheck.ops.head import HeadSource
from logitcheck.ops.operand import Operand, Operands
from logitcheck.ops.sources import Source, Tile
from logitcheck.ops.transform import Block


class Tiling(NamedTuple):
    sources: list[Source]
    blocks: list[Block]
    ranges: list[tuple[int, int]]  # never empty: a rank without columns has one empty range

    def tiles(self) -> list[Tile]:
        """In column order."""
        return [Tile(block, start, end) for start, end in self.ranges for block in self.blocks]

    def within(self, low: int, high: int) -> "Tiling":
        ranges = [(start, end) for start, end in self.ranges if low <= start and end <= high]
        return Tiling(self.sources, self.blocks, ranges or [(self.ranges[0][0], self.ranges[0][0])])


def source_of(side: Operand) -> Source:
    source = Source(side) if side.head_dtype is None else HeadSource(side, side.head_dtype)
    return source if side.support is None else SupportSource(source)


def scan_tiling(sides: Operands) -> Tiling:
    """For a pass that only reads."""
    kinds = (
        next((kind for kind in (JoinedSource, DenseSource) if kind.suits(side)), source_of) for side in sides
    )
    return tiling_from([kind(side) for kind, side in zip(kinds, sides, strict=True)])


def tiling_of(sides: Operands, cuts: Sequence[int] = (), max_rows: int | None = None) -> Tiling:
    return tiling_from([source_of(side) for side in sides], cuts, max_rows)


def tiling_from(sources: list[Source], cuts: Sequence[int] = (), max_rows: int | None = None) -> Tiling:
    """A side that is not sharded contributes only the columns that this rank holds of one that is."""
    sides = [source.operand for source in sources]
    held = sources[-1 if sides[0].place is None else 0].edges
    edges = sorted(
        edge for edge in {*cuts, *sources[0].edges, *sources[-1].edges} if held[0] <= edge <= held[-1]
    )
    # A head's slices bound a tile already, and it must multiply the same rows together in every pass.
    limits = [source.max_rows for source in sources if source.operand.head_dtype and source.max_rows]
    limits = limits or [rows for rows in (max_rows, sources[0].max_rows, sources[-1].max_rows) if rows]
    blocks: list[Block] = row_blocks(sides[0].leading(), min(limits)) if limits else [()]
    return Tiling(sources, blocks, list(pairwise(edges)) or [(held[0], held[0])])


def row_blocks(leading: tuple[int, ...], max_rows: int) -> list[Block]:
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
