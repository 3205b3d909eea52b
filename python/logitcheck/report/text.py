"""Printing text that came from users, files or tokenizers."""

import textwrap
import unicodedata

# Controls (terminal escapes among them), direction overrides, lone surrogates and line separators.
_HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def printable(value: object, limit: int | None = None) -> str:
    """`str(value)` on one line, with control characters spelled out, cut to `limit` characters."""
    text = str(value) if limit is None else str(value)[: limit + 1]
    if not text.isprintable():
        text = "".join(
            ascii(char)[1:-1] if unicodedata.category(char) in _HIDDEN_CATEGORIES else char for char in text
        )
    return text if limit is None or len(text) <= limit else text[: max(limit - 3, 0)] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def wrapped(text: str, first: str = "") -> str:
    """Printable text in lines of 80 columns, hanging under the label `first`."""
    return textwrap.fill(
        printable(text),
        80,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )
