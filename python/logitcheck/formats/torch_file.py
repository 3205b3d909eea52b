"""Reading `torch.save` files without running code from them."""

import os
import pickle
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from logitcheck.errors import InputError, prefixed, reason
from logitcheck.formats.repetition import refuse_repetition

_ZIP_MAGIC = b"PK\x03\x04"


def _numpy_globals() -> list[Any]:
    builders = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float32(0).__reduce__()[0]}
    return [
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU"},
        # NumPy 2 renamed the module, and files of both ages are about.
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
            magic = file.read(len(_ZIP_MAGIC))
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
                os.fspath(path), map_location="cpu", weights_only=not trust_pickle, mmap=magic == _ZIP_MAGIC
            )
    except Exception as error:  # a damaged pickle can raise nearly anything
        needed = re.search(r"GLOBAL (\S+)|but got <class '([^']+)'>", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise UnsafeFileError(
                f"{path}: loading it would run code ({needed[1] or needed[2]}); "
                "only tensors, NumPy arrays and plain containers are read"
            ) from error
        if "unable to mmap" in str(error):
            raise InputError(
                f"{path}: torch cannot map a file that is larger than memory; save it as .safetensors"
            ) from error
        raise InputError(f"{path}: truncated, damaged or not written by torch.save") from error
    with prefixed(path):
        refuse_repetition(loaded)
    return loaded


@contextmanager
def _numpy_allowed() -> Iterator[None]:
    with _SAFE_GLOBALS_LOCK:
        # Leaving the context forgets what it added, so leave out what the user has already allowed.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([entry for entry in _NUMPY_GLOBALS if entry not in allowed]):
            yield
