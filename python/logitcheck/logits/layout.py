"""Where each flat row sits: which sequence, which position, and how to say so."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from logitcheck.report.text import printable


class RowLayout:
    """The last leading axis is the position; all before it make up the sequence."""

    def __init__(
        self,
        rows: int,
        shape: Sequence[int] | None = None,
        lengths: Sequence[int] | None = None,
        names: Sequence[str] | None = None,
        first_positions: Sequence[int] | None = None,
    ) -> None:
        if shape is not None and lengths is not None:
            raise ValueError("give shape or lengths, not both")
        self.shape = (rows,) if shape is None else tuple(shape)
        if lengths is None:
            lengths = [self.shape[-1]] * math.prod(self.shape[:-1]) if self.shape else [1]
        self.lengths = [int(length) for length in lengths]
        if sum(self.lengths) != rows or min(self.lengths) < 0:
            raise ValueError(f"{rows} rows were compared, but the sequences add up to {sum(self.lengths)}")
        if names is not None and len(names) != len(self.lengths):
            raise ValueError(f"there are {len(names)} sequence names for {len(self.lengths)} sequences")
        self.names = names
        self._first_positions = first_positions or [0] * len(self.lengths)
        self._starts = [0, *accumulate(self.lengths)]

    @cached_property
    def sequence(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.lengths, device="cpu"))

    @cached_property
    def position(self) -> Tensor:
        lengths, firsts = torch.tensor([self.lengths, self._first_positions], device="cpu")
        return (
            torch.arange(len(self.sequence), device="cpu")
            - (lengths.cumsum(0) - lengths - firsts)[self.sequence]
        )

    def place(self, row: int) -> tuple[int, int]:
        """The row's sequence and its position there."""
        sequence = bisect_right(self._starts, row) - 1
        return sequence, int(self._first_positions[sequence]) + row - self._starts[sequence]

    def positions_of(self, sequence: int) -> range:
        first = self._first_positions[sequence]
        return range(first, first + self.lengths[sequence])

    def sequence_label(self, sequence: int) -> str:
        index = str(sequence)
        if len(self.shape) > 2:
            index = str([int(i) for i in torch.unravel_index(torch.tensor(sequence), self.shape[:-1])])
        name = "" if self.names is None else f' "{printable(self.names[sequence], 24)}"'
        return f"sequence {index}{name}"

    def label(self, row: int) -> str:
        sequence, position = self.place(row)
        if len(self.lengths) == 1 and self.names is None:
            return f"position {position}"
        return f"{self.sequence_label(sequence)}, position {position}"
