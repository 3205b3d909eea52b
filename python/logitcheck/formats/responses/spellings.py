"""From a token's bytes back to its id."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from logitcheck.errors import InputError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_LEVEL_SPACE, _SENTENCE_PIECE_SPACE = "\u0120", "\u2581"
# Byte-level BPE writes the visible Latin-1 bytes as themselves, and the others, in order, from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


class Spellings:
    """A tokenizer's vocabulary. It needs `get_vocab`, as Hugging Face's have, or else `decode` and `len`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        pieces: dict[str, int] = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else {}
        # Either mark may also be an ordinary letter of the other kind of vocabulary.
        starts = Counter(piece[:1] for piece in pieces)
        self._drops_spaces = starts[_SENTENCE_PIECE_SPACE] > starts[_BYTE_LEVEL_SPACE]
        if self._drops_spaces or starts[_BYTE_LEVEL_SPACE]:
            self._spelling = dict(_by_piece(pieces, tokenizer, is_byte_level=not self._drops_spaces))
        else:
            self._spelling = dict(_by_decoding(pieces, tokenizer))
        # A tokenizer never writes a fallback byte for which it has a proper token.
        fallbacks = {token for piece, token in pieces.items() if _FALLBACK_BYTE.fullmatch(piece)}
        self._token = _index((self._spelling[token], token) for token in fallbacks)
        self._token |= _index(
            (spelling, token) for token, spelling in self._spelling.items() if token not in fallbacks
        )

    def identify(self, spellings: set[bytes]) -> dict[bytes, int | None]:
        """The id for each of a response's spellings: None if it fits several, and no key if it fits none."""
        # SentencePiece decodes a lone token without the space before it, and some servers pass that on.
        may_lack_spaces = self._drops_spaces and not any(spelling.startswith(b" ") for spelling in spellings)
        readings = [b"", b" "] if may_lack_spaces else [b""]
        return _index(
            (spelling, self._token[space + spelling])
            for spelling in spellings
            for space in readings
            if space + spelling in self._token
        )

    def agrees(self, token: int, spelling: bytes) -> bool:
        """Servers differ on the space before a word, and join the pieces of a character."""
        return token in self._spelling and spelling.strip().endswith(self._spelling[token].strip())


_latest: list[Spellings] = []


def spellings_of(tokenizer: Any) -> Spellings:
    """The last one is kept, since a vocabulary takes a second to read and every response needs it."""
    found = next((held for held in _latest if held.tokenizer is tokenizer), None) or Spellings(tokenizer)
    _latest[:] = [found]
    return found


def _index(pairs: Iterable[tuple[bytes, int | None]]) -> dict[bytes, int | None]:
    found: dict[bytes, int | None] = {}
    for spelling, token in pairs:
        found[spelling] = None if spelling in found else token
    return found


def _by_piece(pieces: dict[str, int], tokenizer: Any, is_byte_level: bool) -> Iterator[tuple[int, bytes]]:
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    for piece, token in pieces.items():
        if is_byte_level and piece not in added and _BYTE_OF.keys() >= set(piece):
            yield token, bytes(_BYTE_OF[char] for char in piece)
        elif match := _FALLBACK_BYTE.fullmatch(piece):
            yield token, bytes.fromhex(match[1])
        else:
            yield token, (piece if is_byte_level else piece.replace(_SENTENCE_PIECE_SPACE, " ")).encode()


def _by_decoding(pieces: dict[str, int], tokenizer: Any) -> Iterator[tuple[int, bytes]]:
    if not (hasattr(tokenizer, "decode") and (pieces or hasattr(tokenizer, "__len__"))):
        raise InputError("a tokenizer needs get_vocab, or decode and len, to turn tokens' texts into ids")
    for token in pieces.values() or range(len(tokenizer)):
        yield token, tokenizer.decode([token]).encode(errors="replace")
