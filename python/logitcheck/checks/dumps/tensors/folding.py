"""A tensor of any shape as a matrix, with a row for each token and a column for each channel."""

import math

import numpy as np
from torch import Tensor

_NARROWEST_ROW = 8


class Folding:
    """A row is a vector along the last axis, or along the last few where that is short.

    So each sequence of a batch has its own rows, and each head too. A known token axis is never inside a row.
    """

    def __init__(self, shape: tuple[int, ...], token_axis: int | None) -> None:
        self.token_axis, self.order = token_axis, list(range(len(shape)))
        if token_axis == len(shape) - 1:
            self.order.insert(0, self.order.pop())
        self._sizes = [shape[axis] for axis in self.order]
        fewest = min(len(shape) - 1, 1) if token_axis is None else self.order.index(token_axis) + 1
        split = max(len(shape) - 1, fewest, 0)
        while split > max(fewest, 0) and math.prod(self._sizes[split:]) < _NARROWEST_ROW:
            split -= 1
        self.leading, self._trailing = self._sizes[:split], self._sizes[split:]

    def fold(self, tensor: Tensor) -> Tensor:
        return (
            tensor.permute(self.order).contiguous().view(math.prod(self.leading), math.prod(self._trailing))
        )

    def place(self, row: int, column: int) -> tuple[int, ...]:
        """An element's index in the tensor."""
        index = [*np.unravel_index(row, self.leading), *np.unravel_index(column, self._trailing)]
        return tuple(int(index[self.order.index(axis)]) for axis in range(len(index)))

    def label(self, noun: str, number: int) -> str:
        """A "token" or a "channel" as an index of the tensor, such as `[0, 5, :]`."""
        is_row = noun == "token"
        place = self.place(number, 0) if is_row else self.place(0, number)
        rows = self.order[: len(self.leading)]
        return f"[{', '.join(str(at) if (axis in rows) == is_row else ':' for axis, at in enumerate(place))}]"
