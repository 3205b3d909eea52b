"""Telling from its content what kind of side a file is."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from logitcheck.checks.files.sides import BaseFileSide, FingerprintSide, ListSide, StoredSide, TensorSide
from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.formats.fingerprint import FINGERPRINT_FILE, Fingerprint
from logitcheck.formats.golden import read_golden
from logitcheck.formats.list_file import LIST_FILE
from logitcheck.formats.llama_cpp import (
    BASE_MAGIC,
    BaseFile,
    is_raw_logits,
    read_raw_logits,
    read_raw_tokens,
)
from logitcheck.formats.locations import Location
from logitcheck.formats.responses.chunks import looks_like_events
from logitcheck.formats.responses.reply import PARTS
from logitcheck.formats.stored_tensor import StoredTensor, open_tensor
from logitcheck.formats.streams import looks_like_safetensors, mappable_path

_HEAD_BYTES = 4096


def open_side(
    locations: Sequence[Location], reading: Mapping[str, Any], tokenizer: Any, cleanup: ExitStack
) -> StoredSide:
    shards, inputs = [], []
    for name, key in locations:
        path = mappable_path(name, cleanup)
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
        if is_raw_logits(name, head):
            with prefixed(name):
                shards.append(StoredTensor(name, read_raw_logits(path).detach))
            inputs = [read_raw_tokens(name)]
        elif (side := _unsharded_side(path, Location(name, key), head, reading, tokenizer)) is None:
            shards.append(open_tensor(path, name, key, ["logits"], cleanup))
        elif len(locations) > 1:
            raise InputError(f"{name}: {side.what} covers the whole vocabulary and cannot be a shard")
        else:
            return side
    return TensorSide(shards, reading, inputs)


def _unsharded_side(
    path: str, location: Location, head: bytes, reading: Mapping[str, Any], tokenizer: Any
) -> StoredSide | None:
    name, key = location
    if FINGERPRINT_FILE.matches(path):
        with as_input_error():
            return FingerprintSide(Fingerprint.load(path), name, reading)
    if head.startswith(BASE_MAGIC):
        with prefixed(name):
            base = BaseFile.open(path)
        return BaseFileSide(base, name, reading)
    if LIST_FILE.matches(path) or _looks_like_json(head) or looks_like_events(head):
        # --key applies to every side, and may be meant for another.
        records = read_golden(path, name=name, tokenizer=tokenizer, part=key if key in PARTS else None)
        with closing(records):
            return ListSide(records, name, reading)
    return None


def _looks_like_json(head: bytes) -> bool:
    text = head.decode(json.detect_encoding(head), "replace")
    return not looks_like_safetensors(head) and text.lstrip().startswith(("{", "["))
