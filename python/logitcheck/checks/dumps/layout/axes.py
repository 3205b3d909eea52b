"""Bringing two tensors with named axes to the same axes in the same order."""

import math

from torch import Tensor

from logitcheck.checks.dumps.read.dims import Axes, find_axis
from logitcheck.errors import LayoutError


def common_axes(expected: Axes, actual: Axes) -> Axes | None:
    """The axes that both can be brought to, in the target's order: fused wherever either side is."""
    sides = _canonical(actual), _canonical(expected)
    names = [sorted(name for group in side for name in group) for side in sides]
    if names[0] != names[1]:
        return None
    groups = [group for side in sides for group in side]
    widest = (max((other for other in groups if group[0] in other), key=len) for group in sides[0])
    common = tuple(dict.fromkeys(widest))
    fits = all(any(_is_run_of(group, whole) for whole in common) for group in groups)
    return common if fits and sum(map(len, common)) == len(names[0]) else None


def arrange(tensor: Tensor, axes: Axes, wanted: Axes) -> Tensor:
    """`tensor` without its `1` axes, permuted and flattened to `wanted`, a result of `common_axes`."""
    dropped = [position for position, group in enumerate(axes) if not group]
    if any(tensor.shape[position] != 1 for position in dropped):
        raise LayoutError(f"an axis that the dims call 1 is longer, in shape {list(tensor.shape)}")
    tensor = tensor.squeeze(dropped) if dropped else tensor
    own = _canonical(axes)
    sources = [[own.index(group) for name in whole for group in own if group[0] == name] for whole in wanted]
    sizes = [math.prod(tensor.shape[position] for position in source) for source in sources]
    return tensor.permute([position for source in sources for position in source]).reshape(sizes)


def describe(axes: Axes) -> str:
    return " ".join(f"({'*'.join(group)})" if len(group) > 1 else "".join(group) or "1" for group in axes)


def _canonical(axes: Axes) -> Axes:
    """Without `1` axes, and with `s` called `t` unless that name is taken."""
    rename = {} if find_axis(axes, "t") is not None else {"s": "t"}
    return tuple(tuple(rename.get(name, name) for name in group) for group in axes if group)


def _is_run_of(group: tuple[str, ...], whole: tuple[str, ...]) -> bool:
    return any(whole[start : start + len(group)] == group for start in range(len(whole)))
