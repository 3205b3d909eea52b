"""Which rows of two files stand for the same positions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from logitcheck.checks.files.sides import ListSide, StoredSide, without_batch_of_one
from logitcheck.errors import InputError
from logitcheck.logits.layout import RowLayout


def line_up(sides: Mapping[str, StoredSide]) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The leading shape that all share, and its sequences as keywords of `ComparisonStream.finish`."""
    _refuse_other_tokens(list(sides.values()))
    lists = [side for side in sides.values() if isinstance(side, ListSide)]
    first, *others = [side for side in (sides["expected"], *sides.values()) if side.vocab_size] or lists
    if first.vocab_size:
        _match_last_rows(lists, first)
    leading = without_batch_of_one(first.shape[:-1])
    for side in [*others, *lists]:
        shapes = f"{side.name} has shape {side.shape} but {first.name} has {first.shape}"
        if side.vocab_size is None and side.shape[0] != math.prod(leading):
            raise InputError(f"{side.name} has {side.shape[0]} rows but {first.name} has shape {first.shape}")
        if side.vocab_size and without_batch_of_one(side.shape[:-1]) != leading:
            raise InputError(shapes)
        if side.vocab_size not in (None, first.vocab_size):
            raise InputError(f"{shapes}; if the extra columns are padding, give --vocab-size")
    if first.vocab_size == 1:
        raise InputError(f"{first.name}: the last axis of {first.shape} must be a vocabulary of 2 or more")
    lengths = next((side.lengths for side in sides.values() if side.lengths), None)
    return leading, ({"lengths": lengths} if lengths and len(leading) == 1 else {"shape": leading})


def stored_inputs(sides: Mapping[str, StoredSide], layout: Mapping[str, Any]) -> Sequence[Any] | None:
    """Each sequence's tokens, from a side that has one for each row."""
    lengths = layout.get("lengths") or RowLayout(math.prod(layout["shape"]), layout["shape"]).lengths
    for side in sides.values():
        if len(side.inputs) == len(lengths) and side.starts_at_zero:
            pairs = zip(side.inputs, lengths, strict=True)
            if all(ids and len(ids) - length in (0, 1) for ids, length in pairs):
                return side.inputs
    return None


def _refuse_other_tokens(sides: list[StoredSide]) -> None:
    first, *others = [side for side in sides if side.inputs] or sides[:1]
    for side in others:
        for index, (ours, theirs) in enumerate(zip(first.inputs, side.inputs, strict=False)):
            if ours and theirs and ours != theirs:
                raise InputError(f"{first.name} and {side.name} have different tokens in sequence {index}")


def _match_last_rows(lists: list[ListSide], whole: StoredSide) -> None:
    """A model gives a row after a prompt's last token too, for which a response has no entry."""
    lengths = whole.lengths or [whole.shape[-2] if len(whole.shape) > 1 else 1] * math.prod(whole.shape[:-2])
    for side in lists:
        if side.starts_at_zero and lengths == [length + 1 for length in side.lengths]:
            side.add_last_rows()
