"""Rules that replace the dims stored in dumps, from flags and from a YAML file."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import yaml

from logitcheck.checks.dumps.read.dims import Dims, parse_dims
from logitcheck.checks.dumps.read.names import compile_pattern
from logitcheck.errors import InputError, LayoutError, reason
from logitcheck.formats.streams import as_text

_SIDES = ("both", "baseline", "target")
_MAX_CONFIG_CHARS = 1 << 20
_EMPTY = (None, "", "~", "null", "Null", "NULL")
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


class _Scalar(str):
    """A key or value of the YAML file, with its node."""

    node: yaml.Node


class _Loader(yaml.BaseLoader):
    """Everything stays text, as `match: no` and `dims: 1` must, and knows where it stands."""

    def construct_scalar(self, node: Any) -> _Scalar:
        scalar = _Scalar(node.value)
        scalar.node = node
        return scalar

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise InputError(f"{self.name}, line {key.start_mark.line + 1}: {key.value} is given twice")
        return super().construct_mapping(node, deep)


def read_override_config(path: str | os.PathLike[str]) -> list[Override]:
    """The rules under `overrides:`."""
    try:
        with open(path, "rb") as file, as_text(file) as reader:
            text = reader.read(_MAX_CONFIG_CHARS + 1)
        if len(text) > _MAX_CONFIG_CHARS:
            raise InputError(f"{path}: larger than 1 MiB, the limit for a file of overrides")
        loader = _Loader(text)
        loader.name = str(path)
        root = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, RecursionError, OSError) as error:
        raise InputError(f"{path}: unreadable, or not valid YAML: {reason(error)}") from error
    rules = None if root in _EMPTY else _fields(path, root, ("overrides",)).get("overrides")
    if not isinstance(rules, list) and rules not in _EMPTY:
        raise InputError(f"{_place(path, rules)}: overrides must be a list of rules")
    return [_read_rule(path, rule, text) for rule in rules] if isinstance(rules, list) else []


def _read_rule(path: str | os.PathLike[str], rule: Any, text: str) -> Override:
    for key, value in _fields(path, rule, ("match", "dims", "side")).items():
        if not isinstance(value, str) or not value:
            raise InputError(f"{_place(path, key)}: {key} must be text; put it in quotes")
    for key in {"match", "dims"} - rule.keys():
        raise InputError(f"{_place(path, rule)}: this rule has no {key}")
    end = rule["dims"].node.end_mark.index
    if text[end - 1] not in "'\"" and _LOST_DECLARATION.match(text, end):
        raise InputError(f"{_place(path, rule['dims'])}: YAML reads the # as a comment; quote these dims")
    return _override(str(rule["match"]), str(rule["dims"]), str(rule.get("side", "both")), _place(path, rule))


def _fields(path: str | os.PathLike[str], value: Any, allowed: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{_place(path, value)}: expected a mapping with the keys: {', '.join(allowed)}")
    for key in value.keys() - set(allowed):
        raise InputError(f"{_place(path, key)}: unknown key {key!r}; expected: {', '.join(allowed)}")
    return value


def _place(path: str | os.PathLike[str], value: Any) -> str:
    """The line of a value, or of the first thing in it."""
    if isinstance(value, _Scalar):
        return f"{path}, line {value.node.start_mark.line + 1}"
    return _place(path, next(iter(value))) if value else str(path)
