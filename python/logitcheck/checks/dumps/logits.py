"""Which tensors are logits, and the comparison of their distributions."""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.dims import TOKEN_NAMES, Axes, find_axis
from logitcheck.checks.dumps.read.index import DumpFile
from logitcheck.checks.dumps.read.load import load_dump
from logitcheck.checks.dumps.read.names import GRADIENT_PREFIX, PARAMETER_PREFIX, is_named_logits
from logitcheck.checks.dumps.sides import given_dims
from logitcheck.errors import InputError, LayoutError
from logitcheck.logits.comparison import compare
from logitcheck.logits.result import Comparison
from logitcheck.logits.top_tokens import Decode
from logitcheck.ops.arguments import FLOAT_DTYPES
from logitcheck.verdict.limits import Limits


class Words(NamedTuple):
    """What a report needs to show logits as text."""

    input_ids: Tensor | None
    decode: Decode | None


def vocabulary_axis(name: str, axes: Axes | None, options: Options) -> int | None:
    """The axis `v`, or the last axis of a name that `--logits` selects."""
    axis = axes.index(("v",)) if axes and ("v",) in axes else None
    if options.logits_names.search(name):
        return -1 if axis is None else axis
    # An embedding matrix and a gradient have this axis too, but a softmax over it means nothing.
    if name.startswith((GRADIENT_PREFIX, PARAMETER_PREFIX)) or find_axis(axes, "h") is not None:
        return None
    return axis


def holds_logits(file: DumpFile, label: str, options: Options) -> bool:
    """By its name or its dims, for a file that was not compared."""
    dims = given_dims(file, label, options)
    with suppress(InputError, LayoutError):
        dims = dims or load_dump(file, trust_pickle=options.trust_pickle).dims
    axis = vocabulary_axis(file.name, dims.axes if dims else None, options)
    return is_named_logits(file.name) or axis is not None


class LogitSides:
    """A bundle's tensors as `compare` takes them, with the tokens and the vocabulary last."""

    def __init__(
        self,
        actual: Tensor,
        expected: Tensor,
        noise: Tensor | None,
        axis: int,
        axes: Axes | None,
        words: Words,
    ) -> None:
        axis, token = axis % actual.ndim, find_axis(axes, *TOKEN_NAMES)
        self._moved = [axis] if token in (None, axis) else [token, axis]
        self._sides = self._arranged(actual), self._arranged(expected)
        self._baseline = None if noise is None else self._arranged(noise)
        fits = words.input_ids is not None and words.input_ids.shape == self._sides[0].shape[:-1]
        self._words = words if fits else words._replace(input_ids=None)

    @staticmethod
    def fit(actual: Tensor, expected: Tensor, axis: int) -> bool:
        """What has no elements, a single column, or values that are not real cannot be logits."""
        has_columns = actual.ndim > 0 and actual.numel() > 0 and actual.shape[axis] > 1
        return has_columns and expected.is_floating_point() and actual.is_floating_point()

    def compare(self, limits: Limits, *, finite_rows_only: bool = False) -> Comparison:
        # The run as a whole reviews its noise run, and dumps are compared column by column.
        given: dict[str, Any] = {"skip": ("baseline", "ids"), **self._words._asdict()}
        run = partial(compare, *self._sides, baseline=self._baseline, limits=limits, **given)
        found = run()
        finite = ~found.kl.isnan()
        if finite_rows_only and finite.any() and not finite.all():
            return run(mask=finite.to(self._sides[0].device))
        return found

    def _arranged(self, tensor: Tensor) -> Tensor:
        tensor = torch.atleast_2d(tensor.movedim(self._moved, list(range(-len(self._moved), 0))))
        return tensor if tensor.dtype in FLOAT_DTYPES else tensor.float()
