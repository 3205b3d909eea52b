"""A tensor in a file, read a window of rows at a time."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from logitcheck.errors import InputError, prefixed
from logitcheck.formats.tensor_files import Mapper, list_tensors

_BAND_BYTES = 2**27
_KEYS_LISTED = 8


class StoredTensor:
    """Every window has a mapping of its own, so its pages leave memory when the window is dropped."""

    def __init__(self, name: str, mapper: Mapper) -> None:
        self.name = name
        self.whole = mapper
        tensor = mapper()
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self._column_bytes = tensor.stride(-1) * tensor.element_size() if tensor.dim() else 0
        if not tensor.numel():
            raise InputError(f"the tensor has shape {list(self.shape)}, so there is nothing to compare")

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """Rows [start, stop) of the flattened leading axes."""
        tensor = self.whole()
        if tensor.is_contiguous():
            window = tensor.view(-1, self.shape[-1])[start:stop]
            return window.clone() if window.data_ptr() % window.element_size() else window
        # In Fortran order a row is spread over the whole file, so copy a band of columns at a time.
        leading = self.shape[:-1] or (1,)
        flat = torch.arange(start, stop, device="cpu")
        index = tuple(flat // math.prod(leading[axis + 1 :]) % size for axis, size in enumerate(leading))
        window = tensor.new_empty(stop - start, self.shape[-1])
        band = max(1, _BAND_BYTES // max(1, self._column_bytes))
        for column in range(0, self.shape[-1], band):
            columns = slice(column, column + band)
            window[:, columns] = torch.atleast_2d(self.whole())[..., columns][index]
        return window


def open_tensor(
    path: str, name: str, key: str | None, usual_keys: Sequence[str], cleanup: ExitStack
) -> StoredTensor:
    """The tensor at `key`; without one, the file's only tensor or the first of `usual_keys` it has.

    `path` is an uncompressed file, and `name` is what messages call it.
    """
    with prefixed(name):
        entries = list_tensors(path, cleanup)
        if not entries:
            raise InputError("the file holds no tensor")
        if key is None:
            candidates = entries if len(entries) == 1 else filter(entries.__contains__, usual_keys)
            key = next(iter(candidates), None)
        if key is None or key not in entries:
            keys = list(entries)
            listed = ", ".join(map(repr, keys[:_KEYS_LISTED])) + (", ..." if len(keys) > _KEYS_LISTED else "")
            problem = "choose a tensor as FILE:KEY" if key is None else f"there is no tensor {key!r}"
            raise InputError(f"{problem}; the file holds {'one without a key' if keys == [''] else listed}")
        return StoredTensor(f"{name}:{key}" if key else name, entries[key]())
