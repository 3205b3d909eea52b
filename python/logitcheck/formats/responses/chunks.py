"""A saved stream of server-sent events, with its chunks joined into the response that they are pieces of."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from logitcheck.errors import InputError, reason

_EVENT_START = re.compile(r"[\s\ufeff]*(?:(?:event|id|retry)?:[^\r\n]*\s+)*+data:")
_PADDING = " \t\r\n\ufeff\u200b\xa0\x1a"
_OTHER_FIELDS = (":", "event:", "id:", "retry:")
_END = "[DONE]"
_PER_TOKEN = ("token_ids", "tokens", "completion_probabilities")


def looks_like_events(head: bytes | str) -> bool:
    text = head if isinstance(head, str) else head[:4096].decode(json.detect_encoding(head), "replace")
    return bool(_EVENT_START.match(text))


def streamed_responses(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """One for each stream of OpenAI's chunks or llama.cpp's. Several streams may follow each other."""
    for is_end, chunks in groupby(_chunks(lines), lambda chunk: chunk is None):
        if not is_end:
            try:
                yield _joined(chunks)
            except (AttributeError, KeyError, TypeError) as error:
                raise InputError(f"a chunk of the stream is malformed ({reason(error)})") from error


def _chunks(lines: Iterable[str]) -> Iterator[Any]:
    """None marks the end of a stream."""
    for number, line in enumerate((line.strip(_PADDING) for line in lines), 1):
        data = line.removeprefix("data:").strip(_PADDING)
        if data == _END:
            yield None
        elif data and not line.startswith(_OTHER_FIELDS):
            try:
                chunk = json.loads(data)
            except ValueError as error:
                raise InputError(f"line {number} of the stream is not JSON, or is cut off") from error
            if not isinstance(chunk, dict):
                raise InputError(f"line {number} of the stream is no chunk of a response")
            yield chunk
            if chunk.get("stop"):  # llama.cpp's own streams have no other end
                yield None


def _joined(chunks: Iterable[dict[str, Any]]) -> dict[str, Any]:
    response: dict[str, Any] = {}
    choices: dict[Any, dict[str, Any]] = {}
    for chunk in chunks:
        if chunk.get("error"):
            return chunk
        if "choices" not in chunk and "stop" not in chunk and "usage" not in chunk:
            raise InputError("this stream has neither OpenAI's chunks nor llama.cpp's; save a whole response")
        for piece in chunk.pop("choices", None) or ():
            choice = choices.setdefault(piece.get("index", 0), {"logprobs": {}})
            logprobs = piece.pop("logprobs", None) or {}
            if choice.get("finish_reason") and any(logprobs.values()):
                raise InputError(f"the stream goes on after it has finished; end each with data: {_END}")
            if not logprobs and (piece.get("text") or (piece.get("delta") or {}).get("content")):
                raise InputError("a chunk of the stream has text but no logprobs; ask the server for them")
            _extend(choice["logprobs"], logprobs, logprobs)
            _extend(choice, piece, _PER_TOKEN)
        _extend(response, chunk, _PER_TOKEN)
    ends = [choice.get("finish_reason") for choice in choices.values()] or [response.get("stop")]
    if not all(ends):
        raise InputError("the stream ends before its last chunk; it is truncated")
    return response | ({"choices": [choices[index] for index in sorted(choices)]} if choices else {})


def _extend(whole: dict[str, Any], piece: dict[str, Any], lists: Iterable[str]) -> None:
    """The fields named in `lists` grow. Of any other, the last value counts."""
    for name, value in piece.items():
        if value is not None and name in lists:
            whole.setdefault(name, []).extend(value)
        elif value is not None:
            whole[name] = value
