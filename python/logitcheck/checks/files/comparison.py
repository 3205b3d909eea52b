"""Comparing files of any size, a window of rows at a time."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from logitcheck.checks.files.opening import open_side
from logitcheck.checks.files.rows import line_up, stored_inputs
from logitcheck.checks.files.sides import without_batch_of_one
from logitcheck.errors import InputError, as_input_error
from logitcheck.formats.arrays import dtype_name
from logitcheck.formats.locations import Location
from logitcheck.formats.stored_tensor import open_tensor
from logitcheck.formats.streams import mappable_path
from logitcheck.logits.base_files import comparable
from logitcheck.logits.comparison import ComparisonStream
from logitcheck.logits.result import Comparison
from logitcheck.memory import release_freed_memory
from logitcheck.report.blocks import Block, Fields, Text
from logitcheck.runners.models.loading import token_decoder
from logitcheck.verdict.coverage import SAME_FILE

_WINDOW_BYTES = 2**27
_WINDOW_ROWS = 2**16
_USUAL_KEYS = {"mask": ["mask", "attention_mask"], "targets": ["targets"], "input_ids": ["input_ids"]}


def compare_files(
    files: Mapping[str, Sequence[Location]],
    reading: Mapping[str, Mapping[str, Any]],
    *,
    progress: Callable[[int, int], None],
    tokenizer: Any = None,
    **settings: Any,
) -> tuple[Comparison, list[Block]]:
    """`files` has "actual" and "expected", and may have "baseline", "mask", "targets" and "input_ids".

    `reading` has each side's `Logits` options; `settings` go to the comparison, and `tokenizer` shows
    tokens as text and reads saved responses. The blocks say what was read.
    """
    with as_input_error():
        stream = ComparisonStream(**settings)
    with ExitStack() as cleanup:
        sides = {x: open_side(files[x], reading[x], tokenizer, cleanup) for x in reading if x in files}
        leading, layout = line_up(sides)
        per_row = {key: _per_row(key, files[key], leading, cleanup) for key in _USUAL_KEYS if key in files}
        input_ids = per_row.pop("input_ids", None)
        for side in sides.values():
            if side.mask is not None:
                per_row["mask"] = side.mask & per_row.get("mask", True)
        total = math.prod(leading)
        row_bytes = sum(side.row_bytes for side in sides.values())
        step = max(1, min(_WINDOW_ROWS, _WINDOW_BYTES // max(1, row_bytes)))
        with as_input_error():
            for start in range(0, total, step):
                stop = min(start + step, total)
                window = comparable({role: side.rows(start, stop) for role, side in sides.items()})
                window |= {role: values[start:stop] for role, values in per_row.items()}
                stream.add(**window)
                del window  # its pages leave memory before the next are read
                release_freed_memory()
                progress(stop, total)
            if input_ids is None:
                layout["input_ids"] = stored_inputs(sides, layout)
            else:
                layout["input_ids"] = input_ids.split(layout.get("lengths") or max(leading[-1:], default=1))
            decode = None if tokenizer is None else token_decoder(tokenizer)
            comparison = stream.finish(**layout, decode=decode)
    inputs = {role: {"name": x.name, "type": x.kind, "shape": x.shape} for role, x in sides.items()}
    notes = [f"{role} was rounded from float64 to float32" for role, x in sides.items() if x.is_narrowed]
    notes += dict.fromkeys(note for side in sides.values() for note in side.notes)
    if (
        _identity(files["actual"]) == _identity(files["expected"])
        and reading["actual"] == reading["expected"]
    ):
        comparison = replace(comparison, gaps=[SAME_FILE, *comparison.gaps])
    lines = [Text(f"{x.name} ({x.kind}, {x.shape})", label=f"{role:<10}") for role, x in sides.items()]
    lines += [Text(note, label="note      ") for note in notes]
    return comparison, [*lines, Fields({"inputs": inputs, "notes": notes + comparison.notes})]


def _identity(locations: Sequence[Location]) -> list[tuple[int, int, str | None]]:
    """The same for any two names of one file."""
    return [((found := os.stat(name)).st_dev, found.st_ino, key) for name, key in locations]


def _per_row(
    role: str, locations: Sequence[Location], leading: tuple[int, ...], cleanup: ExitStack
) -> torch.Tensor:
    """The mask, the targets or the input ids, flat."""
    if len(locations) > 1:
        raise InputError(f"--{role.replace('_', '-')} takes one file, not {len(locations)}")
    name, key = locations[0]
    stored = open_tensor(mappable_path(name, cleanup), name, key, _USUAL_KEYS[role], cleanup)
    if without_batch_of_one(stored.shape) != leading:
        raise InputError(
            f"{stored.name}: the {role} must have shape {list(leading)}, not {list(stored.shape)}"
        )
    values = stored.whole().flatten().clone()
    if role != "mask":
        if stored.dtype.is_floating_point or stored.dtype == torch.bool:
            raise InputError(f"{stored.name}: {role} must be integers, not {dtype_name(stored.dtype)}")
        return values.long()
    if not ((values == 0) | (values == 1)).all():
        raise InputError(f"{stored.name}: a mask may hold only 0 and 1, where 1 marks a position that counts")
    if not values.bool().any():
        raise InputError(f"{stored.name}: the mask selects no position")
    return values.bool()
