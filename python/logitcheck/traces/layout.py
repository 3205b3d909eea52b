"""Reading any tensor as a matrix: with a row for each token where it has token axes, whatever their order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

_IN_FRONT = {(), (0,), (0, 1)}
_NARROWEST_ROW = 32  # of a tensor without token axes; the error of a few values says little


@dataclass(frozen=True, eq=False)
class Grid:
    """The tokens of one call of a model. Both tensors are `[batch, length]`."""

    places: Tensor  # a number that the token has in every call that sees it; -1 if it is not judged
    positions: Tensor  # in its sequence
    past: int = 0  # how many tokens the cache holds
    is_thinned: bool = False  # real tokens are left out, to keep within the budget for activations
    _layouts: dict[torch.Size, "Layout | None"] = field(default_factory=dict, init=False, repr=False)
    _judged_on: dict[torch.device, Tensor] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, counted: Tensor, past: int = 0) -> "Grid":
        """`counted` marks the real tokens, with those in the cache or without."""
        length = counted.shape[1] - past
        places = torch.arange(counted.numel(), device="cpu").view(counted.shape).where(counted, -1)
        return cls(places[:, -length:], (counted.cumsum(-1) - 1).clamp(min=0)[:, -length:], past)

    @cached_property
    def judged(self) -> Tensor | None:
        """The flat indices of the tokens that count, or None if all do."""
        counts = self.places.flatten() >= 0
        return None if counts.all() else counts.nonzero()[:, 0]

    def judged_on(self, device: torch.device) -> Tensor | None:
        """`judged`, copied to the device only once."""
        if self.judged is not None and device not in self._judged_on:
            with torch.inference_mode(False):
                self._judged_on[device] = self.judged.to(device)
        return self._judged_on.get(device)

    @cached_property
    def count(self) -> int:
        return self.places.numel() if self.judged is None else len(self.judged)

    def of_judged(self, values: Tensor) -> Tensor:
        return values[self.places >= 0]


@dataclass(frozen=True)
class Layout:
    axes: tuple[int, ...]  # those that run over the rows
    grid: Grid | None = None  # None if the rows are not tokens
    # "shared": one sequence stands for all, as in a rotary table. "packed": the padding is left out.
    form: Literal["whole", "shared", "packed"] = "whole"

    @cached_property
    def is_in_order(self) -> bool:
        """Whether the rows hold all of a tensor's elements, in their own order."""
        has_all = self.grid is None or self.form == "packed" or self.grid.judged is None
        return has_all and self.form != "shared" and self.axes in _IN_FRONT

    def rows(self, tensor: Tensor) -> Tensor:
        """The rows that are judged. They may share the tensor's memory."""
        rows = self._matrix(self._leading(tensor.detach() if tensor.requires_grad else tensor))
        if self.grid and self.form == "shared":
            return rows.repeat(len(self.grid.places), 1)
        return rows if (judged := self._judged(rows)) is None else rows.index_select(0, judged)

    def shape_of_rows(self, shape: tuple[int, ...]) -> tuple[int, int]:
        count = math.prod(shape[axis] for axis in self.axes)
        return self.grid.count if self.grid else count, math.prod(shape) // count

    def write(self, tensor: Tensor, rows: Tensor) -> None:
        """Padding keeps its values: they were not compared, so they must not be taken over."""
        target = self._leading(tensor.detach())
        if self.grid and self.form == "shared":
            rows = rows[: self.grid.places.shape[1]]
        elif (judged := self._judged(target)) is not None:
            rows = self._matrix(target).index_copy(0, judged, rows.to(target))
        target.copy_(rows.reshape(target.shape))

    def _judged(self, tensor: Tensor) -> Tensor | None:
        return self.grid.judged_on(tensor.device) if self.grid and self.form == "whole" else None

    def _leading(self, tensor: Tensor) -> Tensor:
        return tensor if self.axes in _IN_FRONT else tensor.movedim(self.axes, tuple(range(len(self.axes))))

    def _matrix(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(math.prod(tensor.shape[: len(self.axes)]), -1)


def layout_of(shape: torch.Size, grid: Grid | None) -> Layout | None:
    """None for what is not worth keeping: masks and attention weights, which grow with the length squared."""
    if grid is None:
        return plain_layout(shape) if shape.numel() else None
    if shape not in grid._layouts:
        grid._layouts[shape] = _layout_in(shape, grid) if shape.numel() else None
    return grid._layouts[shape]


def plain_layout(shape: torch.Size) -> Layout:
    leading = max(len(shape) - 1, 0)
    while leading and math.prod(shape[leading:]) < _NARROWEST_ROW:
        leading -= 1
    return Layout(tuple(range(leading)))


def _layout_in(shape: torch.Size, grid: Grid) -> Layout | None:
    batch, length = grid.places.shape
    is_hidden_state = len(shape) == 3 and (shape[0] == batch or length == 1)
    if len(shape) > 2 and shape[-2:] == (length, grid.past + length) and not is_hidden_state:
        return None
    if len(shape) > 1:
        if shape[0] == batch and length in shape[1:]:
            return Layout((0, shape.index(length, 1)), grid)
        if shape[:2] == (length, batch):
            return Layout((1, 0), grid)
        # With one token a sequence, a whole cache also has a leading axis of this size.
        if shape[0] == batch * length and (length > 1 or len(shape) < 4):
            return Layout((0,), grid)
        if shape[:2] == (1, batch * length):
            return Layout((0, 1), grid)
        if grid.judged is None and shape[:2] == (1, length):
            return Layout((0, 1), grid, "shared")
        if grid.judged is None and shape[0] == length and len(shape) == 2:
            return Layout((0,), grid, "shared")
        if shape[0] == grid.count and grid.judged is not None and not grid.is_thinned:
            return Layout((0,), grid, "packed")
    return None if grid.is_thinned else plain_layout(shape)


def grid_of(arguments: Mapping[Any, Any], settings: Mapping[str, Any], past: int = 0) -> Grid | None:
    """The tokens of a call with these arguments; None if it has no ids, or a second set for a decoder."""
    ids = arguments.get("input_ids", next(iter(arguments.values()), None))
    mask = arguments.get("attention_mask")
    is_ids = isinstance(ids, Tensor) and ids.ndim == 2 and ids.dtype in (torch.int64, torch.int32)
    has_decoder = any(str(name).startswith("decoder_") and one is not None for name, one in arguments.items())
    if not is_ids or has_decoder or settings.get("is_encoder_decoder") or not ids.numel():
        return None
    shape = len(ids), past + ids.shape[1]
    counted = torch.ones(shape, dtype=torch.bool, device="cpu")
    if isinstance(mask, Tensor) and mask.shape == shape and mask[:, past:].any():
        counted = mask.cpu() != 0
    grid = Grid.of(counted, past)
    positions = arguments.get("position_ids")
    if isinstance(positions, Tensor) and positions.shape in (ids.shape, (1, ids.shape[1])):
        return Grid(grid.places, positions.cpu().long().expand(ids.shape), past)
    return grid
