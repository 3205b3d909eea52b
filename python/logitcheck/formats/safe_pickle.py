"""Unpickling plain containers and NumPy arrays, and nothing else.

The pickle never gets NumPy's own constructors, which can be made to build object arrays from raw
bytes. It fills in the inert stand-ins below, and arrays come from `np.frombuffer` on numeric types.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from logitcheck.errors import InputError, reason
from logitcheck.formats.repetition import refuse_repetition


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self._code = code
        self._byte_order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._byte_order = state[1]

    def numeric(self) -> np.dtype[Any] | None:
        if not re.fullmatch(r"[biuf][1248]", self._code):
            return None
        return np.dtype(self._code).newbyteorder(self._byte_order)


class PickledArray:
    """`.array` is the NumPy array, or None if it held anything but numbers."""

    def __init__(self, *_: object) -> None:
        self.array: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C").array


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> PickledArray:
    result = PickledArray()
    if (numeric := dtype.numeric()) is not None:
        flat = np.frombuffer(data, numeric)
        result.array = (
            flat.reshape(shape).transpose(axes) if order == "K" else flat.reshape(shape, order=order)
        )
    return result


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    numeric = dtype.numeric()
    return None if numeric is None else np.frombuffer(data, numeric).item()


def _latin1_bytes(text: str = "", _encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": PickledArray,
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    # How protocol 2 spells bytes.
    "_codecs.encode": _latin1_bytes,
    "__builtin__.bytes": _latin1_bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if allowed is None:
            raise InputError(
                f"loading it would run code ({module}.{name}); "
                "only plain containers and NumPy arrays are read from a pickle"
            )
        # A fresh wrapper, so that the pickle cannot set attributes on anything of ours.
        return lambda *arguments: allowed(*arguments)


def load_pickles(stream: io.BufferedReader) -> Iterator[Any]:
    """Each object in the stream: a file written by several `pickle.dump` calls holds several."""
    while stream.peek():
        try:
            loaded = _Unpickler(stream).load()
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise InputError(f"the pickle is truncated or damaged ({reason(error)})") from error
        refuse_repetition(loaded)
        yield loaded
