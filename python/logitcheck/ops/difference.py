"""The elementwise difference of two tensors of any real dtype, from one read of each."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.ops.native import describe, operators, raise_typed

_DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.bool),
    *(
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.uint8,
        torch.uint16,
        torch.uint32,
        torch.uint64,
    ),
)
# DifferenceResult in kernels/common/difference.h: each side's moments, the pair's sums, and two pivots.
_MOMENT_FIELDS = 8
_RESULT_FIELDS = 26
# Shorter rows cost more in bookkeeping than a copy that brings a token's elements together.
_MIN_ROW = 64
# The squares of float64 values stay in range up to this power of two, and down to its inverse.
_SAFE_EXPONENT = 400


class Moments(NamedTuple):
    """One side. All but the counts are over its finite elements, and 0 where it has none."""

    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    mean: float = 0.0
    abs_mean: float = 0.0
    std: float = 0.0
    min: float = 0.0
    max: float = 0.0


class Difference(NamedTuple):
    """The sums are over the pairs in which both elements are finite."""

    x: Moments = Moments()
    y: Moments = Moments()
    finite_pairs: int = 0
    unequal: int = 0
    non_finite_mismatches: int = 0
    """Pairs with a non-finite element, other than two NaNs or the same infinity twice.

    They count as infinite gaps in `rel_diff`, `max_gap` and `token_sums`.
    """
    rel_diff: float = 0.0
    """The sum of (x - y)^2 over that of x^2 + y^2. It is 0 only if no pair is unequal."""
    mean_gap: float = 0.0
    max_gap: float = 0.0
    worst_place: tuple[int, ...] = ()
    token_sums: Tensor | None = None
    """[tokens, 2]: both sums of `rel_diff`, for each index of the token axis."""


def _result_shapes(x: Tensor, y: Tensor, by_row: bool) -> tuple[Tensor, Tensor]:
    rows = x.shape[0] if by_row else 0
    return x.new_empty(_RESULT_FIELDS, dtype=torch.float64), x.new_empty(rows, 2, dtype=torch.float64)


describe("difference", _result_shapes)


def difference(x: Tensor, y: Tensor, token_axis: int | None = None) -> Difference:
    """Compare in float64, and 64-bit integers exactly. Only a tensor that is not contiguous is copied."""
    for side in (x, y):
        if side.dtype not in _DTYPES:
            raise TypeError(f"cannot compare {side.dtype}; supported: {', '.join(map(str, _DTYPES))}")
    if x.shape != y.shape:
        raise ValueError(f"x has shape {list(x.shape)}, but y {list(y.shape)}")
    if not x.numel():
        return Difference()
    if token_axis and math.prod(x.shape[token_axis + 1 :]) < _MIN_ROW:
        found = difference(x.movedim(token_axis, 0), y.movedim(token_axis, 0), 0)
        token, *place = found.worst_place
        return found._replace(worst_place=(*place[:token_axis], token, *place[token_axis:]))

    found = _read_once(x.detach(), y.detach(), token_axis)
    exponent = math.frexp(max(-found.x.min, found.x.max, -found.y.min, found.y.max))[1]
    if abs(exponent) <= _SAFE_EXPONENT:
        return found
    scale = math.ldexp(1, -max(exponent, -1000))
    scaled = _read_once(x.detach().double() * scale, y.detach().double() * scale, token_axis)
    return found._replace(
        x=found.x._replace(std=scaled.x.std / scale),
        y=found.y._replace(std=scaled.y.std / scale),
        rel_diff=_nonzero_if(found.max_gap, scaled.rel_diff),
        token_sums=scaled.token_sums,
    )


def _read_once(x: Tensor, y: Tensor, token_axis: int | None) -> Difference:
    rows = 1 if token_axis is None else math.prod(x.shape[: token_axis + 1])
    matrices = (side.contiguous().view(rows, -1) for side in (x, y))
    try:
        result, row_sums = operators.difference(*matrices, token_axis is not None)
    except RuntimeError as error:
        raise_typed(error)
    values = result.tolist()
    non_finite, mismatches, unequal, gaps, squared_gaps, squares, worst, index, x_pivot, y_pivot = values[
        2 * _MOMENT_FIELDS :
    ]
    pairs = x.numel() - int(non_finite)
    place = [int(index) // math.prod(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape)]
    return Difference(
        x=_moments(x.numel(), x_pivot, *values[:_MOMENT_FIELDS]),
        y=_moments(x.numel(), y_pivot, *values[_MOMENT_FIELDS : 2 * _MOMENT_FIELDS]),
        finite_pairs=pairs,
        unequal=int(unequal),
        non_finite_mismatches=int(mismatches),
        rel_diff=_nonzero_if(worst, squared_gaps / squares if squares else squared_gaps),
        mean_gap=gaps / pairs if pairs else 0.0,
        max_gap=worst,
        worst_place=tuple(place),
        token_sums=None if token_axis is None else row_sums.view(-1, x.shape[token_axis], 2).sum(0),
    )


def _nonzero_if(max_gap: float, rel_diff: float) -> float:
    return max(rel_diff, math.ulp(0)) if max_gap else 0.0


def _moments(elements: int, pivot: float, *fields: float) -> Moments:
    nan, posinf, neginf = map(int, fields[:3])
    total, squares, magnitudes, low, high = fields[3:]
    count = elements - nan - posinf - neginf
    if not count:
        return Moments(nan, posinf, neginf)
    variance = max(squares - total * (total / count), 0.0) / max(count - 1, 1)
    return Moments(
        nan, posinf, neginf, pivot + total / count, magnitudes / count, math.sqrt(variance), low, high
    )
