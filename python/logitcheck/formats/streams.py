"""Opening a file as people save it: gzipped or not, in any Unicode encoding that marks itself."""

import gzip
import io
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, cast

from logitcheck.errors import InputError, reason

_GZIP_MAGIC = b"\x1f\x8b"
ZIP_MAGIC, NPY_MAGIC = b"PK\x03\x04", b"\x93NUMPY"  # .pt and .npz files are zip archives
LFS_POINTER = b"version https://git-lfs"
_QUOTED_BYTES = 20


def _open(path: str | os.PathLike[str]) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except OSError as error:
        raise InputError(f"{path}: {reason(error)}") from error


@contextmanager
def open_bytes(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    """The file's content, decompressed if it is gzip, whatever its name. It is never empty."""
    with _open(path) as file:
        stream = file
        try:
            if file.peek().startswith(_GZIP_MAGIC):
                stream = io.BufferedReader(cast(io.RawIOBase, gzip.GzipFile(fileobj=file)))
            head = stream.peek()
            if not head:
                raise InputError(f"{path}: the file is empty")
            if head.startswith(LFS_POINTER):
                raise InputError(f"{path}: this is a Git LFS pointer, not the data; run git lfs pull")
            yield stream
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path}: the gzip data is truncated or damaged") from error


@contextmanager
def as_text(stream: io.BufferedReader) -> Iterator[io.TextIOWrapper]:
    """Text with every kind of line ending as "\\n". The encoding is UTF-8, UTF-16 or UTF-32, as for JSON."""
    name = stream.name
    try:
        with io.TextIOWrapper(stream, json.detect_encoding(stream.peek())) as text:
            yield text
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - _QUOTED_BYTES) : error.end + _QUOTED_BYTES]
        raise InputError(f"{name}: not UTF-8 text near {near!r}; save the file as UTF-8") from error


def looks_like_safetensors(head: bytes) -> bool:
    """Such a file starts with the length of its JSON header, in eight bytes, and then that header."""
    return head[4:9] == b"\0\0\0\0{"


def spill(stream: IO[bytes], cleanup: ExitStack) -> str:
    """Copy a stream to a temporary file that lives until `cleanup` closes, and return its path."""
    path = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="logitcheck-")), "data")
    with open(path, "wb") as copy:
        shutil.copyfileobj(stream, copy)
    return path


def mappable_path(path: str | os.PathLike[str], cleanup: ExitStack) -> str:
    """`path` itself, or a temporary copy of the content if it is gzipped or a pipe."""
    with open_bytes(path) as stream:
        is_plain = isinstance(stream.raw, io.FileIO) and stream.seekable()
        return os.fspath(path) if is_plain else spill(stream, cleanup)
