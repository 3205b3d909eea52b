"""What a caller leaves out on purpose, so that it is no gap."""

from collections.abc import Collection

from logitcheck.errors import InputError

Skip = str | Collection[str] | None


def checked_skip(skip: Skip, known: Collection[str]) -> frozenset[str]:
    names = frozenset([skip] if isinstance(skip, str) else skip or ())
    if unknown := names.difference(known):
        raise InputError(f"cannot skip {min(map(repr, unknown))}; the choices are {', '.join(known)}")
    return names
