"""Turning two sides' steps into two tensors whose elements correspond."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from logitcheck.checks.dumps.layout.axes import arrange, common_axes, describe
from logitcheck.checks.dumps.layout.sequences import TokenPairs, TokenRows, tokens_first
from logitcheck.checks.dumps.layout.unshard import Assembled, concatenate
from logitcheck.checks.dumps.read.dims import TOKEN_NAMES, Axes, find_axis
from logitcheck.errors import LayoutError
from logitcheck.verdict.notes import Notes


@dataclass(frozen=True)
class Aligned:
    expected: Tensor  # it may still have more leading axes of size 1 than `actual`
    actual: Tensor
    axes: Axes | None  # actual's, where known
    shares: tuple[float, float] = (1.0, 1.0)  # how much of each side's tokens they hold


def extra_leading_axes(expected: Tensor, actual: Tensor) -> int:
    extra = expected.ndim - actual.ndim
    return extra if extra > 0 and all(size == 1 for size in expected.shape[:extra]) else 0


def align_steps(expected: Assembled, actual: Assembled, notes: Notes, *, cut: bool) -> Aligned:
    """Join each side's steps along its token axis. With `cut`, shorten the longer side to fit."""
    xs, ys = _step_tensors(expected, actual), _step_tensors(actual, expected)
    x_axis, y_axis = _step_axes(expected.axes, actual.axes, xs, ys)
    try:
        x, y = concatenate(xs, x_axis, "the baseline's steps"), concatenate(ys, y_axis, "the target's steps")
    except LayoutError:
        if expected.axes != actual.axes or [x.shape for x in xs] != [y.shape for y in ys]:
            raise
        notes.info("flattened", "the steps differ in shape, as attention maps do, so they were flattened")
        return Aligned(torch.cat([x.flatten() for x in xs]), torch.cat([y.flatten() for y in ys]), None)
    aligned = _align_axes(x, expected.axes, y, actual.axes, notes)
    # Joining data-parallel ranks is a guess, to be believed only where the lengths then agree.
    if not cut or expected.joined_data_parallel or actual.joined_data_parallel:
        return aligned
    if expected.axes and actual.axes:
        if aligned.axes is None:
            return aligned
        y_axis = _step_axis(aligned.axes, actual.axes[y_axis])
    return _cut(aligned, y_axis, notes)


def align_tokens(expected: Assembled, actual: Assembled, pairs: TokenPairs, notes: Notes) -> Aligned:
    """Gather the tokens that `pairs` found on both sides. Tensors without tokens are compared whole."""
    x_steps, y_steps = _by_token(expected, pairs.expected), _by_token(actual, pairs.actual)
    if x_steps is None or y_steps is None:
        return align_steps(expected, actual, notes, cut=False)
    shared = pairs.expected.within(expected.steps) & pairs.actual.within(actual.steps)
    x, y = pairs.expected.gather(x_steps[0], shared), pairs.actual.gather(y_steps[0], shared)
    x_total, y_total = (sum(map(len, steps.values())) for steps in (x_steps[0], y_steps[0]))
    shares = _report_dropped(len(x), x_total, y_total, "have no counterpart with the same ids", notes)
    aligned = _align_axes(x, x_steps[1], y, y_steps[1], notes)
    return replace(
        aligned if aligned.axes else Aligned(x, y, (("t",), *[("_",)] * (y.ndim - 1))), shares=shares
    )


def align_rows(expected: Assembled, actual: Assembled) -> Aligned:
    """For sides that share no names, of values or of axes: token after token, as `actual` cuts them."""
    x, y = as_token_rows(expected), as_token_rows(actual)
    has_vocabulary = any(side.axes and side.axes[-1] == ("v",) for side in (expected, actual))
    axes = ("t",), ("v" if has_vocabulary else "h",)
    return Aligned(x.reshape(y.shape) if x.numel() == y.numel() else x, y, axes)


def as_token_rows(side: Assembled) -> Tensor:
    """All the steps as one matrix, batch-major where the dims name the tokens."""
    steps = _step_tensors(side, side)
    whole = concatenate(steps, _step_axes(side.axes, side.axes, steps, steps)[1], f"the {side.label}'s steps")
    if side.axes and (by_token := tokens_first(whole, side.axes, torch.Size())):
        whole = by_token[0]
    return torch.atleast_2d(whole).flatten(0, -2)


def _step_tensors(side: Assembled, other: Assembled) -> list[Tensor]:
    tensors = list(side.steps.values())
    if max(len(side.steps), len(other.steps)) > 1:
        tensors = [torch.atleast_1d(tensor) for tensor in tensors]
    return [tensor for tensor in tensors if tensor.numel()] or tensors[:1]


def _step_axis(axes: Axes | None, otherwise: tuple[str, ...] = ()) -> int:
    return find_axis(axes, *TOKEN_NAMES, *otherwise) or 0


def _step_axes(
    x_axes: Axes | None, y_axes: Axes | None, xs: list[Tensor], ys: list[Tensor]
) -> tuple[int, int]:
    if x_axes and y_axes:
        first = next(filter(None, x_axes), ())
        return _step_axis(x_axes, first), _step_axis(y_axes, first)
    extra = extra_leading_axes(xs[0], ys[0])
    if x_axes or y_axes:
        axis = _step_axis(y_axes) if y_axes else _step_axis(x_axes) - extra
    else:
        varying = {at - extra for at in _varying_axes(xs)} | _varying_axes(ys)
        axis = varying.pop() if len(varying) == 1 else 0
    axis = axis if 0 <= axis < min(xs[0].ndim - extra, ys[0].ndim) else 0
    return axis + extra, axis


def _varying_axes(tensors: list[Tensor]) -> set[int]:
    sizes = zip(*(tensor.shape for tensor in tensors), strict=False)
    return {axis for axis, along in enumerate(sizes) if len(set(along)) > 1}


def _align_axes(x: Tensor, x_axes: Axes | None, y: Tensor, y_axes: Axes | None, notes: Notes) -> Aligned:
    if not (x_axes and y_axes):
        known = y_axes or (x_axes and x_axes[extra_leading_axes(x, y) :])
        return Aligned(x, y, known if known and len(known) == y.ndim else None)
    common = common_axes(x_axes, y_axes)
    if common is None:
        notes.error("axes", f"the baseline's axes '{describe(x_axes)}' cannot become '{describe(y_axes)}'")
        return Aligned(x, y, None)
    return Aligned(arrange(x, x_axes, common), arrange(y, y_axes, common), common)


def _cut(aligned: Aligned, axis: int, notes: Notes) -> Aligned:
    x, y = aligned.expected, aligned.actual
    extra = extra_leading_axes(x, y)
    x_shape = x.shape[extra:]
    if not y.ndim or len(x_shape) != y.ndim:
        return aligned
    if x_shape[:axis] + x_shape[axis + 1 :] != y.shape[:axis] + y.shape[axis + 1 :]:
        return aligned
    length = min(x_shape[axis], y.shape[axis])
    shares = _report_dropped(length, x_shape[axis], y.shape[axis], "were cut off", notes)
    return Aligned(x.narrow(axis + extra, 0, length), y.narrow(axis, 0, length), aligned.axes, shares)


def _by_token(side: Assembled, rows: TokenRows) -> tuple[dict[int, Tensor], Axes | None] | None:
    """The side's steps with a row for each token, and their axes; None if it has no token axis."""
    steps, axes = {}, None
    for step, tensor in side.steps.items():
        ids_shape = rows.ids_shapes.get(step)
        if ids_shape is None and not side.axes:
            return None
        found = tokens_first(tensor, side.axes, ids_shape or torch.Size())
        if found is None:
            return None
        steps[step], axes = found
        if ids_shape is not None and len(steps[step]) < ids_shape.numel():
            raise LayoutError(
                f"the {side.label}'s step {step} has {len(steps[step])} rows for {ids_shape.numel()} ids"
            )
    return steps, axes


def _report_dropped(
    compared: int, expected: int, actual: int, fate: str, notes: Notes
) -> tuple[float, float]:
    if compared == expected == actual:
        return 1.0, 1.0
    counts = f"of the baseline's {expected:,} tokens and the target's {actual:,}"
    if compared:
        notes.gap("dropped_tokens", f"compared {compared:,} {counts}; the rest {fate}")
    else:
        notes.error("zero_tokens", f"compared none {counts}; all {fate}")
    return compared / max(expected, 1), compared / max(actual, 1)
