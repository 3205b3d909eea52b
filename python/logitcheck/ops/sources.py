"""Where the columns of logits come from, and where their gradients go.

The operators see tiles: a block of rows by a range of columns. A source makes tiles from its tensors,
which it never keeps, so that autograd alone decides how long they live.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from logitcheck.ops.shards import VocabShard
from logitcheck.ops.transform import Block, Transform


class Tile(NamedTuple):
    block: Block
    start: int  # ids, so global under sharding
    end: int


class GradientSink(Protocol):
    def buffer(self, tile: Tile) -> Tensor:
        """Where a kernel should write the gradient of a tile's logits."""

    def absorb(self, tile: Tile, gradient: Tensor) -> None:
        """Takes the buffer back, filled. Tiles arrive in column order."""

    def finish(self) -> list[Tensor | None]:
        """The gradient of each of the source's tensors."""


class Source:
    """This process's columns. `edges` cuts them into the widest tiles possible; padding is left out."""

    max_rows: int | None = None

    def __init__(
        self,
        leading: tuple[int, ...],
        widths: Sequence[int],
        vocab_size: int,
        transform: Transform,
        shard: VocabShard | None,
    ) -> None:
        self.leading = leading
        self.vocab_size = vocab_size
        self.transform = transform
        self.shard = shard
        self.offset = 0 if shard is None else shard.offset
        edge = self.offset
        self.edges = [min(edge, vocab_size)]
        for width in widths:
            edge += width
            self.edges.append(min(edge, vocab_size))

    def read(self, tensors: Sequence[Tensor], tile: Tile) -> Tensor:
        raise NotImplementedError

    def read_rows(self, tensors: Sequence[Tensor], index: tuple[Tensor, ...]) -> list[Tensor]:
        """Some rows, picked by an index for each leading axis, as pieces in column order."""
        raise NotImplementedError

    def result_edges(self) -> list[int]:
        """How a full-width result is split into tensors."""
        return self.edges

    def sink(self, tensors: Sequence[Tensor], needed: Sequence[bool]) -> GradientSink:
        raise NotImplementedError


def view_of(pieces: Sequence[Tensor], edges: Sequence[int], tile: Tile) -> Tensor:
    """A tile of the tensors whose real columns lie between consecutive edges."""
    index = piece_holding(edges, tile)
    piece = pieces[index][tile.block] if tile.block else pieces[index]
    if tile.end - tile.start == piece.shape[-1]:
        return piece
    return piece.narrow(-1, tile.start - edges[index], tile.end - tile.start)


def piece_holding(edges: Sequence[int], tile: Tile) -> int:
    for index in range(len(edges) - 2):
        if tile.end <= edges[index + 1]:
            return index
    return len(edges) - 2


class ShardSource(Source):
    """Logits that exist: one tensor, or several side by side."""

    def read(self, tensors: Sequence[Tensor], tile: Tile) -> Tensor:
        return view_of(tensors, self.edges, tile)

    def read_rows(self, tensors: Sequence[Tensor], index: tuple[Tensor, ...]) -> list[Tensor]:
        return [
            (tensor if self.leading else tensor[None])[..., : end - start][
                tuple(axis.to(tensor.device) for axis in index)
            ]
            for tensor, start, end in zip(tensors, self.edges, self.edges[1:], strict=False)
        ]

    def sink(self, tensors: Sequence[Tensor], needed: Sequence[bool]) -> GradientSink:
        return _ShardSink(self.edges, tensors, needed)


class _ShardSink:
    def __init__(self, edges: list[int], tensors: Sequence[Tensor], needed: Sequence[bool]) -> None:
        self._edges = edges
        self._needed = needed
        self._gradients = [torch.empty_like(tensor) for tensor in tensors]
        for index, gradient in enumerate(self._gradients):
            real_columns = edges[index + 1] - edges[index]
            if real_columns < gradient.shape[-1]:
                gradient[..., real_columns:].zero_()

    def buffer(self, tile: Tile) -> Tensor:
        return view_of(self._gradients, self._edges, tile)

    def absorb(self, tile: Tile, gradient: Tensor) -> None:
        pass

    def finish(self) -> list[Tensor | None]:
        return [gradient if self._needed[index] else None for index, gradient in enumerate(self._gradients)]


class Side(NamedTuple):
    """A source with its tensors."""

    source: Source
    tensors: tuple[Tensor, ...]

    def read(self, tile: Tile) -> Tensor:
        return self.source.read(self.tensors, tile)
