"""Our own stored files: safetensors, with a format's name, its version and a checksum in the header."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from logitcheck.errors import InputError, reason
from logitcheck.formats.atomic import atomic_path
from logitcheck.formats.streams import LFS_POINTER

_Value = TypeVar("_Value")


class FileFormat(NamedTuple):
    name: str
    version: int
    what: str  # for messages

    def save(
        self, path: str | os.PathLike[str], header: dict[str, str], tensors: Mapping[str, Tensor]
    ) -> None:
        """The file appears whole or not at all."""
        header = {"format": self.name, "version": str(self.version), **header}
        copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
        with atomic_path(path) as temporary:
            save_file(copies, temporary, {**header, "crc32": _checksum(header, copies)})

    def matches(self, path: str | os.PathLike[str]) -> bool:
        """Whether the file's header names this format, of any version."""
        try:
            with safe_open(path, "np") as file:  # "pt" maps the file writable, which a huge one cannot be
                return (file.metadata() or {}).get("format") == self.name
        except (SafetensorError, OSError):
            return False

    def load(self, path: str | os.PathLike[str], build: Callable[..., _Value]) -> _Value:
        """`build(header, **tensors)`. A damaged, newer or foreign file is an InputError that says which."""
        with open(path, "rb") as raw:
            if raw.peek().startswith(LFS_POINTER):
                raise InputError("this is a Git LFS pointer, not the data; run git lfs pull")
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                if header.get("format") != self.name:
                    raise InputError(f"a safetensors file, but not {self.what}")
                if (version := int(header["version"])) > self.version:
                    raise InputError(
                        f"format {version} is newer than this logitcheck reads; upgrade logitcheck"
                    )
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if header.pop("crc32") != _checksum(header, tensors):
                raise ValueError("its checksum does not match its contents")
            return build(header, **tensors)
        except InputError:
            raise
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            damage = f"it lacks a valid {error}" if isinstance(error, KeyError) else reason(error)
            raise InputError(f"damaged, or not {self.what}: {damage}") from error


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    crc = zlib.crc32(json.dumps([header, shapes], sort_keys=True).encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
