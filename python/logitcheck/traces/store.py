"""Where activations wait: in memory up to a budget, and in a temporary file beyond it."""

import ctypes
import math
import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO

import torch
from torch import Tensor

from logitcheck.errors import InputError, reason
from logitcheck.memory import release_freed_memory

ACTIVATION_MEMORY, ACTIVATION_LIMIT = 256 << 20, 4 << 30

_BYTES_BETWEEN_TRIMS = 256 << 20

_memcmp = ctypes.CDLL(None).memcmp  # seven times as fast as torch.equal
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class StoreError(InputError):
    """Not to be taken for a failure of the model in whose call it arises."""


class TooLargeError(StoreError):
    def __init__(self, needed: int, limit: float) -> None:
        super().__init__(needed, limit)
        self.needed, self.limit = needed, limit

    def __str__(self) -> str:
        return (
            f"the activations need {self.needed / self.limit:.3g} times the room that activation_limit gives "
            "them; use smaller inputs, or raise it"
        )


class Store:
    """Past `limit` bytes it only counts, so that the model can finish its call. `check` then raises."""

    def __init__(self, memory: int, limit: float = math.inf) -> None:
        self.size = 0
        self._room, self._limit = memory, limit
        self._file: IO[bytes] | None = None
        self._untrimmed = 0

    @property
    def is_full(self) -> bool:
        return self.size > self._limit

    def check(self) -> None:
        if self.is_full:
            self.close()  # the error may keep us alive for a while
            raise TooLargeError(self.size, self._limit)

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Keep a copy, which the returned function gives."""
        self.size += tensor.nbytes
        if self.is_full:
            return partial(torch.zeros, (), device="cpu")
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            copy = tensor.clone(memory_format=torch.contiguous_format)
            return lambda: copy
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="logitcheck-")  # noqa: SIM115
            offset = self._file.seek(0, 2)
            write_tensor(self._file, tensor)
            self._file.flush()
        except OSError as error:
            raise StoreError(
                f"cannot keep activations in {tempfile.gettempdir()}: {reason(error)}; "
                "set TMPDIR to a larger disk, or lower activation_limit"
            ) from error
        self._count(tensor.nbytes)
        return partial(self._read, self._file, offset, tensor.shape, tensor.dtype)

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _read(self, file: IO[bytes], offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        file.seek(offset)
        file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
        self._count(tensor.nbytes)
        return tensor

    def _count(self, passing_bytes: int) -> None:
        self._untrimmed += passing_bytes
        if self._untrimmed > _BYTES_BETWEEN_TRIMS:
            self._untrimmed = 0
            release_freed_memory()


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Here NaN equals itself, and the sign of a zero does not count."""
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if is_host_array(one) and is_host_array(other):
        return same_bytes(one, other) or torch.equal(one, other)
    one, bits = one.to(other.device), getattr(torch, f"int{8 * one.itemsize}")
    return torch.equal(one, other) or torch.equal(one.view(bits), other.view(bits))


def is_host_array(tensor: Tensor) -> bool:
    """Whether its values are the bytes at its address, in order."""
    is_array = tensor.is_cpu and type(tensor) is Tensor and tensor.is_contiguous() and not tensor.is_neg()
    return is_array and tensor.data_ptr() != 0  # a model may free a tensor's storage


def same_bytes(one: Tensor, other: Tensor) -> bool:
    """For two host arrays, whatever their shapes."""
    return (size := one.nbytes) == other.nbytes and not _memcmp(one.data_ptr(), other.data_ptr(), size)


def write_tensor(file: IO[bytes], tensor: Tensor) -> None:
    dense = tensor.detach().cpu().resolve_neg().contiguous()
    file.write(_bytes_of(dense))


def _bytes_of(tensor: Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
