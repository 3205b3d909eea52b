"""Dims strings: what each axis of a dumped tensor is, and how ranks divide it.

Both of SGLang's spellings are read, `t h(tp,partial)` and `t h[tp:partial] # cp:replicated`.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from logitcheck.errors import LayoutError

# In the order in which a replica is named after the first axis that sets it apart.
PARALLEL_AXES = (
    *("tp", "cp", "ep", "sp", "recompute_pseudo", "dp", "etp", "edp"),
    *("attn_tp", "attn_cp", "attn_dp", "moe_ep", "moe_tp", "moe_dp"),
)
TOKEN_NAMES = ("t", "s")

_NAME = r"[A-Za-z_]\w*"
_TOKEN = re.compile(
    rf"(?:(?P<name>{_NAME})|\((?P<fused>{_NAME}(?:\*{_NAME})+)\))"
    r"(?:\[(?P<square>[^\[\]]*)\]|\((?P<round>[^()]*)\))?"
)
_QUALIFIERS = ("zigzag", "natural", "partial", "sharded")

Axes = tuple[tuple[str, ...], ...]
"""The names of a tensor's axes: several where an axis is fused, none for a `1` to drop."""


@dataclass(frozen=True)
class Split:
    """One tensor axis, divided over one parallel axis."""

    position: int
    axis: str
    zigzag: bool = False
    partial: bool = False


@dataclass(frozen=True)
class Dims:
    text: str
    axes: Axes
    splits: tuple[Split, ...]
    """In the order in which to undo them: by tensor axis from the left, and innermost first."""
    replicated: tuple[str, ...]
    dp_axis: str


def find_axis(axes: Axes | None, *names: str) -> int | None:
    """The position of the first of `names` that is there."""
    return next((at for name in names for at, parts in enumerate(axes or ()) if name in parts), None)


@lru_cache(maxsize=1024)
def parse_dims(text: str) -> Dims:
    try:
        return _parse(text)
    except LayoutError as error:
        raise LayoutError(f"dims {text!r}: {error}") from None


def _parse(text: str) -> Dims:
    tokens, _, declarations = text.partition("#")
    parsed = [_parse_token(token, position) for position, token in enumerate(tokens.split())]
    if not parsed:
        raise LayoutError("it names no axis")
    axes = tuple(names for names, _ in parsed)
    splits = tuple(split for _, own in parsed for split in reversed(own))
    replicated, dp_axes = [], []
    for declaration in declarations.split():
        if declaration.startswith("dp:="):
            dp_axes.append(_parallel_axis(declaration.removeprefix("dp:=")))
        elif declaration.endswith(":replicated"):
            replicated.append(_parallel_axis(declaration.removesuffix(":replicated")))
        else:
            raise LayoutError(f"{declaration!r} is neither AXIS:replicated nor dp:=AXIS")
    _refuse_repeats([name for names in axes for name in names])
    _refuse_repeats([split.axis for split in splits] + replicated)
    _refuse_repeats(["dp:="] * len(dp_axes))
    return Dims(text, axes, splits, tuple(replicated), dp_axes[0] if dp_axes else "dp")


def _parse_token(token: str, position: int) -> tuple[tuple[str, ...], list[Split]]:
    if token == "1":
        return (), []
    match = _TOKEN.fullmatch(token)
    if not match:
        raise LayoutError(f"cannot read {token!r}; write an axis as h, h(tp), h[tp] or (n*d), without spaces")
    names = tuple((match["name"] or match["fused"]).split("*"))
    inside = match["round"] if match["square"] is None else match["square"]
    if inside is None:
        return names, []
    words = inside.split(",")
    if match["round"] is not None and any(word in _QUALIFIERS for word in words):
        axes = [word for word in words if word not in _QUALIFIERS]
        if len(axes) > 1:
            raise LayoutError(f"{token!r} names several parallel axes; write them as s[cp:zigzag,sp]")
        modifiers = [(axis, [word for word in words if word in _QUALIFIERS]) for axis in axes]
    else:
        pieces = (word.partition(":") for word in words)
        modifiers = [(axis, rest.split("+") if colon else []) for axis, colon, rest in pieces]
    return names, [_split(position, names, axis, qualifiers) for axis, qualifiers in modifiers]


def _split(position: int, names: tuple[str, ...], axis: str, qualifiers: list[str]) -> Split:
    for word in qualifiers:
        if word not in _QUALIFIERS:
            raise LayoutError(f"{word!r} is not one of {', '.join(_QUALIFIERS)}")
    _refuse_repeats(qualifiers)
    zigzag, partial = "zigzag" in qualifiers, "partial" in qualifiers
    if zigzag and (partial or "natural" in qualifiers):
        raise LayoutError("zigzag goes with neither natural nor partial")
    if zigzag and (len(names) > 1 or names[0] not in TOKEN_NAMES):
        raise LayoutError("only s and t can be zigzag")
    return Split(position, _parallel_axis(axis), zigzag, partial)


def _parallel_axis(word: str) -> str:
    if word not in PARALLEL_AXES:
        raise LayoutError(f"{word!r} is not a parallel axis ({', '.join(PARALLEL_AXES)})")
    return word


def _refuse_repeats(words: list[str]) -> None:
    seen = set()
    for word in words:
        if word in seen:
            raise LayoutError(f"{word!r} occurs twice")
        seen.add(word)
