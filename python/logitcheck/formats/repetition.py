"""Refusing a small pickle that stands for a huge value, because it holds one list many times."""

from collections.abc import Mapping
from typing import Any

from logitcheck.errors import InputError

_ALWAYS_ALLOWED = 1_000_000
_MOST_REPEATS = 100
_DEEPEST = 100
_OBJECT_SIZE = 100  # a tensor or an array costs at least as much to look at as this many numbers
_NUMBERS = {bool, int, float, type(None)}


def refuse_repetition(value: Any) -> None:
    """Raise if a walk through `value` would take far longer than reading it did."""
    sizes: dict[int, int] = {}
    stored = 0

    def size_of(item: Any, depth: int) -> int:
        nonlocal stored
        if id(item) in sizes:
            return sizes[id(item)]
        if depth > _DEEPEST:
            raise InputError(f"its containers hold themselves, or are nested more than {_DEEPEST} deep")
        inner = 0
        if isinstance(item, Mapping | list | tuple | set | frozenset):
            children = [*item, *item.values()] if isinstance(item, Mapping) else item
            own = len(children)
            if not _NUMBERS.issuperset(map(type, children)):
                inner = sum(size_of(child, depth + 1) for child in children if type(child) not in _NUMBERS)
        else:
            own = len(item) // _OBJECT_SIZE if isinstance(item, str | bytes | bytearray) else _OBJECT_SIZE
        stored += own
        sizes[id(item)] = own + inner
        return own + inner

    if size_of(value, 0) > max(_ALWAYS_ALLOWED, _MOST_REPEATS * stored):
        raise InputError(
            f"its containers repeat one another, and would unfold to over {_ALWAYS_ALLOWED:,} items"
        )
