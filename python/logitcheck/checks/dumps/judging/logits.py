"""Comparing a bundle's tensors as distributions."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.dumps.read.dims import TOKEN_NAMES, Axes, find_axis
from logitcheck.logits.comparison import compare
from logitcheck.logits.result import Comparison
from logitcheck.logits.top_tokens import Decode
from logitcheck.ops.arguments import FLOAT_DTYPES
from logitcheck.verdict.limits import Limits


class InputText(NamedTuple):
    """What a report needs to show logits as text."""

    input_ids: Tensor | None
    decode: Decode | None


class LogitSides:
    """A bundle's tensors as `compare` takes them, with the tokens and the vocabulary last."""

    def __init__(
        self,
        actual: Tensor,
        expected: Tensor,
        noise: Tensor | None,
        axis: int,
        axes: Axes | None,
        text: InputText,
    ) -> None:
        axis, token = axis % actual.ndim, find_axis(axes, *TOKEN_NAMES)
        self._moved = [axis] if token in (None, axis) else [token, axis]
        self._sides = self._arranged(actual), self._arranged(expected)
        self._baseline = None if noise is None else self._arranged(noise)
        fits = text.input_ids is not None and text.input_ids.shape == self._sides[0].shape[:-1]
        self._text = text if fits else text._replace(input_ids=None)

    @staticmethod
    def fit(actual: Tensor, expected: Tensor, axis: int) -> bool:
        """What has no elements, a single column, or values that are not real cannot be logits."""
        has_columns = actual.ndim > 0 and actual.numel() > 0 and actual.shape[axis] > 1
        return has_columns and expected.is_floating_point() and actual.is_floating_point()

    def compare(self, limits: Limits, *, finite_rows_only: bool = False) -> Comparison:
        # `review_noise` checks the baseline, and a dump's columns are ids even if they happen to be sorted.
        given: dict[str, Any] = {"skip": ("baseline", "ids"), **self._text._asdict()}
        run = partial(compare, *self._sides, baseline=self._baseline, limits=limits, **given)
        found = run()
        finite = ~found.kl.isnan()
        if finite_rows_only and finite.any() and not finite.all():
            return run(mask=finite.to(self._sides[0].device))
        return found

    def _arranged(self, tensor: Tensor) -> Tensor:
        tensor = torch.atleast_2d(tensor.movedim(self._moved, list(range(-len(self._moved), 0))))
        return tensor if tensor.dtype in FLOAT_DTYPES else tensor.float()
