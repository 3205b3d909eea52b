"""Reading `torch.save` files without running code from them."""

import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from logitcheck.errors import InputError, prefixed, reason
from logitcheck.formats.repetition import refuse_repetition
from logitcheck.formats.streams import ZIP_MAGIC


def _numpy_globals() -> list[Any]:
    builders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float32(0).__reduce__()[0]}
    return [
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"},
        # NumPy 2 renamed the module, and files from before and after are both in use.
        *(
            (builder, f"numpy.{core}.multiarray.{name}")
            for name, builder in builders.items()
            for core in ("core", "_core")
        ),
    ]


_NUMPY_GLOBALS = _numpy_globals()
_SAFE_GLOBALS_LOCK = threading.Lock()  # torch has one list of them for the whole process


class UnsafeFileError(InputError):
    """The file holds objects that can only be rebuilt by running code that it names."""


def load_torch_file(path: str | os.PathLike[str], *, trust_pickle: bool = False) -> Any:
    """What was saved, on the CPU, with tensors mapped from the file.

    Only tensors, plain containers and NumPy values load, unless `trust_pickle` lets the file run code.
    """
    try:
        with open(path, "rb") as file:
            magic = file.read(len(ZIP_MAGIC))
    except OSError as error:
        raise InputError(f"{path}: {reason(error)}") from error
    if not magic:
        raise InputError(f"{path}: the file is empty")
    if magic.startswith(pickle.PROTO) and not trust_pickle:
        raise UnsafeFileError(
            f"{path}: a plain pickle or torch's pre-1.6 format, and loading those could run code"
        )
    try:
        with _numpy_allowed():
            loaded = torch.load(
                os.fspath(path), map_location="cpu", weights_only=not trust_pickle, mmap=magic == ZIP_MAGIC
            )
    except Exception as error:  # a damaged pickle can raise nearly anything
        if isinstance(error, pickle.UnpicklingError) and not trust_pickle:
            raise UnsafeFileError(
                f"{path}: {_refused(path)}; only tensors, NumPy arrays and plain containers are read"
            ) from error
        raise InputError(
            f"{path}: truncated, damaged, larger than memory or not written by torch.save ({reason(error)})"
        ) from error
    with prefixed(path):
        refuse_repetition(loaded)
    return loaded


def _refused(path: str | os.PathLike[str]) -> str:
    # The listing fails on a damaged file, and misses NumPy arrays of objects.
    with _numpy_allowed(), suppress(Exception):
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return f"loading it would run code ({', '.join(sorted(names))})"
    return "it is damaged, or loading it would run code"


@contextmanager
def _numpy_allowed() -> Iterator[None]:
    with _SAFE_GLOBALS_LOCK:
        # Leaving the context forgets what it added, so leave out what the user has already allowed.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([entry for entry in _NUMPY_GLOBALS if entry not in allowed]):
            yield
