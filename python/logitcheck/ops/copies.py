"""Tiles that are bounded copies: of a support's columns, of narrow shards, or of columns that lie apart."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import inf, nan

import torch
from torch import Tensor

from logitcheck.ops.operand import Operand
from logitcheck.ops.sources import GradientSink, Source, Tile

# The bytes of one copy. On a GPU it should outlast a kernel launch, and still fit in the cache.
_COPY_BYTES = {"cpu": 3 << 20, "cuda": 32 << 20}
# The scan rounds alike wherever a segment lies.
_SEGMENT, _DENSE_ROWS, _FAR_APART = 16384, 128, 32
_MANY_SHARDS, _JOINED_COLUMNS, _JOINED_ROWS = 16, 4096, 1024


class CopyingSource(Source):
    """Changes another source's tiles in a buffer of its own. A tile lasts until the next is read."""

    def __init__(self, inner: Source) -> None:
        self.inner, self.operand, self.edges = inner, inner.operand, inner.edges
        self.max_rows = inner.max_rows or _rows_to_copy(inner.operand)
        self._buffer: Tensor | None = None

    def sink(self, needed: Sequence[bool]) -> GradientSink:
        return self.inner.sink(needed)

    def room_for(self, logits: Tensor) -> Tensor:
        """Its rows are aligned, whatever the width."""
        *leading, width = logits.shape
        padded = -(-width // 8) * 8
        size, held = logits.shape[:-1].numel() * padded, self._buffer
        if held is None or len(held) < size or (held.dtype, held.device) != (logits.dtype, logits.device):
            held = self._buffer = logits.new_empty(size)
        return held[:size].view(*leading, padded)[..., :width]


class SupportSource(CopyingSource):
    """With -inf for every id that is not in the row's support."""

    def read(self, tile: Tile) -> Tensor:
        side, logits = self.operand, self.inner.read(tile)
        if tile.start == tile.end or side.support is None:
            return logits
        out, ids = self.room_for(logits), side.support[tile.block].to(logits.device)
        put(out.fill_(-inf), ids - tile.start, take(logits, ids - tile.start))
        # On the CPU such ids were refused.
        out[..., :1].masked_fill_((ids >= side.vocab_size).any(-1, keepdim=True), nan)
        return out


class JoinedSource(Source):
    """Many narrow shards, a run of them at a time. Each would cost a call, and a record for each row."""

    max_rows = _JOINED_ROWS

    def __init__(self, side: Operand) -> None:
        super().__init__(side)
        self._shard_edges, self.edges = self.edges, self.edges[:1]
        for edge in self._shard_edges[1:]:
            if edge - self.edges[-1] >= _JOINED_COLUMNS or edge == self._shard_edges[-1] > self.edges[-1]:
                self.edges.append(edge)

    @staticmethod
    def suits(side: Operand) -> bool:
        first, count = side.tensors[0], len(side.tensors)
        if count < _MANY_SHARDS or side.head_dtype or side.support is not None or side.place:
            return False
        is_alike = all((one.dtype, one.device) == (first.dtype, first.device) for one in side.tensors)
        return is_alike and max(one.shape[-1] for one in side.tensors) < _JOINED_COLUMNS // 2

    def read(self, tile: Tile) -> Tensor:
        edges = self._shard_edges
        first, end = bisect_right(edges, tile.start) - 1, bisect_left(edges, tile.end)
        shards = self.operand.tensors[first:end]
        joined = torch.cat([one[tile.block] for one in shards] if tile.block else shards, -1)
        return joined.narrow(-1, tile.start - edges[first], tile.end - tile.start)


class DenseSource(CopyingSource):
    """For a CPU. Read by rows, columns that lie far apart would each cost a cache line."""

    def __init__(self, side: Operand) -> None:
        super().__init__(Source(side))
        self.max_rows, self.edges = _DENSE_ROWS, [*range(0, side.vocab_size, _SEGMENT), side.vocab_size]

    @staticmethod
    def suits(side: Operand) -> bool:
        logits = side.tensors[0]
        if not logits.is_cpu or logits.stride(-1) < _FAR_APART or not side.is_one_tensor():
            return False
        return 1 in logits.stride()[:-1] and side.vocab_size > _SEGMENT

    def read(self, tile: Tile) -> Tensor:
        logits = self.inner.read(tile)
        return self.room_for(logits).copy_(logits)


def take(tile: Tensor, columns: Tensor) -> Tensor:
    """The values at some columns of each row, and -inf for those outside the tile."""
    inside = columns.clamp(0, tile.shape[-1] - 1)
    return tile.gather(-1, inside).masked_fill_(inside != columns, -inf)


def put(tile: Tensor, columns: Tensor, values: Tensor) -> None:
    """Writes the values at those of the columns that lie inside the tile. Repeats need equal values."""
    if columns.shape[-1] == 0:
        return
    # The others write to column 0 what belongs there, because picking them out would wait for a GPU.
    is_named, place = (columns == 0).max(-1, keepdim=True)
    first = torch.where(is_named, values.gather(-1, place), tile[..., :1])
    is_inside = (columns >= 0) & (columns < tile.shape[-1])
    # As integers, or the CPU would take a 16-bit tile through a float32 copy.
    bits = torch.int16 if tile.element_size() == 2 else torch.int32
    tile.view(bits).scatter_(-1, columns * is_inside, torch.where(is_inside, values, first).view(bits))


def _rows_to_copy(side: Operand) -> int:
    row_bytes = max(tensor.shape[-1] * tensor.element_size() for tensor in side.tensors)
    return max(1, _COPY_BYTES["cpu" if side.tensors[0].is_cpu else "cuda"] // max(row_bytes, 1))
