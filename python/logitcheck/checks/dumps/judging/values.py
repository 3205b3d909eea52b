"""Comparing values that are not tensors, on every rank and step that dumped them."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch

from logitcheck.checks.dumps.layout.unshard import data_parallel_groups
from logitcheck.checks.dumps.read.load import Dump, group_dumps
from logitcheck.checks.dumps.tensors.measure import measure
from logitcheck.report.text import printable
from logitcheck.verdict.notes import Notes

_SHOWN_LENGTH = 2000


def compare_values(expected: list[Dump], actual: list[Dump], notes: Notes) -> dict[str, Any]:
    """The fields of a `non_tensor` record. It shows the first pair that differs, if any does."""
    xs, ys = _busy_ranks_by_step(expected), _busy_ranks_by_step(actual)
    if len(xs) != len(ys):
        # Steps do not correspond, so past the first all that can be asked is that nothing is new.
        rest = _first_mismatch([*chain(*xs)], [*chain(*ys)], by_rank=False)
        xs, ys = xs[:1], ys[:1]
        if rest and not _first_mismatch(xs[0], ys[0]):
            notes.gap("dropped_steps", "only the first step was compared; later ones hold other values")
    mismatch = next(filter(None, map(_first_mismatch, xs, ys)), None)
    x, y = mismatch or (xs[0][0], ys[0][0])
    if mismatch:
        notes.error(
            "value",
            f"the baseline has {printable(repr(x.value), 60)} (step {x.file.step}, rank {x.file.rank}), "
            f"the target {printable(repr(y.value), 60)} (step {y.file.step}, rank {y.file.rank})",
        )
    return {
        "baseline_value": repr(x.value)[:_SHOWN_LENGTH],
        "target_value": repr(y.value)[:_SHOWN_LENGTH],
        "baseline_type": type(x.value).__name__,
        "target_type": type(y.value).__name__,
        "values_equal": mismatch is None,
    }


def values_equal(x: Any, y: Any) -> bool:
    """Python's `==`, but looking inside containers and arrays, and with NaN equal to NaN."""
    if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
        return x.shape == y.shape and measure(x.detach(), y.detach()).diff.max_abs_diff == 0
    x, y = (v.tolist() if isinstance(v, torch.Tensor | np.ndarray | np.generic) else v for v in (x, y))
    if isinstance(x, Mapping) and isinstance(y, Mapping):
        return x.keys() == y.keys() and all(values_equal(x[key], y[key]) for key in x)
    if any(isinstance(x, kind) and isinstance(y, kind) for kind in (list, tuple)):
        return len(x) == len(y) and all(map(values_equal, x, y))
    if isinstance(x, float) and isinstance(y, float) and math.isnan(x):
        return math.isnan(y)
    try:
        return bool(x == y)
    except Exception:  # a trusted pickle can hold anything
        return False


def _busy_ranks_by_step(dumps: list[Dump]) -> list[list[Dump]]:
    steps = group_dumps(dumps, lambda dump: dump.file.step).values()
    return [[dump for group in data_parallel_groups(step, None) for dump in group] for step in steps]


def _first_mismatch(xs: list[Dump], ys: list[Dump], *, by_rank: bool = True) -> tuple[Dump, Dump] | None:
    """Rank against rank where the counts agree; otherwise each value must occur on the other side."""
    if by_rank and len(xs) == len(ys):
        return next(((x, y) for x, y in zip(xs, ys, strict=True) if not values_equal(x.value, y.value)), None)
    for y in ys:
        if not any(values_equal(x.value, y.value) for x in xs):
            return xs[0], y
    return next(((x, ys[0]) for x in xs if not any(values_equal(x.value, y.value) for y in ys)), None)
