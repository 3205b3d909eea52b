"""Turning arrays from files and other frameworks into logits that the kernels take."""

import warnings

import numpy as np
import torch

from logitcheck.errors import InputError

LOGIT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor on the array's memory where torch allows it. The caller must not write to it."""
    # NumPy has no bfloat16. JAX's is a two-byte void type, in memory and in .npy files.
    if array.dtype.kind == "V" and array.dtype.itemsize == 2 and array.dtype.names is None:
        return from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise InputError(f"an array of {array.dtype} does not hold ordinary numbers")
    if not array.dtype.isnative or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="The given NumPy array is not writable")
        return torch.from_numpy(array)


def require_float(dtype: torch.dtype) -> None:
    if dtype != torch.float64 and dtype not in LOGIT_DTYPES.values():
        raise InputError(f"logits must be float64, float32, bfloat16 or float16, not {dtype_name(dtype)}")


def narrow(logits: torch.Tensor) -> torch.Tensor:
    """float64 as float32, with finite values kept finite; the kernels' own types as they are.

    A value below float32's range is a mask: float32's lowest number has the same probability, zero.
    Any other value out of range would change the distribution, and is refused.
    """
    require_float(logits.dtype)
    if logits.dtype != torch.float64:
        return logits
    narrowed = logits.float()
    overflowed = narrowed.isinf() & logits.isfinite()
    if overflowed.any():
        lowest = torch.finfo(torch.float32).min
        peaks = narrowed.amax(-1, keepdim=True)
        harmful = overflowed & ((logits > 0) | (peaks <= lowest))
        if harmful.any():
            raise InputError(f"the logit {logits[harmful][0].item():g} does not fit in float32")
        narrowed.masked_fill_(overflowed, lowest)
    return narrowed
