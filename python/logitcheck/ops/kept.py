"""Logits without the columns that a filter or a support drops: bounded copies, with -inf in their place."""

from bisect import bisect_left
from collections.abc import Sequence
from math import inf, nan

import torch
from torch import Tensor

from logitcheck.ops.native import operators
from logitcheck.ops.operand import Operand
from logitcheck.ops.sources import GradientSink, Source, Tile
from logitcheck.ops.transform import rows_of

# The bytes of one copy. On a GPU it should outlast a kernel launch, and still fit in the cache.
_COPY_BYTES = {"cpu": 3 << 20, "cuda": 32 << 20}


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


class KeptSource(CopyingSource):
    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self._slice: tuple[Tile, Tensor] | None = None

    def read(self, tile: Tile) -> Tensor:
        if tile.start == tile.end:
            return self.inner.read(tile)
        side, logits = self.operand, self._unfiltered(tile)
        out, floors = self.room_for(logits), rows_of(side.floors, tile.block, logits.device)
        if side.support is None:
            operators.keep_into.default(logits, floors, out)
            return out
        ids = side.support[tile.block].to(logits.device)
        values = take(logits, ids - tile.start)
        if floors is not None:
            values = values.masked_fill(values < floors.unsqueeze(-1), -inf)
        put(out.fill_(-inf), ids - tile.start, values)
        # On the CPU such ids were refused.
        out[..., :1].masked_fill_((ids >= side.vocab_size).any(-1, keepdim=True), nan)
        return out

    def _unfiltered(self, tile: Tile) -> Tensor:
        """A head always multiplies whole slices. A narrower product might round a logit below its floor."""
        if self.operand.head_dtype is None:
            return self.inner.read(tile)
        index = bisect_left(self.edges, tile.end, lo=1)
        whole = Tile(tile.block, self.edges[index - 1], self.edges[index])
        if self._slice is None or self._slice[0] != whole:
            self._slice = whole, self.inner.read(whole)
        return self._slice[1].narrow(-1, tile.start - whole.start, tile.end - tile.start)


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
    return max(1, _COPY_BYTES["cuda" if side.tensors[0].is_cuda else "cpu"] // max(row_bytes, 1))
