"""What SGLang's naming conventions say about a value, and users' patterns for names."""

import re

from logitcheck.errors import InputError

HOOK_PREFIX = "non_intrusive__"
GRADIENT_PREFIX = "grad__"
PARAMETER_PREFIX = "param__"

_LAYER = re.compile(r"(?:^|[._])(?:layers?|h|blocks?)[._](\d{1,6})(?:[._]|$)")


def layer_in_name(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def compile_pattern(pattern: str, source: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{source}: {pattern!r} is not a regular expression: {error}") from error
