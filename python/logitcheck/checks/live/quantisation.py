"""The relative error to expect of a product with a quantised weight."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

_FLOAT8_FLOOR, _PACKED_FLOOR = 3e-2, 0.12
# The largest keeps a quantiser that wastes its range from excusing itself.
_LEAST_INT8_FLOOR, _LARGEST_INT8_FLOOR = 1.5e-2, 4e-2
_ROUNDING = 12**-0.5  # the root mean square of a rounding to integers


def quantised_floors(
    stored: Mapping[str, Tensor], originals: Sequence[Tensor], *, is_alone: bool
) -> dict[str, float]:
    """By weight. A model shares its weights with itself, so alone only rounded activations count."""
    if sum(map(Tensor.numel, stored.values())) < 0.75 * sum(map(Tensor.numel, originals)):
        return dict.fromkeys(stored, _PACKED_FLOOR)
    return {name: _floor(weight) for name, weight in stored.items() if weight.is_quantized or not is_alone}


def _floor(weight: Tensor) -> float:
    if weight.is_quantized:  # torch's own modules also round their whole input, to 7 bits
        return 3 * _floor(weight.int_repr())
    if weight.dtype not in (torch.int8, torch.uint8) or type(weight) not in (Tensor, torch.nn.Parameter):
        return _FLOAT8_FLOOR if weight.itemsize == 1 and weight.is_floating_point() else _LEAST_INT8_FLOOR
    return float((_ROUNDING / weight.float().std()).clamp(_LEAST_INT8_FLOOR, _LARGEST_INT8_FLOOR))
