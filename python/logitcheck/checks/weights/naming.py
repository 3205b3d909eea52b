"""Reading a layer from a weight's name, and naming a set of weights briefly."""

import re
from collections.abc import Collection
from typing import NamedTuple

from logitcheck.traces.names import outwards

# Other numbers in a name may count stages, experts or anything else.
_LAYER = re.compile(r"(?:^|[./_])(?:layers?|blocks?|blk|h)[./_]?(\d+)(?![a-zA-Z\d])")


class LayerName(NamedTuple):
    prefix: str  # up to and with the number
    number: int
    rest: str


def layer_in(name: str) -> LayerName | None:
    found = _LAYER.search(name)
    return LayerName(name[: found.end()], int(found[1]), name[found.end() :]) if found else None


def layer_of(name: str) -> int | None:
    return layer.number if (layer := layer_in(name)) else None


def covering(names: Collection[str], others: Collection[str]) -> list[str]:
    """The outermost modules that hold `names` and none of `others`. A `*` stands for all layers."""
    taken = {outer for name in others for outer in outwards(name)}
    places = [next((one for one in outwards(name)[-2::-1] if one not in taken), name) for name in names]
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
