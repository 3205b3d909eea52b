"""The positions at which a model's config says that something changes."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Kind = Literal["window", "rotary", "end"]

# The first pattern that is found in a setting's name gives its kind.
_KINDS: dict[Kind, str] = {
    "rotary": r"original_max_(position|seq)|floor_scale",
    "end": r"^(max_(target_)?position\w*|n_positions|n_ctx|max_seq(uence)?_len(gth)?|context_length)$",
    "window": r"window(_size|_len\w*)?$|(chunk|block)_(size|len\w*)$|^(index|local)_(topk|attention)$",
}
_LEAST_POSITION = 4


class LengthSetting(NamedTuple):
    side: str
    setting: str
    position: int
    kind: Kind


def length_settings(settings: Mapping[str, Any], side: str) -> list[LengthSetting]:
    found = []
    for name, value in settings.items():
        kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), None)
        if kind and type(value) is int and value >= _LEAST_POSITION:
            # Dynamic scaling starts where the stated length ends.
            is_dynamic = kind == "end" and settings.get("rope_type", settings.get("type")) == "dynamic"
            found.append(LengthSetting(side, name, value, "rotary" if is_dynamic else kind))
    return found


def has_rotary_positions(settings: Mapping[str, Any]) -> bool:
    return any(value and re.search("rope|rotary", name) for name, value in settings.items())
