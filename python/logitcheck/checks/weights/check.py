"""`check_weights`: do two sides hold the same weights?"""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.weights.matcher import WeightMatcher
from logitcheck.checks.weights.result import WeightsResult
from logitcheck.checks.weights.sides import Weights, named_tensors
from logitcheck.errors import InputError
from logitcheck.report.text import counted, printable, some_of
from logitcheck.traces.facts import name_of
from logitcheck.verdict.coverage import SAME_FILE
from logitcheck.verdict.gate import Gate


@torch.no_grad()
def check_weights(
    actual: Weights,
    expected: Weights,
    *,
    previous: Weights | None = None,
    skip: str | Collection[str] | None = None,
) -> WeightsResult:
    """Tell whether two sides hold the same weights, as after a sync or a conversion.

    Tensors are paired by value, so they may be renamed, fused, split, transposed or rounded to 16 bits.
    Beyond that rounding, every element must be equal.

    Args:
        actual: The weights under test: a module, a state dict, a checkpoint's file or folder, or pairs of a
            name and a tensor. Pairs are read one at a time, and may repeat a name for each rank's shard.
        expected: The reference, in any of the same forms, with each weight whole.
        previous: The reference's earlier weights. A tensor that holds those is called stale.
        skip: Shell patterns such as "*.inv_freq", for the weights and modules to leave out on both sides.

    Returns:
        The verdict, with the names of the weights that are missing, stale or different.

    Raises:
        InputError: If a side has no tensors, or a checkpoint cannot be read.

    Examples:
        >>> q, k = torch.randn(8, 16), torch.randn(8, 16)
        >>> lc.check_weights({"qk": torch.cat([q, k]).bfloat16()}, {"q": q, "k": k}).passed
        True
        >>> lc.check_weights({"q": q, "k": k}, {"q": q, "k": k + 1}, previous={"q": q, "k": k}).stale
        ['k']
    """
    skips = Skips(skip)

    def tensors(side: Weights, title: str) -> Iterator[tuple[str, Tensor]]:
        return (pair for pair in named_tensors(side, title, cleanup) if not skips.cover(pair[0]))

    def whole(side: Weights, title: str) -> dict[str, Tensor]:
        if len(found := dict(pairs := list(tensors(side, title)))) < len(pairs):
            raise InputError(f"{title} has a name twice; only actual may come in shards")
        return found

    with ExitStack() as cleanup:
        theirs = whole(expected, "expected")
        matcher = WeightMatcher(theirs, None if previous is None else whole(previous, "previous"))
        for name, tensor in tensors(actual, "actual"):
            matcher.add(name, tensor)
        if not (theirs and matcher.count):
            raise InputError(
                f"{'actual' if theirs else 'expected'} has no tensors, so nothing would be compared"
            )
        faults, extra, partial = matcher.faults()
    paths = [one for one in (actual, expected) if isinstance(one, str | os.PathLike)]
    is_one_file = len(paths) == 2 and os.path.samefile(*paths)
    gaps = {
        "Actual's {} is quantised. check_model compares such weights": matcher.quantised,
        "Expected has nothing for actual's {}": [] if matcher.quantised else extra,
        "Actual's {} agrees only to 16 bits, unlike the rest. It may be stale": matcher.coarser,
        "Actual holds only a part of {}. Give the other ranks' shards too": partial,
        "The rows or columns of {} are reordered, which only check_model can judge": matcher.reordered,
    }
    return WeightsResult(
        faults=faults,
        count=matcher.count,
        gates=[Gate("wrong_weights", len(faults), 0, faults[0].name if faults else None)],
        gaps=[_gap(words, names) for words, names in gaps.items() if names] + [SAME_FILE] * is_one_file,
        resolution=list(_resolution(matcher, skips.patterns)),
    )


def assert_weights_close(actual: Weights, expected: Weights, **options: Any) -> None:
    """Raise an AssertionError with the report unless `check_weights` passes.

    Args:
        actual: The weights under test.
        expected: The reference.
        **options: Those of `check_weights`.

    Examples:
        >>> model = torch.nn.Linear(8, 8)
        >>> lc.assert_weights_close({name: one.half() for name, one in model.named_parameters()}, model)
    """
    __tracebackhide__ = True
    result = check_weights(actual, expected, **options)
    if not result.passed:
        raise AssertionError(str(result))


def _gap(words: str, names: list[str]) -> str:
    shown = [printable(name) for name in dict.fromkeys(names)]
    return f"{words.format(some_of(shown, 3))}. To leave it out, give skip={shown[0]!r}."


def _resolution(matcher: WeightMatcher, patterns: list[str]) -> Iterator[str]:
    for dtype, count in (+matcher.rounded).items():
        yield f"Equal once both sides are rounded to {name_of(dtype)}: {counted(count, 'tensor')}."
    if matcher.is_rearranged:
        yield (
            "Some tensors were paired by value and by their layer's number. Whether a layer uses each in the "
            "right role, as in the order of a fused one's parts, only check_model can tell."
        )
    if patterns:
        yield f"Left out, as asked: {some_of(list(map(printable, patterns)))}."
