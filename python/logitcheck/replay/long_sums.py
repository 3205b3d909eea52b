"""The noise of a long sum in float32, which depends on the order of its terms.

A library chooses that order by the shapes. For the gradient that an LM head gives back, MKL's error is ten
times as large on two or three rows as on eight.
A float32 baseline has the reference's shapes, and so never shows this. It is therefore given the error of the
plainest order, one term after another, as measured on its own values.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_LONG = 8192  # terms; a shorter sum stays within float32's least floor in any order
_SAMPLED_COLUMNS = 32
_ROWS_AT_ONCE = 64
# For each matrix product, the place of the first of its two factors among the arguments.
_PRODUCTS: dict[Any, int] = {
    **dict.fromkeys((linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm), 0),
    **dict.fromkeys((torch.addmm, Tensor.addmm), 1),
}


class SequentialSums(TorchFunctionMode):
    """Adds that error to each float32 product with a matrix, and to the gradient of its other factor."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        at = _PRODUCTS.get(function)
        if at is None or len(args) < at + 2 or set(kwargs or ()) - {"bias"}:
            return result
        rows, matrix = args[at : at + 2]
        # Only the matrix's shape is read at first, since anything else makes a 16-bit weight widen whole.
        if not (_is_dense_float32(result) and _is_dense_float32(rows) and len(matrix.shape) == 2):
            return result
        terms, columns = matrix.shape[:: -1 if function is linear else 1]
        has_gradient = rows.requires_grad and torch.is_grad_enabled()
        if max(terms, columns if has_gradient else 0) < _LONG or not _is_dense_float32(matrix):
            return result
        return result + _Errors.apply(rows, (matrix.T if function is linear else matrix).detach())


class _Errors(torch.autograd.Function):
    """It saves no tensor through autograd, since checkpointing runs the model again without it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        ctx.sample, ctx.width = _sampled(matrix.T), len(matrix)
        return _errors(rows, _sampled(matrix), matrix.shape[1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _errors(gradients[0], ctx.sample, ctx.width), None


def _is_dense_float32(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and not value.is_nested
    return is_plain and value.dtype == torch.float32 and value.layout == torch.strided and value.numel() > 0


def _sampled(matrix: Tensor) -> np.ndarray | None:
    """Some evenly spaced columns. None if the sum down a column is short."""
    if len(matrix) < _LONG:
        return None
    return matrix[:, :: -(-matrix.shape[1] // _SAMPLED_COLUMNS)].cpu().numpy().copy()


def _errors(rows: Tensor, sample: np.ndarray | None, width: int) -> Tensor:
    """Of a product that is `width` columns wide. The sampled columns stand for all."""
    shape = (*rows.shape[:-1], width)
    if sample is None:
        return rows.new_zeros(()).expand(shape)
    parts, exact = [], sample.astype(np.float64)
    for chunk in rows.detach().reshape(-1, len(sample)).split(_ROWS_AT_ONCE):
        values = chunk.cpu().contiguous().numpy()
        with np.errstate(all="ignore"):
            parts.append(np.einsum("ik,kj->ij", values, sample) - values @ exact)  # einsum adds in sequence
    errors = torch.from_numpy(np.concatenate(parts)).to(rows).nan_to_num(0, 0, 0)
    return errors.repeat(1, -(-width // sample.shape[1]))[:, :width].reshape(shape)
