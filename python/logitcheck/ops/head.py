"""Logits that never exist as a whole: slices of hidden @ weight.T + bias, made when they are needed."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from logitcheck.ops.operand import Operand
from logitcheck.ops.sources import GradientSink, Source, Tile

# Rows and float32 elements of a slice. On CPU it should stay in the last-level cache; on a GPU it should
# outlast a kernel launch.
_SLICE_LIMITS = {"cpu": (1024, 1 << 22), "cuda": (4096, 1 << 26)}


class HeadSource(Source):
    def __init__(self, side: Operand, dtype: torch.dtype) -> None:
        super().__init__(side)
        self.dtype = dtype
        self.hidden, *self.parameters = side.tensors
        self.max_rows, elements = _SLICE_LIMITS["cuda" if self.hidden.is_cuda else "cpu"]
        rows = min(self.hidden.shape[:-1].numel(), self.max_rows)
        # Backward also holds a slice of the weight's gradient, with a row for each hidden unit.
        step = max(256, elements // max(rows, self.hidden.shape[-1], 1) // 256 * 256)
        start, end = self.edges
        self.edges = [start, *range(start + step, end, step), end]

    def weight_rows(self, tile: Tile) -> slice:
        return slice(tile.start - self.edges[0], tile.end - self.edges[0])

    def read(self, tile: Tile) -> Tensor:
        return self._project(self.hidden[tile.block], tile)

    def read_rows(self, index: tuple[Tensor, ...]) -> list[Tensor]:
        hidden = torch.atleast_2d(self.hidden)[index]
        return [self._project(hidden, Tile((), start, end)) for start, end in pairwise(self.edges)]

    def _project(self, hidden: Tensor, tile: Tile) -> Tensor:
        weight_and_bias = [parameter[self.weight_rows(tile)].to(self.dtype) for parameter in self.parameters]
        # The dtype was settled when the Logits was made, so that backward recomputes the same values.
        with torch.autocast(hidden.device.type, enabled=False):
            return torch.nn.functional.linear(hidden.to(self.dtype), *weight_and_bias)

    def sink(self, needed: Sequence[bool]) -> GradientSink:
        return _HeadSink(self, needed)


class _HeadSink:
    """Accumulates in float32: the parameters' gradients a slice at a time, and hidden's whole.

    Hidden's stays in float32, because other ranks' parts may have to be added to it.
    """

    def __init__(self, source: HeadSource, needed: Sequence[bool]) -> None:
        self._source = source
        hidden = source.hidden
        # Only CUDA multiplies 16-bit operands into float32.
        self._dtype = source.dtype if hidden.is_cuda else torch.float32
        self._hidden_total = hidden.new_zeros(hidden.shape, dtype=torch.float32) if needed[0] else None
        self._gradients = [
            torch.zeros_like(parameter) if is_needed else None
            for parameter, is_needed in zip(source.parameters, needed[1:], strict=True)
        ]
        self._rows = slice(0, 0)
        self._totals: list[Tensor | None] = []

    def buffer(self, tile: Tile) -> Tensor:
        hidden = self._source.hidden[tile.block]
        return hidden.new_empty((*hidden.shape[:-1], tile.end - tile.start), dtype=self._dtype)

    def absorb(self, tile: Tile, gradient: Tensor) -> None:
        if gradient.numel() == 0:
            return
        rows = self._source.weight_rows(tile)
        if rows != self._rows:
            self._flush()
            self._rows = rows
            self._totals = [None if each is None else each[rows].float() for each in self._gradients]
        gradient = _as_matrix(gradient)
        if self._hidden_total is not None:
            weight = self._operand(self._source.parameters[0][rows])
            _add_product(_as_matrix(self._hidden_total[tile.block]), gradient, weight)
        if self._totals[0] is not None:
            # An ignored row's gradient is 0, and must not meet its NaN. Any other NaN row's is NaN already.
            hidden = self._operand(self._source.hidden[tile.block]).nan_to_num(0.0, 0.0, 0.0)
            _add_product(self._totals[0], gradient.T, _as_matrix(hidden))
        if len(self._totals) > 1 and self._totals[1] is not None:
            self._totals[1].add_(gradient.sum(0, dtype=torch.float32))

    def finish(self) -> list[Tensor]:
        self._flush()
        return [gradient for gradient in (self._hidden_total, *self._gradients) if gradient is not None]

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
