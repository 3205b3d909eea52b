"""How the command line names tensors: FILE, FILE:KEY, a list with commas, or a pattern."""

import glob
import os
import re
from typing import NamedTuple

from logitcheck.errors import InputError


class Location(NamedTuple):
    path: str
    key: str | None


def locate(spec: str, default_key: str | None = None) -> list[Location]:
    """The files that `spec` names, in order. A name that exists is never taken apart."""
    locations = []
    for part in [spec] if _expand(spec, default_key) else spec.split(","):
        found = _expand(part, default_key)
        if not found:
            raise InputError(f"{part or repr(spec)}: No such file or directory")
        locations += found
    return locations


def _expand(part: str, default_key: str | None) -> list[Location]:
    readings = [(part, default_key)]
    readings += [
        (part[:at], part[at + 1 :]) for at, char in enumerate(part) if char == ":" and "," not in part[at:]
    ]
    for name, key in readings:
        # A shell expands only a tilde that starts a word, not one after a comma or inside quotes.
        path = os.path.expanduser(name)
        paths = [path] if os.path.exists(path) else sorted(glob.glob(path), key=_natural_order)
        if paths:
            return [Location(match, key) for match in paths]
    return []


def _natural_order(path: str) -> list[int | str]:
    """Puts rank2 before rank10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", path))]
