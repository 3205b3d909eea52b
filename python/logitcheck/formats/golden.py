"""Reading golden files, a record at a time. The content decides the format, not the name."""

import io
import os
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any

import numpy as np
import torch

from logitcheck.errors import InputError, prefixed
from logitcheck.formats.arrays import from_numpy
from logitcheck.formats.golden_fingerprints import read_fingerprint_records
from logitcheck.formats.golden_lists import (
    LIST_KEYS,
    has_token_logprobs,
    read_list_records,
    response_records,
    token_logprob_record,
)
from logitcheck.formats.golden_record import (
    GoldenRecord,
    one_sequence,
    parse_tokens,
    restore_dtype,
    stack_rows,
)
from logitcheck.formats.json_stream import MAX_PIECE_CHARS, JsonStream
from logitcheck.formats.list_file import LIST_FILE
from logitcheck.formats.llama_cpp import (
    BASE_MAGIC,
    FLOOR_NOTE,
    BaseFile,
    is_raw_logits,
    read_raw_logits,
    read_raw_tokens,
)
from logitcheck.formats.responses.chunks import looks_like_events, streamed_responses
from logitcheck.formats.responses.reply import OTHER_FORMATS
from logitcheck.formats.responses.shapes import looks_like_response
from logitcheck.formats.safe_pickle import PickledArray, load_pickles
from logitcheck.formats.streams import (
    NPY_MAGIC,
    ZIP_MAGIC,
    as_text,
    looks_like_safetensors,
    mappable_path,
    open_bytes,
)

_SMALL_KEYS = ("prompt", "formatted_prompt", "dtype")


def read_golden(
    path: str | os.PathLike[str],
    *,
    name: str | os.PathLike[str] | None = None,
    as_candidate: bool = False,
    tokenizer: Any = None,
    part: str | None = "all",
    find_bos: Callable[[], int | None] | None = None,
) -> Generator[GoldenRecord]:
    """The file's records in order; there is at least one.

    Messages call the file `name`, if `path` is a copy. MaxText's live mode stores both sides in one record:
    `as_candidate` picks MaxText's own. `tokenizer` and `part` read saved responses. `find_bos` is asked for
    the model's BOS token if a base file needs it.
    """
    name, live_key = name or path, "mt_logits" if as_candidate else "hf_logits"
    with open_bytes(path) as stream, ExitStack() as cleanup:
        head = stream.peek()
        if looks_like_safetensors(head) or head.startswith(BASE_MAGIC) or is_raw_logits(path, head):
            yield from _mapped_records(mappable_path(path, cleanup), name, head, find_bos)
            return
        if head.startswith((ZIP_MAGIC, NPY_MAGIC)):
            raise InputError(f"{name}: a tensor file has no token ids; check it with logitcheck compare")
        cursor = None
        if head.startswith(pickle.PROTO):
            fields = _pickled_fields(stream, live_key)
        elif looks_like_events(head):
            text = cleanup.enter_context(as_text(stream))
            fields = streamed_responses(iter(lambda: text.readline(MAX_PIECE_CHARS), ""))
        else:
            cursor = JsonStream(cleanup.enter_context(as_text(stream)))
            fields = _json_fields(cursor, live_key)
        for index in count():
            try:
                # No local name holds a record, so the reader frees it as soon as the caller does.
                yield from _make_records(next(fields), live_key, tokenizer, part)
            except StopIteration:
                break
            except (InputError, RecursionError) as error:
                line = f" (line {cursor.line})" if cursor else ""
                cause = error if isinstance(error, InputError) else "a value is nested too deeply"
                raise InputError(f"{name}: record {index}{line}: {cause}") from error
    if index == 0:
        raise InputError(f"{name}: the file holds no records")


def _mapped_records(
    path: str, name: str | os.PathLike[str], head: bytes, find_bos: Callable[[], int | None] | None
) -> Iterator[GoldenRecord]:
    """Of the uncompressed file `path`, which the user calls `name`."""
    if looks_like_safetensors(head) and not LIST_FILE.matches(path):
        yield from read_fingerprint_records(path, name)
        return
    with prefixed(name):
        if looks_like_safetensors(head):
            yield from read_list_records(path)
        elif head.startswith(BASE_MAGIC):
            yield from _base_records(BaseFile.open(path), None if find_bos is None else find_bos())
        else:
            tokens = read_raw_tokens(name)
            yield GoldenRecord("", tokens, read_raw_logits(path), first=len(tokens) - 1 if tokens else 0)


def _base_records(base: BaseFile, bos: int | None) -> Iterator[GoldenRecord]:
    """If the text begins with BOS, so did every chunk when it was run. The file does not show that."""
    has_bos = base.tokens(0)[0] == bos
    for chunk in range(base.chunks):
        tokens = base.tokens(chunk)
        if has_bos:
            tokens[0] = base.tokens(0)[0]
        rows = base.rows(chunk * base.scored, (chunk + 1) * base.scored)
        yield GoldenRecord("", tokens, rows, first=base.first, note=FLOOR_NOTE)


def _make_records(
    fields: dict[str, Any], live_key: str, tokenizer: Any, part: str | None
) -> Iterator[GoldenRecord]:
    has_logits = "logits" in fields or live_key in fields
    if not has_logits and has_token_logprobs(fields):
        records = [token_logprob_record(fields)]
    elif not has_logits and looks_like_response(fields):
        records = response_records(fields, tokenizer, part)[::-1]
    else:
        records = [_make_record(fields, live_key)]
    return (records.pop() for _ in range(len(records)))


def _make_record(fields: dict[str, Any], live_key: str) -> GoldenRecord:
    tokens = fields.get("tokens")
    logits = fields.get("logits", fields.get(live_key))
    if logits is None:
        raise InputError(f'the record has no "logits" and is no known response; {OTHER_FORMATS}')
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
        holds_both_sides="logits" not in fields,
    )


def _json_fields(cursor: JsonStream, live_key: str) -> Iterator[dict[str, Any]]:
    for _ in cursor.items():
        yield _json_object(cursor, live_key)


def _json_object(cursor: JsonStream, live_key: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key in cursor.keys():  # noqa: SIM118
        if key in fields and key in ("logits", live_key, "tokens", *_SMALL_KEYS, *LIST_KEYS):
            raise InputError(f'the record has "{key}" twice')
        if key in ("logits", live_key):
            fields[key] = stack_rows(cursor.rows(), len(fields.get("tokens", ())))
        elif key == "tokens":
            fields[key] = parse_tokens(cursor.value())
        elif key in _SMALL_KEYS or key in LIST_KEYS:
            fields[key] = cursor.value()
        else:
            # Any other key may be a response's. An array of arrays is not, and may be large.
            for index, value in cursor.rows():
                fields[key] = None if index else value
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
