"""Finding the differences that the model itself undoes, as when a factor has moved out of the embedding.

They still fail, but they are not where a later error comes from. It is not enough that the next values pass,
since a norm hides a missing factor until the next residual sum. One of two things must hold:

- the output of a module around the tensor agrees again, to within rounding;
- the layer's output is a sum of dumped values, and the scaled tensor has one size in that sum on both sides.
"""

import math
from collections.abc import Callable
from itertools import takewhile

import numpy as np

from logitcheck.checks.dumps.growth import CREEP, JUMP, rounding_of, worst_rel_diff
from logitcheck.checks.dumps.layout.align import Aligned
from logitcheck.checks.dumps.read.index import grouped
from logitcheck.checks.dumps.read.names import module_of_output, shown_name
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.tensors.measure import sample
from logitcheck.traces.names import outwards

_Read = Callable[[BundleResult], Aligned | None]


def note_undone(bundles: list[BundleResult], read: _Read) -> None:
    """Set `undone_by` for the failures that have a cause, and stop at the first that is not undone."""
    outputs, worst = grouped(bundles, lambda bundle: module_of_output(bundle.name)), 0.0
    for index, bundle in enumerate(bundles):
        if bundle.verdict == "passed":
            worst = max(worst, worst_rel_diff([bundle]) or 0)
        elif bundle.verdict == "failed" and bundle.causes and math.isfinite(bundle.rel_diff or math.nan):
            enclosing = (outputs.get(module, []) for module in outwards(shown_name(bundle.name)))
            agreeing = (
                own[0] for own in enclosing if own and all(_agrees(one, worst, bundle) for one in own)
            )
            later_value = next(agreeing, None) or _sum_that_holds_it(bundles, index, read)
            if later_value is None and not bundle.may_fail:
                return
            bundle.undone_by = later_value.label if later_value else None


def _agrees(output: BundleResult, worst_before: float, failed: BundleResult) -> bool:
    """Whether the runs agree as well as they did before. A slightly smaller error may just be diluted."""
    if output.verdict != "passed" or output.rel_diff is None or failed.rel_diff is None:
        return False
    return output.rel_diff <= min(max(rounding_of(output), CREEP * worst_before), failed.rel_diff / JUMP)


def _sum_that_holds_it(bundles: list[BundleResult], index: int, read: _Read) -> BundleResult | None:
    """The next layer's output, if it is a sum in which the scaled value has one size on both sides.

    This holds even where that layer has a fault of its own, since each side is fitted to its own addends.
    """
    scaled = bundles[index]
    layer = next((own.layer for own in bundles[index:] if own.layer is not None), None)
    if scaled.causes[0].kind != "scale" or layer is None:
        return None

    def is_addend(bundle: BundleResult) -> bool:
        return bundle.rel_diff is not None and bundle.size == scaled.size

    later = takewhile(lambda bundle: bundle.layer in (None, layer), bundles[index + 1 :])
    within = [bundle for bundle in later if is_addend(bundle)]
    while within and within[-1].layer is None:
        within.pop()
    if not within:
        return None
    for bundle in filter(is_addend, reversed(bundles[:index])):  # back to the layer's input
        within.insert(0, bundle)
        if bundle.layer != layer:
            break
    pairs = ((sample(own.expected), sample(own.actual)) for own in filter(None, map(read, [scaled, *within])))
    values = np.array(list(pairs)).swapaxes(0, 1)  # [side, bundle, element]
    rounding = max(map(rounding_of, (scaled, within[-1])))
    return within[-1] if np.isfinite(values).all() and _has_one_size(values, rounding) else None


def _has_one_size(values: np.ndarray, rounding: float) -> bool:
    """Each side's first value is the scaled one, and its last the sum."""
    (x, *_, total), (y, *_) = values
    shares = [_share(side, rounding) for side in values]
    if shares[0] is None or shares[1] is None:
        return False
    noise = rounding * (total @ total)
    gap, if_not_undone = (np.square(shares[0] * x - share * y).sum() for share in (shares[1], shares[0]))
    return gap <= noise < if_not_undone / CREEP


def _share(side: np.ndarray, rounding: float) -> float | None:
    """The first value's factor in the sum. None if the values do not make the sum, or do so without it."""
    value, total = side[0], side[-1]
    others = [
        one for one in side[1:-1] if (one @ value) ** 2 < (1 - rounding) * (one @ one) * (value @ value)
    ]
    addends = np.stack([value, *others], 1)
    factors, without = np.linalg.lstsq(addends, total, None)[0], addends[:, 1:]
    left = np.square(addends @ factors - total).sum()
    left_without = np.square(without @ np.linalg.lstsq(without, total, None)[0] - total).sum()
    return factors[0] if left <= rounding * (total @ total) and left_without > CREEP * left else None
