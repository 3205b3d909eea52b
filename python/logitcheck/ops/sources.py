"""Where the columns of logits come from, and where their gradients go.

The operators see tiles: a block of rows by a range of columns. A source makes them from a side's tensors.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from logitcheck.ops.operand import Operand
from logitcheck.ops.transform import Block


class Tile(NamedTuple):
    block: Block
    start: int  # ids, so global under sharding
    end: int


class GradientSink(Protocol):
    def buffer(self, tile: Tile) -> Tensor:
        """Where a kernel should write the gradient of a tile's logits."""

    def absorb(self, tile: Tile, gradient: Tensor) -> None:
        """Takes the buffer back, filled. Tiles arrive in column order."""

    def finish(self) -> list[Tensor]:
        """The gradients that were needed."""


class Source:
    """Logits that exist: one tensor, or several side by side. No tile may cross one of `edges`."""

    max_rows: int | None = None

    def __init__(self, side: Operand) -> None:
        self.operand = side
        self.edges = side.edges()

    def read(self, tile: Tile) -> Tensor:
        return view_of(self.operand.tensors, self.edges, tile)

    def arguments(self, tile: Tile) -> tuple[Any, ...]:
        """A tile's logits and their transform, as the operators take them."""
        logits = self.read(tile)
        return (logits, *self.operand.transform.for_tile(tile.block, logits.device))

    def read_rows(self, index: tuple[Tensor, ...]) -> list[Tensor]:
        """Some rows, picked by an index for each leading axis, as pieces in column order."""
        return [
            torch.atleast_2d(tensor)[..., : end - start][tuple(axis.to(tensor.device) for axis in index)]
            for tensor, (start, end) in zip(self.operand.tensors, pairwise(self.edges), strict=True)
        ]

    def sink(self, needed: Sequence[bool]) -> GradientSink:
        return _ShardSink(self, needed)


def view_of(pieces: Sequence[Tensor], edges: Sequence[int], tile: Tile) -> Tensor:
    """A tile of the tensors whose real columns lie between consecutive edges."""
    index = bisect_left(edges, tile.end, lo=1) - 1
    piece = pieces[index][tile.block] if tile.block else pieces[index]
    if tile.end - tile.start == piece.shape[-1]:
        return piece
    return piece.narrow(-1, tile.start - edges[index], tile.end - tile.start)


class _ShardSink:
    def __init__(self, source: Source, needed: Sequence[bool]) -> None:
        self._edges = source.edges
        self._needed = needed
        self._gradients = [torch.empty_like(tensor) for tensor in source.operand.tensors]
        for gradient, (start, end) in zip(self._gradients, pairwise(self._edges), strict=True):
            if end - start < gradient.shape[-1]:
                gradient[..., end - start :].zero_()

    def buffer(self, tile: Tile) -> Tensor:
        return view_of(self._gradients, self._edges, tile)

    def absorb(self, tile: Tile, gradient: Tensor) -> None:
        pass

    def finish(self) -> list[Tensor]:
        return [gradient for gradient, needed in zip(self._gradients, self._needed, strict=True) if needed]
