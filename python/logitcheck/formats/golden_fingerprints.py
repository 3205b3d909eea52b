"""Golden records as one fingerprint file: their rows end to end, and a table of contents."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from logitcheck.errors import InputError, as_input_error
from logitcheck.formats.fingerprint import FINGERPRINT_FILE, Fingerprint
from logitcheck.formats.golden_record import GoldenRecord

_CONTENTS_KEY = "records"


def write_fingerprint_records(
    path: str | os.PathLike[str],
    records: Iterable[tuple[str, list[int], Fingerprint]],
) -> None:
    """Save (prompt, tokens, fingerprint) triples."""
    prompts, tokens, fingerprints = zip(*records, strict=True)
    contents = [{"prompt": prompt, "length": len(ids)} for prompt, ids in zip(prompts, tokens, strict=True)]
    replace(
        Fingerprint.concat(list(fingerprints)),
        tokens=torch.tensor([token for ids in tokens for token in ids], device="cpu"),
        metadata={_CONTENTS_KEY: json.dumps(contents)},
    ).save(path)


def read_fingerprint_records(path: str, name: object) -> Iterator[GoldenRecord]:
    """The records of the uncompressed file `path`, which messages call `name`."""
    if not FINGERPRINT_FILE.matches(path):
        raise InputError(
            f"{name}: not a fingerprint file, or a truncated one; for plain tensors use logitcheck compare"
        )
    with as_input_error():
        whole = Fingerprint.load(path)
    flat = whole.flatten()
    if flat.tokens is None:
        raise InputError(f"{name}: this fingerprint has no token ids; check it with logitcheck compare")
    start = 0
    for prompt, length in table_of_contents(whole, name):
        rows = slice(start, start + length)
        yield GoldenRecord(prompt, flat.tokens[rows].tolist(), flat[rows])
        start += length


def table_of_contents(whole: Fingerprint, name: object) -> list[tuple[str, int]]:
    """Each record's prompt and length. If none were stored, each sequence is a record."""
    leading = whole.shape[:-1]
    if not leading.numel():
        raise InputError(f"{name}: the file holds no records")
    if _CONTENTS_KEY not in whole.metadata:
        return [("", leading[-1] if leading else 1)] * leading[:-1].numel()
    try:
        contents = [
            (str(item["prompt"]), int(item["length"])) for item in json.loads(whole.metadata[_CONTENTS_KEY])
        ]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{name}: the list of records is damaged") from error
    lengths = [length for _, length in contents]
    if sum(lengths) != leading.numel() or min(lengths) < 1:
        raise InputError(f"{name}: the list of records does not match the {leading.numel()} stored positions")
    return contents
