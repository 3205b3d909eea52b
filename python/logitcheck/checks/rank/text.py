"""Cutting a text of any length into sequences of tokens."""

import os
import re
from array import array
from collections.abc import Callable, Iterator

from logitcheck.errors import InputError
from logitcheck.formats.streams import as_text, open_bytes

_BLOCK_CHARS = 2**15  # a tokenizer needs some hundred bytes a character
_UP_TO_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)


class TextChunks:
    """Each has `context` tokens, but for the last, and starts with BOS if the tokenizer adds one."""

    def __init__(
        self, path: str | os.PathLike[str], encode: Callable[[str], list[int]], context: int, most: int | None
    ) -> None:
        added = encode("")  # BOS, EOS, both or neither
        self._tokens = array("i")
        for index, block in enumerate(_blocks(path)):
            tokens = encode(block)
            if not index:
                self.opening = tokens, block  # for checking a server's tokenizer
                self._bos = added[:1] if added[:1] == tokens[:1] else []
                self._width = context - len(self._bos)
            self._tokens.extend(tokens[len(self._bos) : len(tokens) - len(added) + len(self._bos)])
            if most is not None and len(self._tokens) >= most * self._width:
                break
        # One token alone predicts nothing.
        self._starts = range(0, len(self._tokens) + len(self._bos) - 1, self._width)[:most]
        if not self._starts:
            raise InputError(f"{path}: the text has fewer than 2 tokens")

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[list[int]]:
        return ([*self._bos, *self._tokens[start : start + self._width]] for start in self._starts)


def _blocks(path: str | os.PathLike[str]) -> Iterator[str]:
    """The text without the space at its ends, cut between words."""
    with open_bytes(path) as stream, as_text(stream) as reader:
        held = reader.read(_BLOCK_CHARS).lstrip()
        while True:
            if "\0" in held:
                raise InputError(f"{path}: the text has a NUL character; save the file as UTF-8 text")
            if not (more := reader.read(_BLOCK_CHARS)):
                yield held.rstrip().removesuffix("\x1a").rstrip()
                return
            end = match.end() if (match := _UP_TO_LAST_WORD.match(held)) else len(held)
            yield held[:end]
            held = held[end:] + more
