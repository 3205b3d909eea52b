"""What SGLang's naming conventions say about a value, and users' patterns for names."""

import re

from logitcheck.errors import InputError

HOOK_PREFIX = "non_intrusive__"
GRADIENT_PREFIX = "grad__"
PARAMETER_PREFIX = "param__"
# What a Dumper adds to a meta.
INPUTS_KEY, PRECISION_KEY, LENGTH_KEY, LOGITS_KEY = "input_ids", "precision", "context_length", "is_logits"
UNRECORDED_TAG = "unrecorded"  # of a file that stands for a value which could not be saved

_FIRST_OUTPUT = re.compile(r"(.*\.output)(?:\.0)?", re.DOTALL)
_OUTPUT = re.compile(r"(?:(.*)\.)?output(?:\.\d+|\.logits|\.last_hidden_state)*", re.DOTALL)
_LAYER = re.compile(r"(?:^|[._])(?:layers?|h|blocks?)[._](\d{1,6})(?:[._]|$)")
_MODEL_OUTPUT = re.compile(rf"({HOOK_PREFIX})?output(\..*)?", re.DOTALL)
_LOGITS = re.compile(rf"({HOOK_PREFIX})?(.*\.)?((lm_|final_|output_|next_token_)?logits|lm_head\.output)")
_IDS = re.compile(r"(^|[._])(ids|indices|idx|positions)$")
_OF_EXPERTS = re.compile(r"expert|rout|moe|topk|(^|[._])gate($|\.|_logits)", re.IGNORECASE)


def is_model_output(name: str) -> bool:
    return _MODEL_OUTPUT.fullmatch(name) is not None


def shown_name(name: str) -> str:
    return name.replace(HOOK_PREFIX, "", 1)


def module_of_output(name: str) -> str | None:
    match = _OUTPUT.fullmatch(shown_name(name))
    return match and (match[1] or "")


def spellings(name: str) -> list[str]:
    """The names that one value may have, this one first: by hand or from a hook, and alone or in a tuple.

    A module's first output is `output` if it is the only one, and `output.0` beside attention weights.
    """
    gradient = GRADIENT_PREFIX if name.startswith(GRADIENT_PREFIX) else ""
    bare = name.removeprefix(gradient).removeprefix(HOOK_PREFIX)
    match = _FIRST_OUTPUT.fullmatch(bare)
    forms = [bare, match[1], f"{match[1]}.0"] if match else [bare]
    return [name, *(gradient + prefix + form for form in forms for prefix in (HOOK_PREFIX, ""))]


def matches_whole(pattern: re.Pattern[str], name: str) -> bool:
    """A user's pattern may give a name as the report shows it, unless it speaks of the hidden prefix."""
    names = [name] if HOOK_PREFIX.rstrip("_") in pattern.pattern else [name, shown_name(name)]
    return any(map(pattern.fullmatch, names))


def is_named_logits(name: str) -> bool:
    return _LOGITS.fullmatch(name) is not None and not name.startswith((GRADIENT_PREFIX, PARAMETER_PREFIX))


def is_named_ids(name: str) -> bool:
    return _IDS.search(name) is not None and not name.startswith(GRADIENT_PREFIX)


def is_of_experts(name: str) -> bool:
    return _OF_EXPERTS.search(name) is not None


def layer_in_name(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def compile_pattern(pattern: str, source: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{source}: {pattern!r} is not a regular expression: {error}") from error
