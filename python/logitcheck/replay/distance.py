"""Each row's relative error, by the kind of tensor."""

import math

import numpy as np
import torch
from torch import Tensor

from logitcheck.ops.difference import difference
from logitcheck.replay.matching import middle, on_kernel_device, row_errors
from logitcheck.replay.points import Kind

_SHIFTED = 0.02  # an error of the logits beyond any rounding
_SHIFT_COLUMNS = 4096


def errors_between(actual: Tensor, expected: Tensor, kind: Kind) -> np.ndarray:
    if kind == "indices":
        return (actual.to(expected.device) != expected).any(1).cpu().double().numpy()
    if kind != "logits":
        return row_errors(actual, expected, pooled=kind == "pooled")
    # Over the shared vocabulary. A row may be shifted by a constant, as in logprobs.
    width = min(actual.shape[1], expected.shape[1])
    actual, expected = actual[:, :width], expected[:, :width].to(actual.device)
    errors = row_errors(actual, expected)
    if middle(errors) > _SHIFTED:
        shifts = (actual[:, :_SHIFT_COLUMNS].float() - expected[:, :_SHIFT_COLUMNS]).nanmean(1, keepdim=True)
        errors = np.minimum(errors, row_errors(actual - shifts, expected))
    return errors


def errors_at_the_end(actual: Tensor, expected: Tensor, kind: Kind) -> np.ndarray:
    """For what the user gets, in which NaN is wrong even if both sides have it."""
    errors, rows = errors_between(actual, expected, kind), on_kernel_device(actual)
    if actual.is_floating_point() and difference(rows, rows).x.nan:
        errors[torch.isnan(rows).any(1).cpu().numpy()] = math.inf
    return errors
