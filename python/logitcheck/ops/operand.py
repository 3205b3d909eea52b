"""`Operand`: what a `Logits` comes down to once its arguments are checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.ops.collectives import Place
from logitcheck.ops.transform import Block, Transform


class Operand(NamedTuple):
    tensors: tuple[Tensor, ...]  # shards in column order, or a head's hidden, weight and perhaps bias
    head_dtype: torch.dtype | None  # of a head's product; None for logits that exist
    vocab_size: int
    transform: Transform
    place: Place | None
    support: Tensor | None = None  # int64 [..., K]: every other id is dropped

    def leading(self) -> tuple[int, ...]:
        return tuple(self.tensors[0].shape[:-1])

    def is_one_tensor(self) -> bool:
        """Whether the operators can read it as it is."""
        return len(self.tensors) == 1 and self.place is None and self.support is None

    def is_filtered(self) -> bool:
        return self.transform.floors is not None or self.support is not None

    def with_floors(self, floors: Tensor | None) -> "Operand":
        return Operand(*self[:3], Transform(*self.transform[:4], floors), self.place, self.support)

    def rows(self, index: Block | tuple[Tensor, ...]) -> "Operand":
        """Some of the rows. Only an index of tensors makes a copy."""

        def part(tensor: Any) -> Any:
            if tensor is None or not index:
                return tensor
            return tensor[tuple([i.to(tensor.device) if isinstance(i, Tensor) else i for i in index])]

        count = len(self.tensors) if self.head_dtype is None else 1
        tensors = (*[part(tensor) for tensor in self.tensors[:count]], *self.tensors[count:])
        transform = Transform(*self.transform[:3], *[part(values) for values in self.transform[3:]])
        return Operand(tensors, self.head_dtype, self.vocab_size, transform, self.place, part(self.support))

    def real_columns(self) -> Tensor:
        """Of an operand that is one tensor."""
        logits = self.tensors[0]
        return logits if logits.shape[-1] == self.vocab_size else logits[..., : self.vocab_size]

    def edges(self) -> list[int]:
        """The ids at which this process's pieces start and end, without padding. A head is one piece."""
        if self.head_dtype is None:
            widths = [tensor.shape[-1] for tensor in self.tensors]
        else:
            widths = [self.tensors[1].shape[0]]
        edges = [0 if self.place is None else self.place.offset]
        for width in widths:
            edges.append(edges[-1] + width)
        return [min(edge, self.vocab_size) for edge in edges]


Operands = Sequence[Operand]  # one side, or a pair


def place_of(sides: Operands) -> Place | None:
    return sides[-1].place if sides[0].place is None else sides[0].place
