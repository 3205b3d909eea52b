"""Finding a tensor in a .safetensors, .pt, .npy or .npz file. The content decides the format."""

import json
import math
import operator
import os
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from logitcheck.errors import InputError, reason
from logitcheck.formats.arrays import as_tensor, from_numpy
from logitcheck.formats.streams import NPY_MAGIC, looks_like_safetensors, spill
from logitcheck.formats.torch_file import load_torch_file

# Each call maps the tensor afresh.
Mapper = Callable[[], torch.Tensor]
# Called for the chosen tensor only, since preparing one can mean decompressing it.
_Entry = Callable[[], Mapper]

_MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_MAX_NESTING = 4
_MAX_AXES = 32  # NumPy 1's limit
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")
_SAFETENSORS_DTYPES = {
    "BOOL": "?",
    "BF16": "V2",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}
_SAFETENSORS_FLOAT8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


def list_tensors(path: str, cleanup: ExitStack) -> dict[str, _Entry]:
    """The tensors of an uncompressed file by key; a file that is one bare tensor has the key ""."""
    with open(path, "rb") as file:
        head = file.read(16)
        file.seek(0)
        if head.startswith(NPY_MAGIC):
            return {"": partial(_npy, path, 0)}
        if looks_like_safetensors(head):
            return _list_safetensors(path, file)
    if not head.startswith((b"PK", b"\x80")):
        raise InputError("not a .safetensors, .pt, .npy or .npz file")
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
        except Exception as error:  # a damaged field can name an unknown version or encoding
            raise InputError("the file is truncated or damaged") from error
        if not any(member.filename.endswith("data.pkl") for member in members):
            arrays = [member for member in members if member.filename.endswith(".npy")]
            return {array.filename[:-4]: partial(_npz_member, path, array, cleanup) for array in arrays}
    return _list_torch(path)


def _require_size(path: str, needed: int) -> None:
    if (present := os.path.getsize(path)) < needed:
        raise InputError(f"the file is truncated: it has {present:,} bytes of {needed:,}")


def _require_few_axes(count: int) -> None:
    if count > _MAX_AXES:
        raise InputError(f"the tensor has {count:,} axes, and at most {_MAX_AXES} are read")


def _raw(path: str, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any = "C") -> Mapper:
    if dtype.hasobject:
        raise InputError("it holds pickled Python objects, and loading those would run code")
    _require_few_axes(len(shape))
    if any(size <= 0 for size in shape):
        raise InputError(f"the tensor has shape {list(shape)}, so there is nothing to compare")
    _require_size(path, offset + math.prod(shape) * dtype.itemsize)

    # Read-only: the operating system refuses a private writable mapping that is larger than memory.
    def mapper() -> torch.Tensor:
        return from_numpy(np.memmap(path, dtype, "r", offset, shape, order))

    if dtype.isnative:
        return mapper
    swapped = mapper()
    return lambda: swapped


def _list_safetensors(path: str, file: IO[bytes]) -> dict[str, _Entry]:
    length = int.from_bytes(file.read(8), "little")

    def prepare(name: str, shape: tuple[int, ...], start: int, stop: int) -> Mapper:
        if name in _SAFETENSORS_FLOAT8:
            as_bytes = prepare("U8", shape, start, stop)
            return lambda: as_bytes().view(_SAFETENSORS_FLOAT8[name])
        if name not in _SAFETENSORS_DTYPES:
            raise InputError(f"tensors of type {name} are not supported")
        _require_few_axes(len(shape))
        dtype = np.dtype(_SAFETENSORS_DTYPES[name])
        if start < 0 or stop - start != math.prod(shape) * dtype.itemsize:
            raise InputError("the safetensors header is damaged")
        return _raw(path, 8 + length + start, dtype, shape)

    entries: dict[str, _Entry] = {}
    end = 0
    try:
        header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            start, stop, *shape = map(operator.index, [*entry["data_offsets"], *entry["shape"]])
            entries[key] = partial(prepare, str(entry["dtype"]), tuple(shape), start, stop)
            end = max(end, stop)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError("the safetensors header is truncated or damaged") from error
    _require_size(path, 8 + length + end)
    return entries


def _npy(path: str, offset: int) -> Mapper:
    with open(path, "rb") as file:
        file.seek(offset)
        try:
            is_first_version = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_fortran, dtype = read(file)
        except Exception as error:  # NumPy lets the errors of Python's own parser through
            raise InputError(f"the .npy header is truncated or damaged ({reason(error)})") from error
        return _raw(path, file.tell(), dtype, shape, "F" if is_fortran else "C")


def _npz_member(path: str, member: zipfile.ZipInfo, cleanup: ExitStack) -> Mapper:
    try:
        if member.compress_type != zipfile.ZIP_STORED:
            with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
                return _npy(spill(stream, cleanup), 0)
        with open(path, "rb") as file:
            file.seek(member.header_offset)
            lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
            return _npy(path, file.tell() + sum(lengths))
    except InputError:
        raise
    except Exception as error:  # each method of compression has errors of its own
        raise InputError(f"the file is damaged, or cannot be unpacked ({reason(error)})") from error


def _list_torch(path: str) -> dict[str, _Entry]:
    def load() -> dict[str, torch.Tensor | np.ndarray]:
        try:
            return dict(_walk(load_torch_file(path), ()))
        except InputError as error:
            raise InputError(str(error).removeprefix(f"{path}: ")) from error

    def prepare(key: str, value: Any) -> Mapper:
        _require_few_axes(value.ndim)
        if isinstance(value, np.ndarray):
            return lambda: from_numpy(value)
        if value.layout != torch.strided or value.is_nested or value.is_meta:
            raise InputError("the tensor is not an ordinary dense one")
        return lambda: as_tensor(load()[key]).detach()

    return {key: partial(prepare, key, value) for key, value in load().items()}


def _walk(value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, torch.Tensor | np.ndarray]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield ".".join(map(str, keys)), value
    elif isinstance(value, Mapping | list | tuple) and len(keys) < _MAX_NESTING:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(item, (*keys, key))
