"""One side of a comparison of files: vocabulary shards, a fingerprint, lists, or a base file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.formats.arrays import dtype_name, narrow, require_float
from logitcheck.formats.fingerprint import Fingerprint
from logitcheck.formats.golden_fingerprints import table_of_contents
from logitcheck.formats.golden_record import GoldenRecord
from logitcheck.formats.llama_cpp import FLOOR_NOTE, BaseFile, BaseRows
from logitcheck.formats.stored_tensor import StoredTensor
from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.logits.base_files import BYTES_A_LOGIT
from logitcheck.ops import Logits


def without_batch_of_one(leading: Sequence[int]) -> tuple[int, ...]:
    """The leading shape that two files must share."""
    sizes = tuple(leading) or (1,)
    while len(sizes) > 1 and sizes[0] == 1:
        sizes = sizes[1:]
    return sizes


class StoredSide(ABC):
    what: str  # for messages
    name: str
    kind: str
    shape: list[int]  # whose last axis is the vocabulary, or the length of a list
    vocab_size: int | None = None
    row_bytes = 0  # in memory, while it is compared
    lengths: list[int] | None = None  # of its sequences, if its rows lie end to end
    inputs: Sequence[list[int] | None] = ()  # each sequence's tokens, where it has them
    mask: torch.Tensor | None = None
    notes: Sequence[str] = ()
    is_narrowed = False  # from float64
    starts_at_zero = True  # each sequence's first row is that of its first token

    @abstractmethod
    def rows(self, start: int, stop: int) -> Any:
        """Rows [start, stop) of the flattened leading axes."""

    def _refuse_options(self, name: str, reading: Mapping[str, Any], vocab_size: int | None) -> None:
        for key, value in reading.items():
            if (key, value) != ("vocab_size", vocab_size):
                raise InputError(
                    f"{name}: {key} cannot be applied to {self.what}; give it for the other side only"
                )


class TensorSide(StoredSide):
    def __init__(
        self, shards: list[StoredTensor], reading: Mapping[str, Any], inputs: Sequence[list[int] | None]
    ) -> None:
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
        self.vocab_size, self.inputs = self.shape[-1], inputs

    def rows(self, start: int, stop: int) -> Logits:
        windows = [shard.rows(start, stop) for shard in self._shards]
        with prefixed(self.name), as_input_error():
            return Logits([narrow(window) for window in windows], **self._reading)


class FingerprintSide(StoredSide):
    what = "a fingerprint"

    def __init__(self, fingerprint: Fingerprint, name: str, reading: Mapping[str, Any]) -> None:
        self._refuse_options(name, reading, fingerprint.vocab_size)
        self._flat = fingerprint.flatten()
        self.name, self.kind = name, f"fingerprint of {dtype_name(fingerprint.dtype)}"
        self.shape, self.vocab_size = list(fingerprint.shape), fingerprint.vocab_size
        if len(without_batch_of_one(self.shape[:-1])) == 1:  # a recorded one is flat, but knows its prompts
            self.lengths = [length for _, length in table_of_contents(fingerprint, name)]

    def rows(self, start: int, stop: int) -> Fingerprint:
        return self._flat[start:stop]


class ListSide(StoredSide):
    """Saved responses, or any golden file of logprobs. The records' rows lie end to end."""

    what = "a list of logprobs"
    lengths: list[int]
    mask: torch.Tensor

    def __init__(self, records: Iterable[GoldenRecord], name: str, reading: Mapping[str, Any]) -> None:
        self._refuse_options(name, reading, reading.get("vocab_size"))
        listed, parts = [], []
        for record in records:
            if not isinstance(record.logits, TopLogprobs):
                raise InputError(f"{name}: this is a golden file of logits; check it with logitcheck golden")
            listed.append(record)
            parts.append(record.logits)
        with prefixed(name):
            self._flat = TopLogprobs.concat(parts)
        self.name, self.lengths = name, [len(part) for part in parts]
        self.kind = f"top {self._flat.top_k} logprobs" if self._flat.top_k else "chosen tokens' logprobs"
        self.shape = [len(self._flat), self._flat.top_k]
        self.mask = torch.cat([record.mask_at(record.positions) for record in listed])
        self.notes = [record.note for record in listed if record.note]
        self.inputs = [record.tokens for record in listed]
        self.starts_at_zero = not any(record.first for record in listed)

    def add_last_rows(self) -> None:
        """Lengthen each sequence by a row that does not count."""
        rows, counts = [], []
        for part in torch.arange(len(self._flat)).split(self.lengths):
            rows += [part, part[-1:]]
            counts += [self.mask[part], torch.tensor([False])]
        self._flat, self.mask = self._flat[torch.cat(rows)], torch.cat(counts)
        self.lengths, self.shape = [length + 1 for length in self.lengths], list(self._flat.shape)

    def rows(self, start: int, stop: int) -> TopLogprobs:
        return self._flat[start:stop]


class BaseFileSide(StoredSide):
    what, kind = "a base file", "llama.cpp base file"

    def __init__(self, base: BaseFile, name: str, reading: Mapping[str, Any]) -> None:
        self._refuse_options(name, reading, base.vocab_size)
        self._base = base
        self.name, self.vocab_size = name, base.vocab_size
        self.shape = [base.chunks, base.scored, base.vocab_size]
        self.row_bytes = BYTES_A_LOGIT * base.vocab_size
        self.notes = [FLOOR_NOTE, f"a chunk's rows begin at its position {base.first}"]
        self.inputs = [base.tokens(chunk) for chunk in range(base.chunks)]

    def rows(self, start: int, stop: int) -> BaseRows:
        return self._base.rows(start, stop)
