"""Logits that never exist as a whole: slices of hidden @ weight.T + bias, made when they are needed."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from logitcheck.ops.operand import Operand
from logitcheck.ops.sources import GradientSink, Source, Tile
from logitcheck.ops.transform import Block

# Rows and float32 elements of a slice. On CPU it should stay in the last-level cache. On a GPU it should
# outlast a kernel launch, and hold all of a usual batch, whose weight's gradient is then one product.
_SLICE_LIMITS = {"cpu": (1024, 1 << 22), "cuda": (1 << 15, 1 << 26)}


@cache
def _has_cpu_products(dtype: torch.dtype) -> bool:
    """Without such instructions, widening a slice first is several times as fast."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return dtype == torch.float32 or torch.cpu._is_amx_fp16_supported()


class HeadSource(Source):
    def __init__(self, side: Operand, dtype: torch.dtype) -> None:
        super().__init__(side)
        self.dtype = dtype
        self.hidden, *self.parameters = side.tensors
        is_cuda, given = self.hidden.is_cuda, {tensor.dtype for tensor in side.tensors}
        # CUDA multiplies 16-bit operands into float32, so they need no widening.
        self.operand_dtype = given.pop() if is_cuda and dtype == torch.float32 and len(given) == 1 else dtype
        self._is_widened = self.hidden.is_cpu and not _has_cpu_products(dtype)
        self._slice: tuple[Tile, Tensor] | None = None
        self.max_rows, elements = _SLICE_LIMITS["cpu" if self.hidden.is_cpu else "cuda"]
        rows = min(self.hidden.shape[:-1].numel(), self.max_rows)
        # Backward also holds a slice of the weight's gradient, with a row for each hidden unit.
        step = max(256, elements // max(rows, self.hidden.shape[-1], 1) // 256 * 256)
        start, end = self.edges
        self.edges = [start, *range(start + step, end, step), end]

    def weight_rows(self, tile: Tile) -> slice:
        return slice(tile.start - self.edges[0], tile.end - self.edges[0])

    def read(self, tile: Tile) -> Tensor:
        if not self.operand.is_filtered() or tile.start == tile.end:
            return self._project(self.hidden[tile.block], tile)
        # A narrower product than the one in which the floors were found might round a logit below its floor.
        index = bisect_left(self.edges, tile.end, lo=1)
        whole = Tile(tile.block, self.edges[index - 1], self.edges[index])
        if self._slice is None or self._slice[0] != whole:
            self._slice = whole, self._project(self.hidden[tile.block], whole)
        return self._slice[1].narrow(-1, tile.start - whole.start, tile.end - tile.start)

    def read_rows(self, index: tuple[Tensor, ...]) -> list[Tensor]:
        hidden = torch.atleast_2d(self.hidden)[index]
        return [self._project(hidden, Tile((), start, end)) for start, end in pairwise(self.edges)]

    def _project(self, hidden: Tensor, tile: Tile) -> Tensor:
        operands = [
            one.to(self.operand_dtype)
            for one in (hidden, *[each[self.weight_rows(tile)] for each in self.parameters])
        ]
        # The dtype was settled when the Logits was made, so that backward recomputes the same values.
        with torch.autocast(hidden.device.type, enabled=False):
            if self._is_widened:
                return torch.nn.functional.linear(*[one.float() for one in operands]).to(self.dtype)
            if self.operand_dtype == self.dtype:
                return torch.nn.functional.linear(*operands)
            rows, weight, *bias = operands
            logits = torch.mm(_as_matrix(rows), weight.T, out_dtype=self.dtype)
            return (logits.add_(bias[0]) if bias else logits).view(*rows.shape[:-1], len(weight))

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
        self._dtype = source.operand_dtype if hidden.is_cuda else torch.float32
        self._is_one_block = hidden.shape[:-1].numel() <= (source.max_rows or 0)
        self._hidden_total = hidden.new_zeros(hidden.shape, dtype=torch.float32) if needed[0] else None
        self._gradients = [
            torch.zeros_like(parameter) if is_needed else None
            for parameter, is_needed in zip(source.parameters, needed[1:], strict=True)
        ]
        self._rows = slice(0, 0)
        self._hidden: tuple[Block, Tensor] | None = None
        self._totals: list[Tensor | None] = []

    def buffer(self, tile: Tile) -> Tensor:
        hidden = self._source.hidden[tile.block]
        return hidden.new_empty((*hidden.shape[:-1], tile.end - tile.start), dtype=self._dtype)

    def absorb(self, tile: Tile, gradient: Tensor) -> None:
        if gradient.numel() == 0:
            return
        rows = self._source.weight_rows(tile)
        if rows != self._rows and not self._is_one_block:
            self._flush()
            self._rows = rows
            self._totals = [None if each is None else each[rows].float() for each in self._gradients]
        gradient = _as_matrix(gradient)
        if self._hidden_total is not None:
            weight = self._operand(self._source.parameters[0][rows])
            _add_product(_as_matrix(self._hidden_total[tile.block]), gradient, weight)
        of_weight, of_bias, *_ = (*self._gradients, None)
        if of_weight is not None:
            hidden = self._hidden_rows(tile.block)
            if self._is_one_block:
                _write_product(of_weight[rows], gradient.T, hidden)
            else:
                _add_product(cast(Tensor, self._totals[0]), gradient.T, hidden)
        if of_bias is not None:
            sums = gradient.sum(0, dtype=torch.float32)
            cast(Tensor, of_bias[rows] if self._is_one_block else self._totals[1]).add_(sums)

    def finish(self) -> list[Tensor]:
        self._flush()
        return [gradient for gradient in (self._hidden_total, *self._gradients) if gradient is not None]

    def _operand(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._source.operand_dtype).to(self._dtype)

    def _hidden_rows(self, block: Block) -> Tensor:
        if self._hidden is None or self._hidden[0] != block:
            # An ignored row's gradient is 0, and must not meet its NaN. Any other NaN row's is NaN already.
            self._hidden = (
                block,
                _as_matrix(self._operand(self._source.hidden[block]).nan_to_num(0.0, 0.0, 0.0)),
            )
        return self._hidden[1]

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
            # Not addmm, which some releases refuse a float32 sum for 16-bit operands.
            total.add_(torch.mm(left, right, out_dtype=torch.float32))


def _write_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    with torch.autocast(out.device.type, enabled=False):
        if out.dtype == left.dtype:
            torch.mm(left, right, out=out)
        elif left.dtype == torch.float32:
            out.copy_(left @ right)
        else:
            out.copy_(torch.mm(left, right, out_dtype=torch.float32))
