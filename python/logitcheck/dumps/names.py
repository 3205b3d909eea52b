"""What SGLang's naming conventions say about a value."""

import re

HOOK_PREFIX = "non_intrusive__"
GRADIENT_PREFIX = "grad__"
PARAMETER_PREFIX = "param__"

_LAYER = re.compile(r"(?:^|[._])(?:layers?|h|blocks?)[._](\d{1,6})(?:[._]|$)")


def layer_in_name(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None
