"""Logits that never exist as a whole: slices of hidden @ weight.T + bias, made when they are needed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from logitcheck.ops.shards import VocabShard
from logitcheck.ops.sources import GradientSink, Source, Tile
from logitcheck.ops.transform import Transform

# Rows and float32 elements of a slice. On CPU it should stay in the last-level cache; on a GPU it should
# outlast a kernel launch.
_SLICE_LIMITS = {"cpu": (1024, 1 << 22), "cuda": (4096, 1 << 26)}


class HeadSource(Source):
    """Its tensors are hidden, weight and perhaps bias. Slices are multiplied in `dtype`."""

    def __init__(
        self,
        hidden: Tensor,
        width: int,
        dtype: torch.dtype,
        vocab_size: int,
        transform: Transform,
        shard: VocabShard | None,
    ) -> None:
        self.dtype = dtype
        self.max_rows, elements = _SLICE_LIMITS[hidden.device.type]
        rows = min(hidden.shape[:-1].numel(), self.max_rows)
        # Backward also holds a slice of the weight's gradient, with a row for each hidden unit.
        step = max(256, elements // max(rows, hidden.shape[-1], 1) // 256 * 256)
        widths = [min(step, width - start) for start in range(0, width, step)] or [0]
        super().__init__(tuple(hidden.shape[:-1]), widths, vocab_size, transform, shard)

    def weight_rows(self, tile: Tile) -> slice:
        return slice(tile.start - self.edges[0], tile.end - self.edges[0])

    def read(self, tensors: Sequence[Tensor], tile: Tile) -> Tensor:
        return self._project(tensors[0][tile.block], tensors[1:], tile)

    def read_rows(self, tensors: Sequence[Tensor], index: tuple[Tensor, ...]) -> list[Tensor]:
        hidden = (tensors[0] if self.leading else tensors[0][None])[index]
        tiles = [Tile((), start, end) for start, end in zip(self.edges, self.edges[1:], strict=False)]
        return [self._project(hidden, tensors[1:], tile) for tile in tiles]

    def _project(self, hidden: Tensor, parameters: Sequence[Tensor], tile: Tile) -> Tensor:
        weight_and_bias = [parameter[self.weight_rows(tile)].to(self.dtype) for parameter in parameters]
        # The dtype was settled when the Logits was made, so that backward recomputes the same values.
        with torch.autocast(hidden.device.type, enabled=False):
            return torch.nn.functional.linear(hidden.to(self.dtype), *weight_and_bias)

    def result_edges(self) -> list[int]:
        return [self.edges[0], self.edges[-1]]

    def sink(self, tensors: Sequence[Tensor], needed: Sequence[bool]) -> GradientSink:
        return _HeadSink(self, tensors, needed)


class _HeadSink:
    """Accumulates in float32: the hidden gradient whole, the parameters' one slice at a time."""

    def __init__(self, source: HeadSource, tensors: Sequence[Tensor], needed: Sequence[bool]) -> None:
        self._source = source
        self._hidden, self._weight = tensors[0], tensors[1]
        # Only CUDA multiplies 16-bit operands into float32.
        self._dtype = source.dtype if self._hidden.is_cuda else torch.float32
        self._hidden_total = (
            self._hidden.new_zeros(self._hidden.shape, dtype=torch.float32) if needed[0] else None
        )
        self._gradients = [
            torch.zeros_like(tensors[i]) if needed[i] else None for i in range(1, len(tensors))
        ]
        self._rows = slice(0, 0)
        self._totals: list[Tensor | None] = []

    def buffer(self, tile: Tile) -> Tensor:
        return self._hidden.new_empty(
            (*self._hidden[tile.block].shape[:-1], tile.end - tile.start), dtype=self._dtype
        )

    def absorb(self, tile: Tile, gradient: Tensor) -> None:
        rows = self._source.weight_rows(tile)
        if not self._totals or rows.start != self._rows.start:
            self._flush()
            self._rows = rows
            self._totals = [None if each is None else each[rows].float() for each in self._gradients]
        gradient = _as_matrix(gradient)
        if self._hidden_total is not None:
            _add_product(
                _as_matrix(self._hidden_total[tile.block]), gradient, self._operand(self._weight[rows])
            )
        if self._totals[0] is not None:
            # An ignored row's gradient is 0, and must not meet its NaN. Any other NaN row's is NaN already.
            hidden = self._operand(self._hidden[tile.block]).nan_to_num(0.0, 0.0, 0.0)
            _add_product(self._totals[0], gradient.T, _as_matrix(hidden))
        if len(self._totals) > 1 and self._totals[1] is not None:
            self._totals[1].add_(gradient.sum(0, dtype=torch.float32))

    def finish(self) -> list[Tensor | None]:
        self._flush()
        if self._hidden_total is None:
            return [None, *self._gradients]
        if self._source.shard is not None:
            self._source.shard.sum_(self._hidden_total)
        return [self._hidden_total.to(self._hidden.dtype), *self._gradients]

    def _operand(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._source.dtype).to(self._dtype)

    def _flush(self) -> None:
        for gradient, total in zip(self._gradients, self._totals, strict=False):
            # A float32 gradient was accumulated in place.
            if gradient is not None and total is not None and gradient.dtype != torch.float32:
                gradient[self._rows] = total


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    with torch.autocast(total.device.type, enabled=False):
        if left.dtype == torch.float32:
            total.addmm_(left, right)
        else:
            total.add_(torch.mm(left, right, out_dtype=torch.float32))
