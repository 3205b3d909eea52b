"""Checks of single arguments. They run before any collective, so a mistake cannot leave a rank waiting."""

import operator
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from logitcheck.ops.collectives import can_raise_on
from logitcheck.ops.dtensors import is_dtensor, local_part

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # least precise first


def require_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {dtype}")


def require_float_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(tensor).__name__}")
    require_float_dtype(name, tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested or is_dtensor(tensor):
        raise TypeError(f"{name} must be a dense tensor: not sparse, nested, or a DTensor in a list")
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got a scalar")


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return value if isinstance(value, int) else operator.index(value)


def share(name: str, value: Any) -> float:
    if isinstance(value, bool) or (not isinstance(value, (float, int)) and not isinstance(value, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
    return float(value)


def sent_to(tensor: Tensor, device: torch.device) -> Tensor:
    """A small tensor on a device. From memory that is not pinned, the copy might wait for the GPU."""
    if device.type not in ("cpu", "meta") and can_raise_on(tensor):
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def checked_k(k: Any, vocab_size: int) -> int:
    k = integer("k", k)
    if not 0 <= k <= vocab_size:
        raise ValueError(f"k must be between 0 and the vocabulary size {vocab_size}, got {k}")
    return k


def checked_ids(ids: Any, leading: tuple[int, ...], device: torch.device) -> tuple[Tensor, bool]:
    """Ids as contiguous int64 `[..., m]`, and whether they came without that last axis."""
    ids = local_part(ids)
    if not isinstance(ids, Tensor):
        raise TypeError(f"token ids must be a torch tensor, got {type(ids).__name__}")
    if ids.dtype != torch.int64 and (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool):
        raise TypeError(f"token ids must be integers, got {ids.dtype}")
    if ids.device != device:
        raise ValueError(f"token ids are on {ids.device}, but the logits are on {device}")
    one_a_row = ids.ndim == len(leading)
    if tuple(ids.shape if one_a_row else ids.shape[:-1]) != leading:
        raise ValueError(
            f"token ids have shape {list(ids.shape)}, but the logits' rows have shape {list(leading)}; "
            "expected that shape, with or without one more axis"
        )
    return (ids.unsqueeze(-1) if one_a_row else ids).long().contiguous(), one_a_row
