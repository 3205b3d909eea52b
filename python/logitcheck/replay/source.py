"""Finding the lines of actual's code that made a wrong value.

From the wrong value, walk back through the operations of the faulty call until every path ends at a value
that the reference also has. The first operations that were passed are where the two part.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.replay.blame import Fault
from logitcheck.replay.engine import Replayer
from logitcheck.traces.operations import SAMPLE_SIZE, OperationLog, Sources
from logitcheck.traces.recording import Call, Line, Operation, Recording

MOST_LINES = 8

_MASKED = -1e4  # masks are alike if they hide the same places
_LINES_BEFORE = 3


class SourceLine(NamedTuple):
    file: str
    line: int
    text: str


def faulty_lines(fault: Fault, replayer: Replayer, logged: Recording, sources: Sources) -> list[SourceLine]:
    """`logged` is the fault's recording, or another of the same call, with its operations."""
    call = next(
        (one for one in logged.calls if (one.module, one.repeat) == (fault.call.module, fault.call.repeat)),
        None,
    )
    if call is None:
        return []
    entry = fault.entry and logged.entries.get(fault.entry.site)
    own = [index for index, operation in enumerate(logged.operations) if operation.call is call]
    lines: list[Line] = []
    if logged.is_graph:
        call = logged.calls[0]
        own = _operations_after(logged, entry.operation if entry else None, fault.call)
    if fault.point.site.is_gradient:
        operations = [logged.operations[index] for index in own]
        kernels = [line for one in operations if not one.size for line in _kernel_lines(one, logged, sources)]
        lines = [*kernels, *(line for one in operations if one.size for line in one.lines[:1])]
    elif entry and entry.operation is not None and logged.samples is not None:
        wrong = _wrong_operations(fault, replayer, logged, call, entry.operation)
        lines = list(_ranked(wrong, logged, call, sources))
    # A wrong argument shows in the line that passes it, and a step that was left out in none.
    passing = list(entry.call.lines) if entry and not entry.site.is_result else []
    if not lines and passing:
        lines = [*passing, *_before(passing[0], sources)]
    body = _body(call.body, sources)[::-1] if call.body and not lines else []
    found = dict.fromkeys(
        line[:2] for line in [*lines[: MOST_LINES - 1], *passing[:1], *lines, *body, *call.lines[:1]]
    )
    texts = {(file, number): text for (file, _), code in sources.items() for number, text in code.items()}
    return [SourceLine(*place, texts.get(place, "")) for place in list(found)[:MOST_LINES]]


def _operations_after(logged: Recording, start: int | None, call: Call) -> list[int]:
    """In a graph, those that a gradient passes on its way from the next recorded tensors to this one."""
    ends = {one.operation for one in logged.entries.values()}
    if start is None:  # a weight's
        return [
            one.operation for one in logged.entries.values() if one.call is call and one.operation is not None
        ]
    found, open_ends = [], {start}
    for index, operation in enumerate(logged.operations[start + 1 :], start + 1):
        if not open_ends.isdisjoint(operation.inputs):
            found.append(index)
            open_ends |= set() if index in ends else {index}
    return found


def _kernel_lines(operation: Operation, logged: Recording, sources: Sources) -> Sequence[Line]:
    return operation.lines[:1] if logged.is_graph else _body(operation.lines[0], sources)[::-1]


def _wrong_operations(
    fault: Fault, replayer: Replayer, logged: Recording, call: Call, last: int
) -> list[int]:
    """Those in the call that lead to the wrong value, and whose results the reference does not have."""
    assert logged.samples is not None
    log = OperationLog({}, is_sorted_too=logged.is_graph)
    replayer.run_reference(fault.replay.run.plan, stores=False, log=log)
    by_size: dict[int, list[int]] = defaultdict(list)
    for index, operation in enumerate(log.operations):
        by_size[operation.size].append(index)
    theirs, score = log.samples(), fault.score
    floor = (
        min(score.floor, fault.replay.noise.precision.coarsest_floor * 8)
        or fault.replay.noise.precision.least_floor
    )
    tolerance = max(math.sqrt(floor * min(score.error, 0.1)), floor)
    right = {
        one.operation
        for site, one in logged.entries.items()
        if (known := replayer.recordings[fault.point.step].entries.get(site))
        and known.value in fault.replay.verified
    }
    wrong, waiting = set(), [last]
    while waiting:
        index = waiting.pop()
        operation = logged.operations[index]
        if index in wrong or index in right or call not in operation.call.outwards():
            continue
        candidates = by_size[operation.size]
        # Another framework may lay the same values out otherwise.
        halves = (
            zip(
                logged.samples[index].split(SAMPLE_SIZE),
                theirs[candidates].split(SAMPLE_SIZE, 1),
                strict=True,
            )
            if theirs is not None and candidates
            else ()
        )
        is_known = any(
            _distance(ours, others) <= most
            for (ours, others), most in zip(halves, (tolerance, 3 * floor), strict=False)
        )
        if not is_known or index == last:  # too few of its elements may be wrong for a sample to show
            wrong.add(index)
            waiting += operation.inputs
    return sorted(wrong)


def _distance(sample: Tensor, others: Tensor) -> float:
    """To the nearest, relative to their size."""
    sample, others = (one.double().nan_to_num(math.pi, 1e30).clamp(min=_MASKED) for one in (sample, others))
    is_same_mask = ((sample == _MASKED) == (others == _MASKED)).all(1)
    sample, others = (one.masked_fill(one == _MASKED, 0) for one in (sample, others))
    distances = (others - sample).norm(dim=1) / torch.maximum(others.norm(dim=1), sample.norm()).clamp(
        min=1e-30
    )
    return float(distances.where(is_same_mask, math.inf).min())


def _ranked(wrong: list[int], logged: Recording, call: Call, sources: Sources) -> Iterator[Line]:
    def lines_of(operation: Operation) -> tuple[Line, ...]:
        inner = [one for one in operation.call.outwards() if call in one.outwards() and one is not call]
        return (*operation.lines, *(line for one in inner for line in one.lines))

    operations, is_wrong = logged.operations, set(wrong)
    first = [index for index in wrong if is_wrong.isdisjoint(operations[index].inputs)]
    for index in first:
        yield from lines_of(operations[index])
    # A statement that went missing, or that computes only numbers, stands just before.
    for index in first:
        for line in lines_of(operations[index]):
            yield from _before(line, sources)
    for index in wrong:
        yield from lines_of(operations[index])


def _before(line: Line, sources: Sources) -> list[Line]:
    return [one for one in _body(line, sources) if one.number < line.number][: -_LINES_BEFORE - 1 : -1]


def _body(line: Line, sources: Sources) -> list[Line]:
    """The lines of code of the function that the line is in."""
    numbers = sources.get((line.file, line.function), {})
    # A decorated function begins at its first decorator.
    start = next((number for number, text in numbers.items() if not text.startswith("@")), line.function)
    start = start if numbers.get(start, "").startswith("def ") else line.function
    return [line._replace(number=number) for number in numbers if number > start] or [line]
