"""Reading the logits: everything that a verdict needs, as a few numbers per row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.formats.arrays import LOGIT_DTYPES, dtype_name
from logitcheck.formats.side import Side
from logitcheck.logits.edges import EdgeSearch
from logitcheck.logits.fingerprint import as_side
from logitcheck.logits.inputs import checked_dtype, checked_mask, checked_targets
from logitcheck.logits.measure_bound import ANY_VOCABULARY, measure_bound
from logitcheck.logits.measure_whole import measure_whole
from logitcheck.logits.rows import RowReader, Rows
from logitcheck.verdict.limits import Limits, least_precise


@dataclass(frozen=True)
class Setting:
    """What was compared, apart from the rows."""

    vocab_size: int | None  # None if no side knows it
    dtypes: dict[str, str]  # by side: "actual", "expected" and perhaps "baseline"
    is_lower_bound: bool
    notes: tuple[str, ...]
    lists: frozenset[str] = frozenset()  # the sides that are bare lists


class MeasuredRows(NamedTuple):
    setting: Setting
    shape: torch.Size
    rows: Rows
    read_rows: RowReader  # expected and actual at some flat rows; a collective under a process group


def measure(
    given: Mapping[str, Any],
    stated_dtypes: Mapping[str, Any] | None,
    mask: Any,
    targets: Any,
    top_k: int,
    limits: Limits,
    *,
    allows_edges: bool = True,
    is_filtered: bool = False,
) -> MeasuredRows:
    """`given` has "actual", "expected" and "baseline", which may be None.

    With `allows_edges`, a row in which noise has moved a filter's edge is compared on the tokens that both
    sides keep. `is_filtered` says that earlier rows had such an edge.
    """
    sides = {name: as_side(side) for name, side in given.items() if side is not None or name != "baseline"}
    if unknown := set(stated_dtypes or ()) - set(sides):
        raise ValueError(f"dtypes names {unknown.pop()!r}, but the sides are {', '.join(sides)}")
    leading, vocab_size = _common_shape(sides)
    shape = (*leading, vocab_size or ANY_VOCABULARY)
    counted = checked_mask(mask, shape)
    targets = checked_targets(targets, shape, counted)
    top_k, logprob_rtol = min(top_k, shape[-1]), limits.get("logprob_rtol", 0.0)
    dtypes = {name: dtype_name(side.dtype) for name, side in sides.items()}
    dtypes |= {name: checked_dtype(dtype) for name, dtype in (stated_dtypes or {}).items()}
    stored = {name: side for name, side in sides.items() if side.whole is None}
    lists = frozenset(name for name, side in stored.items() if side.vocab_size is None)
    search = EdgeSearch(LOGIT_DTYPES[least_precise(dtypes.values())], is_filtered) if allows_edges else None
    if stored:
        _refuse_different_ids("input tokens", {name: side.tokens for name, side in stored.items()}, counted)
        targets = _common_targets(targets, stored, counted)
        rows, read_rows = measure_bound(sides, lists, counted, targets, top_k, logprob_rtol, search)
    else:
        whole = {name: side.whole for name, side in sides.items()}
        rows, read_rows = measure_whole(whole, counted, targets, top_k, logprob_rtol, search)
    notes = [f"{name} {note}" for name, side in sides.items() for note in side.notes]
    setting = Setting(vocab_size, dtypes, bool(stored), (*notes, *_other_texts(given)), lists)
    return MeasuredRows(setting, leading, rows, read_rows)


def _other_texts(given: Mapping[str, Any]) -> list[str]:
    """A note, if both sides come from `generate()` and chose different tokens."""
    ours, theirs = (getattr(given[name], "sequences", None) for name in ("actual", "expected"))
    if ours is None or theirs is None or ours.shape != theirs.shape or torch.equal(ours.cpu(), theirs.cpu()):
        return []
    return ["the sides generated different tokens, and the rows after those saw different text"]


def _common_shape(sides: dict[str, Side]) -> tuple[torch.Size, int | None]:
    expected = sides["expected"]
    vocab_size = next(filter(None, (side.vocab_size for side in (expected, *sides.values()))), None)
    for name, side in sides.items():
        if side.leading != expected.leading:
            ours, theirs = ([*each.leading, each.vocab_size or vocab_size] for each in (side, expected))
            swapped = ": are two axes swapped?" if sorted(side.leading) == sorted(expected.leading) else ""
            raise ValueError(f"{name} has shape {ours}, but expected has {theirs}{swapped}")
        if side.vocab_size not in (None, vocab_size):
            raise ValueError(
                f"{name} has {side.vocab_size} columns and expected has {vocab_size}; if the extra ones "
                "are padding, say where the vocabulary ends with Logits(..., vocab_size=)"
            )
    return expected.leading, vocab_size


def _common_targets(given: Tensor | None, stored: dict[str, Side], counted: Tensor) -> Tensor | None:
    """The targets whose logprob every side can give: the caller's, or else the fingerprints' own."""
    held = {name: side.targets for name, side in stored.items()}
    # A list has no target where the token's id could not be told.
    told = [
        side.targets >= 0 for side in stored.values() if side.vocab_size is None and side.targets is not None
    ]
    is_told = torch.stack([torch.ones_like(counted), *told]).all(0)
    _refuse_different_ids("targets", {"the targets argument": given, **held}, counted & is_told)
    needed = [ids for name, ids in held.items() if name != "baseline" or stored[name].top_k == 0]
    if any(ids is None for ids in needed):
        if given is not None:
            raise ValueError("targets were given, but a fingerprint or a list was made without targets=")
        return None
    found = needed[0] if needed else given
    return None if found is None else found.where(is_told, -1)


def _refuse_different_ids(what: str, ids: dict[str, Tensor | None], counted: Tensor) -> None:
    present = [(name, tensor) for name, tensor in ids.items() if tensor is not None]
    for name, tensor in present[1:]:
        if (places := ((tensor != present[0][1]) & counted).nonzero()).shape[0]:
            raise ValueError(
                f"the {what} of {present[0][0]} and of {name} differ, first at {places[0].tolist()}: "
                "the two did not see the same data"
            )
