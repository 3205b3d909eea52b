"""llama.cpp's files of logits: the base file of `llama-perplexity`, and the raw `.bin` of one position."""

import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logitcheck.errors import InputError
from logitcheck.formats.responses.chunks import looks_like_events
from logitcheck.formats.streams import NPY_MAGIC, ZIP_MAGIC, looks_like_safetensors

BASE_MAGIC = b"_logits_"
FLOOR_NOTE = "a base file keeps no logprob more than 16 below a row's largest, so the KL is a lower bound"

# The codes, and for each row its step, its floor, and whether code 0 hides lower values.
CodedRows = tuple[Tensor, Tensor, Tensor, Tensor]

_HEADER = struct.Struct("=8s3i")
_ROW_HEADER = 4  # two float32, counted in codes
_LARGEST_CODE = 65535
_DEPTH = 16.0  # nats below the likeliest token, where the codes end
_OTHER_MAGICS = (ZIP_MAGIC, NPY_MAGIC, b"\x80\x02\x8a\x0a", BASE_MAGIC)  # the third is torch's before 1.6


@dataclass(frozen=True)
class BaseFile:
    """A `--kl-divergence-base` file. Its rows are read when asked for, and nothing stays mapped."""

    path: str
    context: int
    vocab_size: int
    chunks: int

    @staticmethod
    def open(path: str) -> "BaseFile":
        """`path` is uncompressed, and starts with `BASE_MAGIC`."""
        with open(path, "rb") as file:
            header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        base = BaseFile(path, *_HEADER.unpack(header)[1:])
        if base.context < 3 or base.vocab_size < 2 or base.chunks < 1:
            raise InputError("the header of this llama.cpp base file is truncated or damaged")
        present, needed = os.path.getsize(path), base._row_offset(base.chunks * base.scored)
        if present != needed:
            problem = "truncated" if present < needed else "damaged"
            raise InputError(f"this llama.cpp base file is {problem}: it has {present:,} bytes of {needed:,}")
        return base

    @property
    def first(self) -> int:
        """The first position of a chunk that is scored."""
        return self.context // 2

    @property
    def scored(self) -> int:
        """How many rows each chunk has."""
        return self.context - 1 - self.first

    def tokens(self, chunk: int) -> list[int]:
        return np.fromfile(self.path, np.int32, self.context, offset=self._token_offset(chunk)).tolist()

    def rows(self, start: int, stop: int) -> "BaseRows":
        """The rows of all chunks are numbered end to end."""
        return BaseRows(self, range(start, stop))

    def targets(self, rows: range) -> Tensor:
        chunks = range(rows.start // self.scored, -(-rows.stop // self.scored))
        following = [token for chunk in chunks for token in self.tokens(chunk)[self.first + 1 :]]
        return torch.tensor(following[rows.start % self.scored :][: len(rows)])

    def read(self, rows: range) -> CodedRows:
        words = np.fromfile(
            self.path, np.uint16, len(rows) * self._row_words, offset=self._row_offset(rows.start)
        )
        words = words.reshape(len(rows), self._row_words)
        heads = torch.from_numpy(words[:, :_ROW_HEADER].copy().view(np.float32))
        steps, floors = (column.contiguous() for column in heads.split(1, dim=1))
        codes = torch.from_numpy(words)[:, _ROW_HEADER : _ROW_HEADER + self.vocab_size]
        # A row that spans less than the depth has its true minimum at code 0.
        return codes, steps, floors, steps * _LARGEST_CODE > _DEPTH - 1e-3

    @property
    def _row_words(self) -> int:
        return _ROW_HEADER + self.vocab_size + self.vocab_size % 2

    def _token_offset(self, chunk: int) -> int:
        return _HEADER.size + 4 * self.context * chunk

    def _row_offset(self, row: int) -> int:
        return self._token_offset(self.chunks) + 2 * self._row_words * row


@dataclass(frozen=True)
class BaseRows:
    """Some rows of a base file, not yet read."""

    file: BaseFile
    rows: range

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.rows), self.file.vocab_size])

    def __getitem__(self, rows: slice) -> "BaseRows":
        return replace(self, rows=self.rows[rows])

    def read(self) -> CodedRows:
        return self.file.read(self.rows)

    def targets(self) -> Tensor:
        return self.file.targets(self.rows)


def is_raw_logits(name: str | os.PathLike[str], head: bytes) -> bool:
    """Raw floats have no mark of their own, so the name has to say it."""
    is_named = os.fspath(name).lower().removesuffix(".gz").endswith(".bin")
    return is_named and not (
        head.startswith(_OTHER_MAGICS) or looks_like_safetensors(head) or looks_like_events(head)
    )


def read_raw_logits(path: str) -> Tensor:
    """The last prompt position's logits, `[1, V]`."""
    size = os.path.getsize(path)
    if size % 4 or size > 4 * 2**24:
        raise InputError(f"{size:,} bytes are not one row of float32 logits")
    logits = torch.from_numpy(np.fromfile(path, np.float32))
    if (logits.abs() < torch.finfo(torch.float32).tiny).all():
        raise InputError("it holds whole numbers such as token ids, or only zeros, and no float32 logits")
    return logits[None]


def read_raw_tokens(name: str | os.PathLike[str]) -> list[int] | None:
    """The prompt of NAME.bin, if NAME-tokens.bin lies beside it."""
    path = Path(name)
    path = path.with_name(f"{path.name.removesuffix('.gz')[:-4]}-tokens.bin")
    return (np.fromfile(path, np.int32).tolist() or None) if path.is_file() else None
