"""Users' regular expressions."""

import re

from logitcheck.errors import InputError


def compile_pattern(pattern: str, source: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{source}: {pattern!r} is not a regular expression: {error}") from error
