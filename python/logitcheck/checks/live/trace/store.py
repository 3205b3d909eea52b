"""Where the reference's activations wait: in memory up to a budget, and in a temporary file beyond it."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO

import torch
from torch import Tensor

from logitcheck.errors import InputError, reason
from logitcheck.memory import release_freed_memory

Load = Callable[[], Tensor]
_BYTES_BETWEEN_TRIMS = 256 << 20


class StoreError(InputError):
    """Not to be taken for a failure of the model in whose hook it arises."""


class Store:
    def __init__(self, budget: int) -> None:
        self._room = budget
        self._file: IO[bytes] | None = None
        self._untrimmed = 0

    def put(self, tensor: Tensor) -> Load:
        """Keep a copy. What the returned function gives must not be written to."""
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            copy = tensor.clone(memory_format=torch.contiguous_format)
            return lambda: copy
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="logitcheck-")  # noqa: SIM115
            offset = self._file.seek(0, 2)
            self._file.write(_bytes_of(tensor.contiguous().cpu()))
            self._file.flush()
        except OSError as error:
            raise StoreError(
                f"cannot keep activations in {tempfile.gettempdir()}: {reason(error)}; "
                "set TMPDIR to a larger disk, or lower max_tokens"
            ) from error
        self._count(tensor.nbytes)
        return partial(self._read, self._file, offset, tensor.shape, tensor.dtype)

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


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
