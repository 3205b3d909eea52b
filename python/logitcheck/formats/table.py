"""Dataclasses of tensors with one entry for each row, which are cut and joined as a whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

_Table = TypeVar("_Table", bound="RowTable")


@dataclass(frozen=True)
class RowTable:
    """Fields are tensors whose first axis is the row, other tables, or None."""

    def map(self: _Table, change: Callable[[Tensor], Tensor]) -> _Table:
        return _combine([self], lambda tensors: change(tensors[0]))

    def __getitem__(self: _Table, rows: Tensor | slice) -> _Table:
        return self.map(lambda tensor: tensor[rows])


def concat(tables: Sequence[_Table]) -> _Table:
    return tables[0] if len(tables) == 1 else _combine(tables, torch.cat)


def _combine(parts: Sequence[Any], join: Callable[[list[Tensor]], Tensor]) -> Any:
    if not isinstance(parts[0], RowTable):
        return None if parts[0] is None else join(list(parts))
    names = [field.name for field in fields(parts[0])]
    return replace(parts[0], **{name: _combine([getattr(p, name) for p in parts], join) for name in names})
