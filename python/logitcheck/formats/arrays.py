"""Turning arrays from files and other frameworks into logits that the kernels take."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from logitcheck.errors import InputError

LOGIT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(value: Any) -> Any:
    """A NumPy or JAX array as a tensor, which the caller must not write to. Anything else as it is."""
    is_array = hasattr(value, "__array__") and not isinstance(value, torch.Tensor)
    return from_numpy(np.asarray(value)) if is_array else value


def logits_in(output: Any) -> Any:
    """The logits of a model's output object or dictionary. Anything else as it is."""
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A tensor on the array's memory where torch allows it. The caller must not write to it."""
    # NumPy has no bfloat16. JAX's is a two-byte void type, in memory and in .npy files.
    if array.dtype.kind == "V" and array.dtype.itemsize == 2 and array.dtype.names is None:
        return from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.name.startswith("float8"):  # JAX's, in more kinds than torch has
        return from_numpy(array.astype(np.float32)).bfloat16()
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise InputError(f"an array of {array.dtype} does not hold ordinary numbers")
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    # torch warns of a read-only array, and a warning filter would be the whole process's.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def require_float(dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        raise InputError(
            f"logits must be float64, float32, bfloat16, float16 or float8, not {dtype_name(dtype)}"
        )


def narrow(logits: torch.Tensor) -> torch.Tensor:
    """float64 as float32, with finite values kept finite; float8 as bfloat16, which holds it exactly.

    A value below float32's range is a mask: float32's lowest number has the same probability, zero.
    Any other value out of range would change the distribution, and is refused.
    """
    require_float(logits.dtype)
    if logits.dtype != torch.float64:
        return logits.bfloat16() if is_float8(logits.dtype) else logits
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
