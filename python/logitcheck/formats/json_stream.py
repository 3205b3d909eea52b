"""Reading JSON a piece at a time.

A golden record is often a gigabyte of text on one line, and several times that as Python floats.
This reader walks the outer structure itself and hands only flat pieces to the standard parser.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from logitcheck.errors import InputError

MAX_PIECE_CHARS = 2**27
_BLOCK_CHARS = 2**20
# A value that ends, or an error that lies, this near the buffer's end may be due to the cut.
_LONGEST_LITERAL = 16
# Files joined with `cat` have byte-order marks in the middle; editors leave odd spaces and Ctrl-Z.
_SPACE = re.compile(r"[\s\ufeff\u200b\x1a]*")
_OPEN_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*\\?', re.DOTALL)
_NESTED_ARRAY = re.compile(r"\[\s*\[")


class JsonStream:
    """A cursor in JSON text. Its errors name neither the file nor the line: see `line`."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._at = 0
        self._lines_dropped = 0
        self._decoder = json.JSONDecoder()

    @property
    def line(self) -> int:
        return 1 + self._lines_dropped + self._buffer.count("\n", 0, self._at)

    def items(self) -> Iterator[None]:
        """Stop before each item of the text: a top-level value, or an element of a top-level array."""
        while opening := self.peek():
            if opening == "[":
                yield from self._members("[", "]")
            else:
                yield
            if self.peek() == ",":
                self._at += 1

    def keys(self) -> Iterator[str]:
        """The keys of the object at the cursor. Consume each key's value before taking the next."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self._unexpected("a key in double quotes")
            key = self.value()
            self._take(":")
            yield key

    def rows(self) -> Iterator[tuple[tuple[int, ...], Any]]:
        """(index, value) for each innermost array of the value at the cursor; else the value itself."""
        if self.peek() == "[":
            while self._buffer.find("]", self._at) < 0 and self._read_more():
                pass
        if not _NESTED_ARRAY.match(self._buffer, self._at):
            yield (), self.value()
            return
        for position, _ in enumerate(self._members("[", "]")):
            for index, row in self.rows():
                yield (position, *index), row

    def value(self) -> Any:
        """The whole value at the cursor."""
        self.peek()
        while True:
            safe_end = len(self._buffer) - _LONGEST_LITERAL
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                at_cut = error.pos >= safe_end or _OPEN_STRING.fullmatch(self._buffer, error.pos)
                if at_cut and self._read_more():
                    continue
                self._at = error.pos
                if at_cut and not re.search(r"[\]}]\s*$", self._buffer[error.pos :]):
                    raise InputError("the file ends in the middle of a value; it is truncated") from error
                raise self._unexpected("valid JSON") from error
            except (ValueError, RecursionError) as error:
                raise InputError("a value is nested too deeply or has too many digits") from error
            if end <= safe_end or not self._read_more():
                self._at = end
                return value

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",")
        self._at += 1

    def _take(self, char: str) -> None:
        if self.peek() != char:
            raise self._unexpected(f"'{char}'")
        self._at += 1

    def _unexpected(self, wanted: str) -> InputError:
        found = self._buffer[self._at : self._at + 20]
        if not found:
            return InputError("the file ends in the middle of a value; it is truncated")
        return InputError(f"expected {wanted} but found {found!r}")

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held >= MAX_PIECE_CHARS:
            raise InputError(f"one row or value is longer than the limit of {MAX_PIECE_CHARS:,} characters")
        # Doubling keeps the cost of trying again linear.
        more = self._text.read(max(_BLOCK_CHARS, held))
        if more:
            self._lines_dropped += self._buffer.count("\n", 0, self._at)
            self._buffer = self._buffer[self._at :] + more
            self._at = 0
        return bool(more)
