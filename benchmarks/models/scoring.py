"""Running one change in one architecture, and counting the mistakes."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch

import logitcheck as lc

from . import bugs, harmless  # noqa: F401  (they fill the list)
from .changes import CHANGES, Change
from .families import Family, NotApplicableError

__all__ = ["CHANGES", "DTYPES", "Case", "run_case", "score_table"]

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# These untie the head, which is harmless only until the first update. The check says so.
_SKIPPED = dict.fromkeys(("head_untied", "final_gain_folded_into_head"), "training")


class Case(NamedTuple):
    held_out: bool
    is_bug: bool
    dtype: str
    passed: bool
    is_located: bool
    ratio: float
    mistake: str | None
    has_line: bool = False


def run_case(family: Family, change: Change, dtype: str) -> Case | None:
    parts, expected = family.pair(DTYPES[dtype])
    torch.manual_seed(0)
    try:
        faulty = change.make(parts)
    except NotApplicableError:
        return None
    names = [
        parts.name_of(one) for one in (faulty if isinstance(faulty, tuple) else [faulty]) if change.is_bug
    ]
    result = lc.check_model(parts.model, expected, skip=_SKIPPED.get(change.name))
    is_located = result.module in names
    is_right = is_located if change.is_bug else result.passed
    mistake = (
        None if is_right else f"{result.headline}; it should name {names[0]!r}" if names else result.headline
    )
    if is_right and (others := [fault.module for fault in result.faults[1:] if fault.module not in names]):
        mistake = (
            None if change.name.endswith(("every_layer", "embedding_row")) else f"it also names {others}"
        )
    ratio = max((module.ratio for module in result.modules), default=0)
    return Case(family.held_out, change.is_bug, dtype, result.passed, is_located, ratio, mistake)


def score_table(cases: Sequence[Case]) -> str:
    lines = [
        "| Set | dtype | Bugs | Found | Right module | Harmless | False alarms | Largest harmless ratio |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for held_out, dtype in product((False, True), DTYPES):
        chosen = [case for case in cases if (case.held_out, case.dtype) == (held_out, dtype)]
        planted, clean = ([case for case in chosen if case.is_bug == is_bug] for is_bug in (True, False))
        cells = [
            "Held out" if held_out else "Tuning",
            dtype,
            len(planted),
            sum(not case.passed for case in planted),
            sum(case.is_located for case in planted),
            len(clean),
            sum(not case.passed for case in clean),
            f"{max((case.ratio for case in clean), default=0):.2f}",
        ]
        if chosen:
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)
