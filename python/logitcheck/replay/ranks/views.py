"""The ways in which a rank's tensor may lie in one of the one-device step's: by tokens, and by columns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.replay.ranks.placement import AxisMap
from logitcheck.replay.ranks.tokens import chunk_of, parts_of_a_sequence, splits
from logitcheck.traces.layout import Grid, layout_of


@dataclass(frozen=True, eq=False)
class RowView:
    """A tensor as a matrix, with a row for each of `tokens`."""

    axes: tuple[int, ...]
    tokens: np.ndarray  # for a row that is a whole example, any one of its tokens
    copies: int = 1  # more if one sequence stands for all, as in a rotary table
    is_per_example: bool = False

    def of(self, tensor: Tensor) -> Tensor:
        leading = tensor.detach().movedim(self.axes, tuple(range(len(self.axes))))
        rows = leading.reshape(len(self.tokens) // self.copies, -1)
        return rows if self.copies == 1 else rows.repeat(self.copies, 1)

    def back(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        leading = rows[: len(rows) // self.copies].reshape(
            *(shape[at] for at in self.axes), *self.rest(shape)
        )
        return leading.movedim(tuple(range(len(self.axes))), self.axes)

    def rest(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(size for axis, size in enumerate(shape) if axis not in self.axes)


class Target(NamedTuple):
    """One of the one-device step's tensors."""

    view: RowView
    shape: tuple[int, ...]
    start: int  # the number of its call's first token
    length: int  # of that call's sequences
    is_shared: bool
    module: str = ""
    bias: Tensor | None = None  # of the module whose output it is

    @classmethod
    def of(cls, shape: torch.Size, numbers: np.ndarray, start: int) -> "Target | None":
        """None for a tensor that has no row for each token or example."""
        batch, length = numbers.shape
        layout = layout_of(shape, Grid.of(torch.ones(batch, length, dtype=torch.bool))) if shape else None
        if layout and layout.grid and length > 1:
            is_shared = layout.form == "shared"
            view = RowView(layout.axes, numbers.ravel(), batch if is_shared else 1)
            return cls(view, tuple(shape), start, length, is_shared)
        if shape and shape[0] == batch and shape.numel() > 1 and (layout or length == 1):
            return cls(RowView((0,), numbers.max(1), 1, True), tuple(shape), start, length, False)
        return None

    def rows_of(self, view: RowView) -> tuple[np.ndarray, np.ndarray]:
        """The view's rows that it has, and where it has them."""
        rows = (view.tokens - self.start) // (self.length if self.view.is_per_example else 1)
        own = np.flatnonzero((view.tokens >= 0) & (rows >= 0) & (rows < len(self.view.tokens)))
        return own, rows[own]


@dataclass(frozen=True, eq=False)
class ColumnView:
    places: Tensor  # for each of a rank's columns, the target's; -1 for padding, or another module's

    @cached_property
    def count(self) -> int:
        return int((self.places >= 0).sum())

    @cached_property
    def last(self) -> int:
        return int(self.places.max())

    @cached_property
    def own(self) -> Tensor | slice:
        return _as_slice((self.places >= 0).nonzero()[:, 0])

    @cached_property
    def theirs(self) -> Tensor | slice:
        return _as_slice(self.places[self.places >= 0])


def row_views(
    shape: Sequence[int], tokens: np.ndarray, is_per_example: bool, ranks: int, rank: int
) -> list[RowView]:
    """`tokens` are those that the rank's call was given. Inside the model it may keep only a part."""
    found: dict[object, RowView] = {}
    for part in _parts(tokens, ranks, rank):
        if not is_per_example:
            views = _views_by_token(tuple(shape), part)
        else:
            views = iter([RowView((0,), part.max(1), 1, True)] * (len(part) == shape[0]))
        for view in views:
            found.setdefault((view.axes, view.tokens.tobytes()), view)
    return list(found.values())


def column_views(
    own: Sequence[int], theirs: Sequence[int], maps: Sequence[AxisMap], ranks: int, rank: int
) -> list[ColumnView]:
    """The shapes are those of one row. Columns lie as some weight's do, or in plain chunks."""
    width, size = math.prod(own), math.prod(theirs)
    found = list(_along_an_axis(width, size, maps, ranks, rank))
    differing = [axis for axis in range(len(own) * (len(own) == len(theirs))) if own[axis] != theirs[axis]]
    if len(differing) == 1 and len(own) > 1:
        (axis,), whole = differing, torch.arange(size).view(*theirs)
        padded = torch.cat([whole, torch.full_like(whole.narrow(axis, 0, 1), -1)], axis)
        along = _along_an_axis(own[axis], theirs[axis], maps, ranks, rank)
        found = [*(padded.index_select(axis, one % (theirs[axis] + 1)).flatten() for one in along), *found]
    return [ColumnView(one) for one in {one.numpy().tobytes(): one for one in found}.values()]


def _along_an_axis(width: int, size: int, maps: Sequence[AxisMap], ranks: int, rank: int) -> Iterator[Tensor]:
    fitting = [one for one in maps if (len(one.places), one.size) == (width, size)]
    yield from (one.places for one in fitting)
    places = np.arange(size)
    if width == size or (size < width < 2 * size and not fitting):  # a vocabulary may be padded
        yield torch.from_numpy(np.pad(places, (0, width - size), constant_values=-1))
    for count, number in splits(ranks, rank):
        if len(chunk := chunk_of(places, count, number)) == width:
            yield torch.from_numpy(chunk)


def _parts(tokens: np.ndarray, ranks: int, rank: int) -> Iterator[np.ndarray]:
    yield tokens
    yield from (tokens[:, places] for places in parts_of_a_sequence(tokens.shape[1], ranks, rank))
    for count, number in splits(ranks, rank):
        chunks = [chunk_of(one, count, number) for one in (tokens, tokens.ravel(), tokens.T.ravel())]
        yield from (np.atleast_2d(chunk) for chunk in chunks if chunk.size)
    yield tokens[tokens >= 0][None]


def _views_by_token(shape: tuple[int, ...], tokens: np.ndarray) -> Iterator[RowView]:
    (batch, length), flat = tokens.shape, tokens.ravel()
    for axis in range(1, len(shape) if shape[0] == batch else 0):
        if shape[axis] == length:
            yield RowView((0, axis), flat)
    if shape[:2] == (length, batch):
        yield RowView((1, 0), flat)
    for axes, is_flat in (
        ((0,), shape[0] == flat.size),
        ((0, 1), shape[:2] in ((1, flat.size), (flat.size, 1))),
    ):
        if is_flat:
            yield from (RowView(axes, flat), RowView(axes, tokens.T.ravel()))
    if shape[:2] == (1, length):
        yield RowView((0, 1), flat, batch)
    if shape[0] == length:
        yield RowView((0,), flat, batch)


def _as_slice(places: Tensor) -> Tensor | slice:
    first = int(places[0]) if len(places) else 0
    return (
        slice(first, first + len(places))
        if torch.equal(places, torch.arange(len(places)) + first)
        else places
    )
