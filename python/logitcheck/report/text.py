"""Numbers, lists and users' text as parts of a sentence."""

import math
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


def number(value: float) -> str:
    """Three digits at most: 0.0871 is "8.7e-2", 4.8412 is "4.84"."""
    if isinstance(value, int) or not math.isfinite(value):
        return str(value)
    if value == 0 or 0.1 <= abs(value) < 999:
        return f"{value:.3g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}"


def some_of(items: list[str], limit: int = 5) -> str:
    """A list for a sentence, cut short where it is long."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
