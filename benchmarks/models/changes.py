"""The list of changes that are made to a faithful model: bugs, and harmless ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .attention import Operands
from .families import Parts

Make = Callable[[Parts], Any]


@dataclass(frozen=True)
class Change:
    """`make` alters the model. For a bug it returns the faulty module, or several equally at fault."""

    name: str
    make: Make
    is_bug: bool
    held_out: bool


CHANGES: dict[str, Change] = {}


def listed(*, is_bug: bool, held_out: bool = False) -> Callable[[Make], Make]:
    def add(make: Make) -> Make:
        CHANGES[make.__name__] = Change(make.__name__, make, is_bug, held_out)
        return make

    return add


def in_attention(change: Callable[[Operands], Any]) -> Make:
    def make(parts: Parts) -> Any:
        parts.attention.change = change
        return parts.attention

    make.__name__ = change.__name__
    return make
