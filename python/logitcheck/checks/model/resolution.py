"""How small a difference a check could have shown, in words."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.seen import Seen
from logitcheck.replay.weights.quantised import Quantisation
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.runners.recorded import TraceRunner
from logitcheck.verdict.noise import NOISE_FACTOR


def resolution_of(models: ModelPair, seen: Seen, noise_factor: float) -> Iterator[str]:
    reference, facts = models.reference, models.actual.facts
    if reference is None:
        return
    if floors := {name: floor for name, floor in seen.finest_floors.items() if floor < math.inf}:
        coarsest = max(floors, key=floors.__getitem__)
        usual, largest = (number(noise_factor * one) for one in (median(floors.values()), floors[coarsest]))
        where = "" if usual == largest else f" in most modules, and {largest} in {_listed([coarsest])}"
        yield f"The smallest error that could show is {usual} of an output's size{where}."
    if seen.longest:
        tokens = counted(seen.longest, "token")
        yield f"The longest sequence had {tokens}, and the highest position was {seen.furthest:,}."
    if facts.compiled:
        yield f"Compiled, and so judged only at its inputs and outputs: {_listed(facts.compiled)}."
    elif set(floors) == {""} and len(facts.modules) > 1:
        yield "No tensor inside actual matched one of expected's, so only the outputs were judged."
    yield from _of_quantisation(reference.quantisation)
    only = f"Judged only in {reference.precision.name}, and not also in float32, because"
    if models.why_not_widened:
        yield f"{only} {models.why_not_widened}."
    if models.can_widen and (inexact := list(reference.widened_precision.tensor_floors)):
        yield f"{only} these are not expected's values rounded: {_listed(inexact)}."
    if models.can_widen and seen.rounding:
        yield f"{only} these round to 16 bits even with float32 weights: {_listed(list(seen.rounding))}."
    unpaired = [name for name in facts.weights if name not in reference.gradients.pairs]
    if unpaired and seen.probes & {"backward", "training"}:
        yield f"Expected has no single counterpart for the gradient of {_listed(unpaired)}."
    if isinstance(models.actual, TraceRunner):
        yield from models.actual.trace.remarks
    if models.skips.patterns:
        yield f"Left out, as asked: {_listed(models.skips.patterns)}."


def _of_quantisation(quantisation: Quantisation) -> Iterator[str]:
    if quantisation.modules:
        yield f"Quantised, and so judged only at its output: {_listed(quantisation.modules)}."
    if quantisation.blocks.values:
        yield (
            "A quantised weight passes if it is not scaled or shifted, and is at most "
            f"{number(NOISE_FACTOR)} times as far off as a plain rounding."
        )
    if quantisation.unread:
        yield (
            "These quantised weights could not be read, so their noise floor is that of a plain rounding "
            f"to as many bits: {_listed(quantisation.unread)}."
        )


def _listed(names: Sequence[str]) -> str:
    return some_of([printable(name) or "the model's own forward" for name in names], 3)
