"""Reading golden files, a record at a time. The content decides the format, not the name."""

import io
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any

import numpy as np
import torch

from logitcheck.errors import InputError
from logitcheck.formats.arrays import from_numpy
from logitcheck.formats.golden_fingerprints import read_fingerprint_records
from logitcheck.formats.golden_record import (
    GoldenRecord,
    one_sequence,
    parse_tokens,
    restore_dtype,
    stack_rows,
)
from logitcheck.formats.json_stream import JsonStream
from logitcheck.formats.safe_pickle import PickledArray, load_pickles
from logitcheck.formats.streams import as_text, looks_like_safetensors, mappable_path, open_bytes

_PICKLE_MAGIC = b"\x80"
_TENSOR_FILE_MAGICS = (b"PK\x03\x04", b"\x93NUMPY")
_SMALL_KEYS = ("prompt", "formatted_prompt", "dtype")


def read_golden(path: str | os.PathLike[str], *, as_candidate: bool = False) -> Generator[GoldenRecord]:
    """The file's records in order; there is at least one.

    MaxText's live mode stores both sides in one record: `as_candidate` picks MaxText's own.
    """
    live_key = "mt_logits" if as_candidate else "hf_logits"
    with open_bytes(path) as stream, ExitStack() as cleanup:
        head = stream.peek()
        if looks_like_safetensors(head):
            yield from read_fingerprint_records(mappable_path(path, cleanup), path)
            return
        if head.startswith(_TENSOR_FILE_MAGICS):
            raise InputError(f"{path}: a tensor file has no token ids; check it with logitcheck compare")
        cursor = None if head.startswith(_PICKLE_MAGIC) else JsonStream(as_text(stream))
        fields = _json_fields(cursor, live_key) if cursor else _pickled_fields(stream, live_key)
        for index in count():
            try:
                # No local name holds a record, so the reader frees it as soon as the caller does.
                yield _make_record(next(fields), live_key)
            except StopIteration:
                break
            except (InputError, RecursionError) as error:
                line = f" (line {cursor.line})" if cursor else ""
                cause = error if isinstance(error, InputError) else "a value is nested too deeply"
                raise InputError(f"{path}: record {index}{line}: {cause}") from error
    if index == 0:
        raise InputError(f"{path}: the file holds no records")


def _make_record(fields: dict[str, Any], live_key: str) -> GoldenRecord:
    tokens = fields.get("tokens")
    logits = fields.get("logits", fields.get(live_key))
    if logits is None:
        raise InputError('the record has no "logits"')
    if tokens is None and "logits" in fields:
        raise InputError('the record has no "tokens"')
    narrowed = logits.dtype == torch.float64
    logits = one_sequence(logits, None if tokens is None else len(tokens))
    prompt = fields.get("formatted_prompt") or fields.get("prompt") or ""
    return GoldenRecord(
        prompt if isinstance(prompt, str) else "",
        tokens,
        restore_dtype(logits, fields.get("dtype")),
        narrowed,
        is_one_of_two="logits" not in fields,
    )


def _json_fields(cursor: JsonStream, live_key: str) -> Iterator[dict[str, Any]]:
    for _ in cursor.items():
        yield _json_object(cursor, live_key)


def _json_object(cursor: JsonStream, live_key: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key in cursor.keys():  # noqa: SIM118
        if key in fields:
            raise InputError(f'the record has "{key}" twice')
        if key in ("logits", live_key):
            fields[key] = stack_rows(cursor.rows(), len(fields.get("tokens", ())))
        elif key == "tokens":
            fields[key] = parse_tokens(cursor.value())
        elif key in _SMALL_KEYS:
            fields[key] = cursor.value()
        else:
            cursor.skip()
    return fields


def _pickled_fields(stream: io.BufferedReader, live_key: str) -> Iterator[dict[str, Any]]:
    for loaded in load_pickles(stream):
        for record in loaded if isinstance(loaded, list | tuple) else [loaded]:
            if not isinstance(record, dict):
                raise InputError("the pickle must hold a list of dictionaries")
            fields = {key: record[key] for key in _SMALL_KEYS if key in record}
            if "tokens" in record:
                fields["tokens"] = parse_tokens(_unwrapped(record["tokens"]))
            for key in {"logits", live_key} & record.keys():
                logits = _unwrapped(record[key])
                if isinstance(logits, np.ndarray):
                    fields[key] = from_numpy(logits)
                else:
                    fields[key] = stack_rows(_listed_rows(logits), len(fields.get("tokens", ())))
            yield fields


def _unwrapped(value: Any) -> Any:
    return value.array if isinstance(value, PickledArray) else value


def _listed_rows(value: Any, index: Sequence[int] = ()) -> Iterator[tuple[Sequence[int], Any]]:
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | PickledArray):
        for position, item in enumerate(value):
            yield from _listed_rows(item, (*index, position))
    else:
        yield index, _unwrapped(value)
