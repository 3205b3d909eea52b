"""One side of a comparison of files: vocabulary shards, or a fingerprint."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.formats.arrays import dtype_name, narrow, require_float
from logitcheck.formats.fingerprint import Fingerprint, is_fingerprint_file
from logitcheck.formats.locations import Location
from logitcheck.formats.stored_tensor import StoredTensor, open_tensor
from logitcheck.formats.streams import mappable_path
from logitcheck.ops import Logits


def without_batch_of_one(leading: Sequence[int]) -> tuple[int, ...]:
    """The leading shape that two files must share."""
    sizes = tuple(leading) or (1,)
    while len(sizes) > 1 and sizes[0] == 1:
        sizes = sizes[1:]
    return sizes


class TensorSide:
    def __init__(self, shards: list[StoredTensor], reading: Mapping[str, Any]) -> None:
        for shard in shards:
            with prefixed(shard.name):
                require_float(shard.dtype)
                if not shard.shape:
                    raise InputError("it holds a single number, not logits")
                if without_batch_of_one(shard.shape[:-1]) != without_batch_of_one(shards[0].shape[:-1]):
                    raise InputError(
                        f"the shape {list(shard.shape)} does not go with {list(shards[0].shape)} in "
                        f"{shards[0].name}; shards may differ only in their last axis"
                    )
        self._shards, self._reading = shards, reading
        self.name = ", ".join(shard.name for shard in shards)
        self.kind = "+".join(dict.fromkeys(dtype_name(shard.dtype) for shard in shards))
        self.is_narrowed = any(shard.dtype == torch.float64 for shard in shards)
        self.row_bytes = sum(shard.shape[-1] * shard.dtype.itemsize for shard in shards)
        self.shape = [*shards[0].shape[:-1], self.rows(0, 1).shape[-1]]

    def rows(self, start: int, stop: int) -> Logits:
        windows = [shard.rows(start, stop) for shard in self._shards]
        with prefixed(self.name), as_input_error():
            return Logits([narrow(window) for window in windows], **self._reading)


class FingerprintSide:
    is_narrowed = False
    row_bytes = 0

    def __init__(self, fingerprint: Fingerprint, name: str, reading: Mapping[str, Any]) -> None:
        changed = [
            key for key, value in reading.items() if (key, value) != ("vocab_size", fingerprint.vocab_size)
        ]
        if changed:
            raise InputError(
                f"{name}: {changed[0]} cannot be applied to a fingerprint; give it for the other side only"
            )
        self.fingerprint = fingerprint
        self._flat = fingerprint.flatten()
        self.name = name
        self.kind = f"fingerprint of {dtype_name(fingerprint.dtype)}"
        self.shape = list(fingerprint.shape)

    def rows(self, start: int, stop: int) -> Fingerprint:
        return self._flat[start:stop]


StoredSide = TensorSide | FingerprintSide


def open_side(locations: Sequence[Location], reading: Mapping[str, Any], cleanup: ExitStack) -> StoredSide:
    shards = []
    for name, key in locations:
        path = mappable_path(name, cleanup)
        if not is_fingerprint_file(path):
            shards.append(open_tensor(path, name, key, ["logits"], cleanup))
        elif len(locations) > 1:
            raise InputError(f"{name}: a fingerprint covers the whole vocabulary and cannot be a shard")
        else:
            with as_input_error():
                return FingerprintSide(Fingerprint.load(path), name, reading)
    return TensorSide(shards, reading)
