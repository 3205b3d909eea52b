"""Finding that two tensors hold the same slices, or the same ids, in another order."""

import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from logitcheck.checks.dumps.tensors.judge import judge
from logitcheck.checks.dumps.tensors.measure import Measurement, as_real, select
from logitcheck.checks.dumps.tensors.rule import Rule
from logitcheck.replay.matching import spread_places

_MOST_SLICES = 1024
_PROBED_ELEMENTS = 256
_FEWEST_ELEMENTS = 4  # shorter slices fit some order by chance
_SAME_MOMENTS = 0.05


def find_permutation(
    actual: Tensor, expected: Tensor, found: Measurement, rule: Rule
) -> tuple[int, list[int]] | None:
    """An axis and an order such that `actual` meets `rule` as `expected.index_select(axis, order)`."""
    x, y = found.expected, found.actual
    if (
        not math.isclose(x.abs_mean, y.abs_mean, rel_tol=_SAME_MOMENTS)
        or actual.is_complex()
        or expected.is_complex()
    ):
        return None
    sides = as_real(expected, actual)
    for axis, order in _candidates(*sides):
        if judge(sides[1].movedim(axis, 0), select(sides[0].movedim(axis, 0), order), rule=rule).passed:
            return axis, order.tolist()
    return None


def find_relabelling(actual: Tensor, expected: Tensor) -> list[int] | None:
    """For small ids: `actual`'s id `i` is `expected`'s `order[i]`, which is -1 if it never occurs."""
    x, y = (side.flatten().double().numpy(force=True) for side in (expected, actual))
    if not len(x) or not all(np.isin(side, np.arange(_MOST_SLICES)).all() for side in (x, y)):
        return None
    theirs, own = np.unique(np.stack([x, y]).astype(int), axis=1)
    is_one_to_one = len(set(own)) == len(set(theirs)) == len(own)
    if not is_one_to_one or len(x) < 2 * len(own):  # ids that occur once fit any order
        return None
    order = np.full(max(own.max(), theirs.max()) + 1, -1)
    order[own] = theirs
    return order.tolist()


def _candidates(x: Tensor, y: Tensor) -> Iterator[tuple[int, np.ndarray]]:
    """The axes along which each of `y`'s slices has another of `x`'s nearest to it."""
    for axis, size in enumerate(x.shape):
        if not 1 < size <= min(_MOST_SLICES, x.numel() // _FEWEST_ELEMENTS):
            continue
        a, b = _probe(x, axis), _probe(y, axis)
        with np.errstate(all="ignore"):
            centre = a.mean(0)
            a, b = a - centre, b - centre
            order = (np.square(a).sum(1) - 2 * b @ a.T).argmin(1)
        if len(set(order)) == size and (order != np.arange(size)).any():
            yield axis, order


def _probe(tensor: Tensor, axis: int) -> np.ndarray:
    """The same few elements of each slice."""
    size, inner = tensor.shape[axis], math.prod(tensor.shape[axis + 1 :])
    before, after = np.divmod(spread_places(tensor.numel() // size, _PROBED_ELEMENTS), inner)
    places = (before * size + np.arange(size)[:, None]) * inner + after
    values = select(tensor.view(-1), places.ravel()).double().nan_to_num(0, 0, 0)
    return values.numpy(force=True).reshape(places.shape)
