"""The cause for a tensor that holds the right values in another order."""

from torch import Tensor

from logitcheck.checks.dumps.read.dims import Axes
from logitcheck.checks.dumps.read.names import is_of_experts
from logitcheck.checks.dumps.tensors.measure import Measurement
from logitcheck.checks.dumps.tensors.permutation import find_permutation, find_relabelling
from logitcheck.checks.dumps.tensors.rule import Rule
from logitcheck.report.text import some_of
from logitcheck.verdict.gate import Cause

_KINDS = {"experts": "routing", "sequences": "sequence_order"}
_NOUNS = {"e": "experts", "b": "sequences", "t": "tokens", "s": "tokens"}
_SHOWN = 32


def find_reordering(
    name: str, actual: Tensor, expected: Tensor, axes: Axes | None, found: Measurement, rule: Rule
) -> list[Cause]:
    of_experts = is_of_experts(name)
    if of_experts and found.is_of_integers and (order := find_relabelling(actual, expected)):
        return [reordered("experts", order)]
    if not (permutation := find_permutation(actual, expected, found, rule)):
        return []
    axis, order = permutation
    letter = "".join(axes[axis]) if axes else ""
    noun = "experts" if "expert" in letter else _NOUNS.get(letter)
    if noun is None and of_experts:
        noun = "experts" if axis == actual.ndim - 1 or "experts" in name else None
    return [reordered(noun or "slices", order, axis)]


def reordered(noun: str, order: list[int], axis: int | None = None) -> Cause:
    """The target's `i` is the baseline's `order[i]`, where that is known."""
    listed = some_of([str(index) if index >= 0 else "?" for index in order], _SHOWN)
    along = "" if axis is None else f" along axis {axis}"
    message = f"the {noun}{along} are in another order: the target has the baseline's [{listed}]"
    return Cause(_KINDS.get(noun, "order"), message, {"permutation": order, "axis": axis})
