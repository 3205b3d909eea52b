"""From a token's bytes back to its id."""

import functools
import re
from collections.abc import Iterator
from typing import Any

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes the visible Latin-1 bytes as themselves, and the others, in order, from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


class Spellings:
    """A tokenizer's vocabulary. It needs `get_vocab`, as Hugging Face's have, or else `decode` and `len`."""

    def __init__(self, tokenizer: Any) -> None:
        self._spelling: dict[int, bytes] = {}
        self._token: dict[bytes, int | None] = {}
        fallbacks = {}
        for token, spelling, is_fallback in _vocabulary(tokenizer):
            self._spelling[token] = spelling
            if is_fallback:
                fallbacks[spelling] = token
            else:
                self._token[spelling] = None if spelling in self._token else token
        # A tokenizer never writes a fallback byte for which it has a proper token.
        self._token = {**fallbacks, **self._token}

    def token(self, spelling: bytes | None) -> int | None:
        """None unless exactly one token is spelled so."""
        return self._token.get(spelling) if spelling else None

    def knows(self, spelling: bytes) -> bool:
        return spelling in self._token

    def agrees(self, token: int, spelling: bytes) -> bool:
        """Servers differ on the space before a word, and join the pieces of a character."""
        return token in self._spelling and spelling.strip().endswith(self._spelling[token].strip())


@functools.lru_cache(maxsize=2)
def spellings_of(tokenizer: Any) -> Spellings:
    return Spellings(tokenizer)


def _vocabulary(tokenizer: Any) -> Iterator[tuple[int, bytes, bool]]:
    pieces = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else {}
    is_byte_level = "\u0120" in pieces and "\u010a" in pieces  # a space and a line end
    if not is_byte_level and not any(piece.startswith("\u2581") for piece in pieces):
        tokens = pieces.values() or range(len(tokenizer))
        yield from ((token, tokenizer.decode([token]).encode(errors="replace"), False) for token in tokens)
        return
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    for piece, token in pieces.items():
        if is_byte_level and piece not in added and _BYTE_OF.keys() >= set(piece):
            yield token, bytes(_BYTE_OF[char] for char in piece), False
        elif match := _FALLBACK_BYTE.fullmatch(piece):
            yield token, bytes.fromhex(match[1]), True
        else:
            yield token, (piece if is_byte_level else piece.replace("\u2581", " ")).encode(), False
