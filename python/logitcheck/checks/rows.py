"""Tables with one entry per row of logits: all that a comparison keeps once the logits are gone."""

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


@dataclass(frozen=True)
class Side(RowTable):
    """One side of a pair. The last four fields are `[rows, k]`, likeliest token first."""

    logsumexp: Tensor
    entropy: Tensor
    target_logprob: Tensor
    top_ids: Tensor
    top_logprobs: Tensor
    # The other side's logprobs at these ids. Where a fingerprint does not hold one, `other_known` is
    # False and the value is the nearest to ours that it could be.
    other_logprobs: Tensor
    other_known: Tensor


@dataclass(frozen=True)
class Errors(RowTable):
    """How far each row is from the expected one."""

    kl: Tensor  # NaN where either side is not finite
    logprob_gap: Tensor  # the largest over both sides' top tokens, less the relative tolerance
    gap_token: Tensor
    logsumexp: Tensor  # of the side that is measured against expected


@dataclass(frozen=True)
class Rows(RowTable):
    counted: Tensor
    has_target: Tensor
    expected: Side
    actual: Side
    errors: Errors
    baseline: Errors | None
    covered_mass: Tensor | None  # only with fingerprints: expected's mass on ids that both sides know

    @property
    def usable(self) -> Tensor:
        """The rows that count and are finite on every side."""
        usable = self.counted & ~self.errors.kl.isnan()
        return usable if self.baseline is None else usable & ~self.baseline.kl.isnan()


@dataclass(frozen=True)
class Sample(RowTable):
    """A few whole rows, on the CPU: logits, or with fingerprints the logprob of each range of ids."""

    row: Tensor
    kl: Tensor
    expected: Tensor
    actual: Tensor
