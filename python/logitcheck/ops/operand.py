"""`Operand`: what a `Logits` comes down to once its arguments are checked."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.ops.collectives import Place
from logitcheck.ops.transform import Transform


class Operand(NamedTuple):
    tensors: tuple[Tensor, ...]  # shards in column order, or a head's hidden, weight and perhaps bias
    head_dtype: torch.dtype | None  # of a head's product; None for logits that exist
    vocab_size: int
    transform: Transform
    place: Place | None

    def leading(self) -> tuple[int, ...]:
        return tuple(self.tensors[0].shape[:-1])

    def is_one_tensor(self) -> bool:
        return len(self.tensors) == 1 and self.place is None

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
