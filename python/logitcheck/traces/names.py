"""Dotted names of modules and weights."""

from collections.abc import Iterable


def is_within(name: str, outer: str) -> bool:
    """Whether `name` is `outer` or lies inside it."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def outwards(name: str) -> list[str]:
    """The name, that of its owner, and so on up to the model's, which is empty."""
    return [name, *outwards(owner_of(name))] if name else [""]


def common_owner(names: Iterable[str]) -> str:
    """The innermost name that all lie within."""
    first, *others = names
    return next(outer for outer in outwards(first) if all(is_within(name, outer) for name in others))
