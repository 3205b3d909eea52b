"""Scale, softcap, temperature and a filter's floors, as the operators take them."""

from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.ops.collectives import can_raise_on
from logitcheck.ops.dtensors import local_part
from logitcheck.ops.native import module

# An index into the leading axes that selects consecutive rows. The empty one selects them all.
Block = tuple[int | slice, ...]

_SMALLEST, _LARGEST = module.SMALLEST_PARAMETER, round(module.LARGEST_PARAMETER, -5)  # undoes float32
_RANGE = f"must be a positive number between {_SMALLEST:.0e} and {_LARGEST:.0e}"


def rows_of(values: Tensor | None, block: Block, device: torch.device) -> Tensor | None:
    """The part of a per-row tensor that goes with one tile."""
    if values is None:
        return None
    return (values[block] if block else values).to(device)


def above_floors(logits: Tensor, floors: Tensor | None) -> Tensor:
    """For a few columns of each row, which torch has read."""
    return logits if floors is None else logits.masked_fill(logits < floors.unsqueeze(-1), -torch.inf)


class Transform(NamedTuple):
    scale: float
    softcap: float  # 0 for none
    temperature: float
    row_temperatures: Tensor | None
    floors: Tensor | None = None  # float32, one a row: raw logits below it read as -inf

    def for_tile(self, block: Block, device: torch.device) -> "Transform":
        return Transform(*self[:3], *[rows_of(values, block, device) for values in self[3:]])

    def factor(self) -> float | Tensor:
        """Nats per unit of a record's max, which is the raw logit or, under a softcap, the capped one."""
        factor = (1.0 if self.softcap else self.scale) / self.temperature
        return factor if self.row_temperatures is None else factor / self.row_temperatures.double()

    def apply(self, rows: Tensor, flat_rows: Tensor) -> Tensor:
        """The same in torch, for a few float32 rows."""
        if self.softcap:
            rows = torch.where(
                rows.isinf(), rows, self.softcap * torch.tanh(rows * (self.scale / self.softcap))
            )
        factor = self.factor()
        if isinstance(factor, Tensor):
            factor = factor.reshape(-1)[flat_rows, None].float()
        limit = torch.finfo(torch.float32).max
        return torch.where(rows.isinf(), rows, (rows * factor).clamp(-limit, limit))


def make_transform(scale: float | None, softcap: float | None, temperature: Any, rows: Tensor) -> Transform:
    """`rows` is any tensor with the leading axes and the device of the logits."""
    scale = 1.0 if scale is None else _positive("scale", scale)
    softcap = 0.0 if softcap is None else _positive("softcap", softcap)
    if not isinstance(temperature, Tensor):
        return Transform(scale, softcap, _positive("temperature", temperature), None)
    temperature, leading, device = local_part(temperature), tuple(rows.shape[:-1]), rows.device
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature gets no gradient; detach it, or divide the logits by it yourself")
    if temperature.ndim == 0 and device.type != "cpu" and can_raise_on(temperature):
        # Copying it would wait for the card.
        return Transform(scale, softcap, _positive("temperature", temperature.item()), None)
    temperature = _along_rows(temperature, leading) if temperature.ndim > 0 else temperature
    if temperature.ndim > 0 and temperature.device != device:
        raise ValueError(f"temperature is on {temperature.device}, but the logits are on {device}")
    if can_raise_on(temperature):
        _require_positive_rows(temperature.float().flatten())
    return Transform(scale, softcap, 1.0, temperature.to(device, torch.float32).expand(leading).contiguous())


def _along_rows(temperature: Tensor, leading: tuple[int, ...]) -> Tensor:
    """Axes line up from the left, so `[B]` is one for each sequence. A last axis of 1 may stand for V."""
    shape = tuple(temperature.shape)
    if len(shape) == len(leading) + 1 and shape[-1] == 1:
        shape = shape[:-1]
    shape += (1,) * (len(leading) - len(shape))
    if len(shape) > len(leading) or any(
        size not in (1, rows) for size, rows in zip(shape, leading, strict=True)
    ):
        raise ValueError(
            f"temperature has shape {list(temperature.shape)}; "
            f"expected a number, one per sequence or one per row, {list(leading)}"
        )
    return temperature.reshape(shape)


def _require_positive_rows(temperatures: Tensor) -> None:
    """On a GPU this would wait for the card, so there a bad row becomes NaN."""
    is_bad = temperatures.clamp(_SMALLEST, _LARGEST) != temperatures
    if is_bad.any():
        row = int(is_bad.nonzero()[0])
        raise ValueError(f"temperature {_RANGE}, got {temperatures[row].item()} for row {row}")


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, (float, int)) and not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not _SMALLEST <= float(value) <= _LARGEST:
        raise ValueError(f"{name} {_RANGE}, got {value}")
    return float(value)
