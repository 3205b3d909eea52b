"""Rules that replace the dims stored in dumps, from flags and from a YAML file."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from logitcheck.dumps.dims import Dims, parse_dims
from logitcheck.dumps.notes import LayoutError
from logitcheck.dumps.patterns import compile_pattern
from logitcheck.errors import InputError, reason

_SIDES = ("both", "baseline", "target")
_MAX_CONFIG_BYTES = 1 << 20
_LOST_DECLARATION = re.compile(r"[ \t]+#[ \t]*(dp:=|\w+:replicated)")


@dataclass(frozen=True)
class Override:
    pattern: re.Pattern[str]
    dims: Dims
    side: str


def overridden_dims(rules: Iterable[Override], name: str, side: str) -> Dims | None:
    """The dims of the first rule for this side whose pattern is found in `name`."""
    return next(
        (rule.dims for rule in rules if rule.side in ("both", side) and rule.pattern.search(name)), None
    )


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
    """The rules under `overrides:`. Nodes are read, not values, so `match: no` and `dims: 1` stay text."""
    text = _read_text(path)
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {reason(error)}") from error
    rules = None if root is None or _is_empty(root) else _fields(path, root, ("overrides",)).get("overrides")
    if rules is None or _is_empty(rules):
        return []
    if not isinstance(rules, yaml.SequenceNode):
        raise InputError(f"{_place(path, rules)}: overrides must be a list of rules")
    return [_read_rule(path, node, text) for node in rules.value]


def _read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise InputError(f"{path}: larger than 1 MiB, the limit for a file of overrides")
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {reason(error)}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def _read_rule(path: str | os.PathLike[str], node: yaml.Node, text: str) -> Override:
    fields = _fields(path, node, ("match", "dims", "side"))
    for key, value in fields.items():
        if not isinstance(value, yaml.ScalarNode) or _is_empty(value):
            raise InputError(f"{_place(path, value)}: {key} must be text; put it in quotes")
    for key in ("match", "dims"):
        if key not in fields:
            raise InputError(f"{_place(path, node)}: this rule has no {key}")
    dims = fields["dims"]
    end = dims.end_mark.index
    if text[end - 1] not in "'\"" and _LOST_DECLARATION.match(text, end):
        raise InputError(f"{_place(path, dims)}: YAML reads the # as a comment; put these dims in quotes")
    side = fields["side"].value if "side" in fields else "both"
    return _override(fields["match"].value, dims.value, side, _place(path, node))


def _fields(path: str | os.PathLike[str], node: yaml.Node, allowed: tuple[str, ...]) -> dict[str, yaml.Node]:
    expected = ", ".join(allowed)
    if not isinstance(node, yaml.MappingNode):
        raise InputError(f"{_place(path, node)}: expected a mapping with the keys: {expected}")
    fields = {}
    for key, value in node.value:
        name = key.value if isinstance(key, yaml.ScalarNode) else "..."
        if name not in allowed:
            raise InputError(f"{_place(path, key)}: unknown key {name!r}; expected: {expected}")
        if name in fields:
            raise InputError(f"{_place(path, key)}: {name} is given twice")
        fields[name] = value
    return fields


def _is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null") or node.value == ""


def _place(path: str | os.PathLike[str], node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
