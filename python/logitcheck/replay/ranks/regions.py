"""Parts of a weight, as some lines and columns of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.traces.ranks import Cut


class Region(NamedTuple):
    """None stands for all."""

    is_transposed: bool = False
    lines: Tensor | None = None
    columns: Tensor | None = None

    @classmethod
    def after(cls, cuts: Sequence[Cut], shape: Sequence[int]) -> "Region":
        """What a rank holds of a DTensor."""

        def held(axes: range) -> Tensor | None:
            if not (own := [cut._replace(axis=cut.axis - axes.start) for cut in cuts if cut.axis in axes]):
                return None
            sizes = [shape[axis] for axis in axes]
            places = torch.arange(math.prod(sizes)).view(sizes)
            for cut in own:
                places = cut.of(places)
            return places.flatten()

        leading = 1 if len(shape) > 3 else max(len(shape) - 1, 1)
        return cls(False, held(range(leading)), held(range(leading, len(shape))))

    @property
    def is_whole(self) -> bool:
        return self.lines is None and self.columns is None

    @property
    def key(self) -> tuple[object, ...]:
        return self.is_transposed, *(None if one is None else one.numpy().tobytes() for one in self[1:])

    def of(self, tensor: Tensor) -> Tensor:
        matrix = matrix_of(tensor, self.is_transposed)
        matrix = matrix if self.lines is None else matrix[self.lines.to(matrix.device)]
        return matrix if self.columns is None else matrix[:, self.columns.to(matrix.device)]

    def write(self, tensor: Tensor, values: Tensor, *, adds: bool = False) -> None:
        values = values.to(tensor)
        if self.is_whole and not self.is_transposed:
            (tensor.add_ if adds else tensor.copy_)(values.reshape(tensor.shape))
        else:
            places = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
            tensor.put_(self.of(places), values, accumulate=adds)


class Overlap(NamedTuple):
    """A region of a rank's piece, which holds a region of expected's weight `name`."""

    name: str
    own: Region
    theirs: Region


def matrix_of(tensor: Tensor, is_transposed: bool = False) -> Tensor:
    """A vector is one column, stacked experts lie one below the other, and a filter is one line."""
    if tensor.ndim < 2:
        return tensor.reshape(-1, 1)
    tensor = tensor.flatten(1) if tensor.ndim > 3 else tensor
    return (tensor.mT if is_transposed else tensor).flatten(0, -2)
