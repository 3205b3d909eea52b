"""Tensors of logits: besides their values, compare the distributions that they stand for."""

import torch

from logitcheck.checks.comparison import compare
from logitcheck.checks.result import Comparison
from logitcheck.dumps.dims import TOKEN_NAMES, Axes, find_axis
from logitcheck.dumps.names import GRADIENT_PREFIX, PARAMETER_PREFIX
from logitcheck.dumps.options import Options
from logitcheck.ops.arguments import FLOAT_DTYPES


def vocabulary_axis(name: str, axes: Axes | None, options: Options) -> int | None:
    """The axis `v`, or the last axis of a name that `--logits` selects."""
    axis = axes.index(("v",)) if axes and ("v",) in axes else None
    if options.logits_names.search(name):
        return -1 if axis is None else axis
    # An embedding matrix and a gradient have this axis too, but a softmax over it means nothing.
    if name.startswith((GRADIENT_PREFIX, PARAMETER_PREFIX)) or find_axis(axes, "h") is not None:
        return None
    return axis


def compare_logits(
    baseline: torch.Tensor, target: torch.Tensor, axis: int, axes: Axes | None, max_kl: float | None
) -> Comparison | None:
    """None for what cannot be logits: no elements, a single column, or values that are not real."""
    if not (target.ndim and target.numel() and target.shape[axis] > 1):
        return None
    if not (baseline.is_floating_point() and target.is_floating_point()):
        return None
    # `compare` looks for shifted positions along the axis before the vocabulary.
    token = find_axis(axes, *TOKEN_NAMES)
    moved = [axis % target.ndim] if token in (None, axis % target.ndim) else [token, axis % target.ndim]
    expected, actual = (
        torch.atleast_2d(side.movedim(moved, list(range(-len(moved), 0)))) for side in (baseline, target)
    )
    expected, actual = (side if side.dtype in FLOAT_DTYPES else side.float() for side in (expected, actual))
    return compare(actual, expected, max_kl=max_kl)
