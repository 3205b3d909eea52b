"""Naming a set of weights briefly."""

import re
from collections.abc import Collection


def covering(names: Collection[str], others: Collection[str]) -> list[str]:
    """The outermost modules that hold `names` and none of `others`. A `*` stands for all layers."""
    taken = {".".join(name.split(".")[:depth]) for name in others for depth in range(name.count(".") + 2)}
    places = []
    for name in names:
        path = name.split(".")
        outer = (".".join(path[:depth]) for depth in range(1, len(path) + 1))
        places.append(next((one for one in outer if one not in taken), name))
    patterns = {place: _starred(place) for place in places}
    spoilt = {_starred(one) for one in taken}
    is_shared = {
        one: list(patterns.values()).count(one) > 2 and one not in spoilt for one in set(patterns.values())
    }
    return list(
        dict.fromkeys(pattern if is_shared[pattern] else place for place, pattern in patterns.items())
    )


def _starred(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
