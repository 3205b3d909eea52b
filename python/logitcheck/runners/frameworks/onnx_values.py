"""Which values of an ONNX graph are its weights, and which are worth recording."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.traces.facts import BLOCKS, Quantised

_FLOATS = {1: torch.float32, 10: torch.float16, 11: torch.float64}  # by ONNX's numbers
_BYTES = (2, 3)  # uint8 and int8
_SMALLEST_WEIGHT = 8  # elements; a smaller tensor is a constant, such as an epsilon


class Initializer(NamedTuple):
    proto: Any
    is_transposed: bool  # against torch's layout

    @property
    def described(self) -> tuple[torch.dtype, list[int]]:
        return _FLOATS[self.proto.data_type], list(self.proto.dims)[:: -1 if self.is_transposed else 1]

    def load(self, read: Callable[[Any], Tensor]) -> Tensor:
        return read(self.proto).mT if self.is_transposed else read(self.proto)


class IntegerWeight(NamedTuple):
    """A weight that onnxruntime's dynamic quantisation left as whole numbers. All three are initializers."""

    codes: Any
    scale: Any
    zero: Any
    is_transposed: bool

    def load(self, read: Callable[[Any], Tensor]) -> Tensor:
        values = (read(self.codes).float() - read(self.zero)) * read(self.scale)
        return values.mT.contiguous() if self.is_transposed else values


class OnnxValues:
    """`recorded` maps each value to record to the node that computes it.

    Those are the inputs and outputs of nodes that use a weight, the residual stream, and routers' choices.
    A weight is named after the first node that uses it.
    """

    def __init__(self, graph: Any) -> None:
        self.weights: dict[str, Initializer] = {}
        self.quantised: dict[str, Quantised] = {}
        self.integers: dict[str, IntegerWeight] = {}
        self._stored = {one.name: one for one in graph.initializer if _is_weight(one)}
        wanted = set(self._take_integers(graph))
        derived = {name: name for name in self._stored}  # each weight, and what is cast or scaled from it
        fixed = {"", *(one.name for one in graph.initializer)}  # the values that depend on no input
        for node in graph.node:
            used = [one for one in node.input if one in derived]
            others = [one for one in node.input if one not in fixed]
            if not others and node.op_type not in ("If", "Loop"):
                fixed.update(node.output)
                derived |= dict.fromkeys(node.output, derived[used[0]]) if used else {}
            elif used or node.op_type == "TopK" or (node.op_type == "Add" and len(others) == 2):
                wanted.update(node.output, others if node.op_type != "Mul" else ())
                for value, kind in zip(used, ("weight", "bias")[node.op_type == "Add" :], strict=False):
                    is_transposed = node.op_type == "MatMul" and value == derived[value]
                    self._take(node.name or node.output[0], kind, derived[value], is_transposed)
        self.recorded = {one: node.name or one for node in graph.node for one in node.output if one in wanted}

    def _take_integers(self, graph: Any) -> Iterator[str]:
        """Find the integer weights, and yield the float values before and after each use of one."""
        stored = {one.name: one for one in graph.initializer}
        makers = {value: node for node in graph.node for value in node.output}
        readers = {value: node for node in graph.node for value in node.input}
        for node in graph.node:
            first, second, *zeros = list(node.input) + [""] * 4
            parts: tuple[str, ...]
            after = readers.get(node.output[0]) if node.output else None
            if node.op_type == "MatMulInteger" and after and (last := readers.get(after.output[0])):
                factors = (one for value in last.input if value in makers for one in makers[value].input)
                parts = second, next((one for one in factors if one in stored), ""), zeros[1]
                before = makers[first].input[:1] if first in makers else []
            elif node.op_type == "Gather" and after and after.op_type == "DequantizeLinear":
                last, before, parts = after, [], (first, *after.input[1:3])
            else:
                continue
            if len(parts) == 3 and all(one in stored for one in parts):
                name, codes = f"{last.name or last.output[0]}.weight", stored[parts[0]]
                self.integers[name] = IntegerWeight(
                    codes, stored[parts[1]], stored[parts[2]], node.op_type != "Gather"
                )
                self.quantised[name] = Quantised(math.prod(codes.dims), f"{BLOCKS}0", None)
                for one in parts:
                    self._stored.pop(one, None)
                yield from (*before, last.output[0])

    def _take(self, node: str, kind: str, name: str, is_transposed: bool) -> None:
        if (stored := self._stored.pop(name, None)) is None or f"{node}.weight" in self.quantised:
            return  # it is tied, or holds a quantised weight's scales
        if stored.data_type in _BYTES:
            self.quantised[f"{node}.{kind}"] = Quantised(math.prod(stored.dims), "integers", None)
        else:
            self.weights[f"{node}.{kind}"] = Initializer(stored, is_transposed and len(stored.dims) == 2)


def _is_weight(stored: Any) -> bool:
    is_matrix_of_bytes = stored.data_type in _BYTES and len(stored.dims) > 1
    return math.prod(stored.dims) >= _SMALLEST_WEIGHT and (stored.data_type in _FLOATS or is_matrix_of_bytes)
