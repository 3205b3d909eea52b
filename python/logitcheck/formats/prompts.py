"""Reading a file of prompts."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

from logitcheck.errors import InputError
from logitcheck.formats.json_stream import JsonStream
from logitcheck.formats.streams import as_text, open_bytes

MAX_PROMPT_FILE_CHARS = 2**24
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def read_prompts(path: str | os.PathLike[str]) -> list[str]:
    """One prompt a line, without the space around it; or, from a JSON file, exact strings."""
    with open_bytes(path) as stream, as_text(stream) as reader:
        text = reader.read(MAX_PROMPT_FILE_CHARS + 1)
    if len(text) > MAX_PROMPT_FILE_CHARS:
        raise InputError(f"{path}: longer than the limit of {MAX_PROMPT_FILE_CHARS:,} characters")
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise InputError(f"{path}: line {number} has a NUL character; save the file as UTF-8 text")
    if Path(path).name.lower().removesuffix(".gz").endswith(JSON_SUFFIXES):
        cursor = JsonStream(io.StringIO(text))
        try:
            prompts = list(_json_prompts(cursor))
        except InputError as error:
            raise InputError(f"{path}: line {cursor.line}: {error}") from error
    else:
        prompts = [prompt for line in lines if (prompt := line.strip().strip("\ufeff\x1a"))]
    if not prompts:
        raise InputError(f"{path}: the file holds no prompts")
    return prompts


def _json_prompts(cursor: JsonStream) -> Iterator[str]:
    for _ in cursor.items():
        item = cursor.value()
        prompt = item.get("prompt") if isinstance(item, dict) else item
        if not isinstance(prompt, str):
            raise InputError('each item must be a string or an object with a string "prompt"')
        yield prompt
