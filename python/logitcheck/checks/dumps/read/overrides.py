"""Rules that replace the dims stored in dumps, from flags and from a YAML file."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from logitcheck.checks.dumps.read.dims import Dims, parse_dims
from logitcheck.checks.dumps.read.names import compile_pattern
from logitcheck.errors import InputError, LayoutError, reason
from logitcheck.formats.streams import as_text

_SIDES = ("both", "baseline", "target")
_MAX_CONFIG_CHARS = 1 << 20
_EMPTY = ("", "~", "null", "Null", "NULL")
_LOST_DECLARATION = re.compile(r"[ \t]+#[ \t]*(dp:=|\w+:replicated)")


@dataclass(frozen=True)
class Override:
    pattern: re.Pattern[str]
    dims: Dims
    side: str


def overridden_dims(rules: Iterable[Override], name: str, side: str) -> Dims | None:
    """The dims of the first rule for this side whose pattern is found in `name`."""
    return next((r.dims for r in rules if r.side in ("both", side) and r.pattern.search(name)), None)


def parse_override(text: str, side: str, source: str) -> Override:
    pattern, _, dims = (part.strip() for part in text.partition(":"))
    if not pattern or not dims:
        raise InputError(f"{source}: expected REGEX:DIMS, such as 'attn_q:t n(tp) d', not {text!r}")
    return _override(pattern, dims, side, source)


def _override(pattern: str, dims: str, side: str, source: str) -> Override:
    if side not in _SIDES:
        raise InputError(f"{source}: side must be one of {', '.join(_SIDES)}, not {side!r}")
    try:
        return Override(compile_pattern(pattern, source), parse_dims(dims), side)
    except LayoutError as error:
        raise InputError(f"{source}: {error}") from error


def read_override_config(path: str | os.PathLike[str]) -> list[Override]:
    """The rules under `overrides:`."""
    try:
        with open(path, "rb") as file, as_text(file) as reader:
            text = reader.read(_MAX_CONFIG_CHARS + 1)
        if len(text) > _MAX_CONFIG_CHARS:
            raise InputError(f"{path}: larger than 1 MiB, the limit for a file of overrides")
        # As nodes everything stays text, as `match: no` and `dims: 1` must, and knows its line.
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, RecursionError, OSError) as error:
        raise InputError(f"{path}: unreadable, or not valid YAML: {reason(error)}") from error
    rules = (
        None if root is None or root.value in _EMPTY else _fields(path, root, "overrides").get("overrides")
    )
    if rules is None or rules.value in _EMPTY:
        return []
    if not isinstance(rules, yaml.SequenceNode):
        raise InputError(f"{_place(path, rules)}: overrides must be a list of rules")
    return [_read_rule(path, rule, text) for rule in rules.value]


def _read_rule(path: str | os.PathLike[str], node: yaml.Node, text: str) -> Override:
    rule = _fields(path, node, "match", "dims", "side")
    for key, own in rule.items():
        if not isinstance(own.value, str) or not own.value:
            raise InputError(f"{_place(path, own)}: {key} must be text; put it in quotes")
    for key in {"match", "dims"} - rule.keys():
        raise InputError(f"{_place(path, node)}: this rule has no {key}")
    end = rule["dims"].end_mark.index
    if text[end - 1] not in "'\"" and _LOST_DECLARATION.match(text, end):
        raise InputError(f"{_place(path, rule['dims'])}: YAML reads the # as a comment; quote these dims")
    side = rule["side"].value if "side" in rule else "both"
    return _override(rule["match"].value, rule["dims"].value, side, _place(path, node))


def _fields(path: str | os.PathLike[str], node: yaml.Node, *allowed: str) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise InputError(f"{_place(path, node)}: expected a mapping with the keys: {', '.join(allowed)}")
    fields = {}
    for key, own in node.value:
        if key.value not in allowed:
            name = repr(key.value) if isinstance(key.value, str) else "that is no text"
            raise InputError(f"{_place(path, key)}: unknown key {name}; expected: {', '.join(allowed)}")
        if key.value in fields:
            raise InputError(f"{_place(path, key)}: {key.value} is given twice")
        fields[key.value] = own
    return fields


def _place(path: str | os.PathLike[str], node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
