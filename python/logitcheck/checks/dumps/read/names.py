"""What SGLang's naming conventions say about a value, and users' patterns for names."""

import re

from logitcheck.errors import InputError

HOOK_PREFIX = "non_intrusive__"
GRADIENT_PREFIX = "grad__"
PARAMETER_PREFIX = "param__"
INPUTS_KEY = "input_ids"  # in a meta

_HOOKED_OUTPUT = re.compile(rf"(({GRADIENT_PREFIX})?{HOOK_PREFIX}.*\.output)(\.0)?", re.DOTALL)
_LAYER = re.compile(r"(?:^|[._])(?:layers?|h|blocks?)[._](\d{1,6})(?:[._]|$)")
_MODEL_OUTPUT = re.compile(rf"({HOOK_PREFIX})?output(\..*)?", re.DOTALL)
_LOGITS = re.compile(rf"({HOOK_PREFIX})?(.*\.)?((lm_|final_|output_|next_token_)?logits|lm_head\.output)")
_IDS = re.compile(r"(^|[._])(ids|indices|idx|positions)$")


def is_model_output(name: str) -> bool:
    return _MODEL_OUTPUT.fullmatch(name) is not None


def other_spelling(name: str) -> str:
    """A module's first output is `output` if it is the only one, and `output.0` beside attention weights."""
    match = _HOOKED_OUTPUT.fullmatch(name)
    return name if match is None else match[1] if match[3] else f"{name}.0"


def is_named_logits(name: str) -> bool:
    return _LOGITS.fullmatch(name) is not None and not name.startswith((GRADIENT_PREFIX, PARAMETER_PREFIX))


def is_named_ids(name: str) -> bool:
    return _IDS.search(name) is not None and not name.startswith(GRADIENT_PREFIX)


def layer_in_name(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def compile_pattern(pattern: str, source: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{source}: {pattern!r} is not a regular expression: {error}") from error
