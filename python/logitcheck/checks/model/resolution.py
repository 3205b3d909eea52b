"""How small a difference a check could have shown, in words."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.seen import Seen
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.verdict.noise import NOISE_FACTOR


def resolution_of(models: ModelPair, seen: Seen, noise_factor: float) -> Iterator[str]:
    reference, facts = models.reference, models.actual.facts
    if reference is None:
        return
    if floors := {name: floor for name, floor in seen.finest_floors.items() if floor < math.inf}:
        coarsest = max(floors, key=floors.__getitem__)
        yield (
            f"An error shows from {number(noise_factor * median(floors.values()))} of an output's size "
            "in most "
            f"modules, and from {number(noise_factor * floors[coarsest])} in {_listed([coarsest])}."
        )
    if seen.longest:
        tokens = counted(seen.longest, "token")
        yield f"The longest sequence had {tokens}, and the last position was {seen.furthest:,}."
    if facts.compiled:
        yield f"Compiled, and so judged only at its inputs and outputs: {_listed(facts.compiled)}."
    elif set(floors) == {""} and len(facts.modules) > 1:
        yield "No tensor inside actual matched one of expected's, so only the outputs were judged."
    if quantised := reference.quantisation.modules:
        yield f"Quantised, and so judged only at its output: {_listed(quantised)}."
    if reference.quantisation.blocks.values:
        yield (
            "A quantised weight passes if it is not scaled or shifted, and is at most "
            f"{number(NOISE_FACTOR)} times as far off as a plain rounding."
        )
    if unread := reference.quantisation.unread:
        yield f"Its weights could not be read, so its floor is that of a plain rounding: {_listed(unread)}."
    narrow = reference.precision.name
    if models.why_not_widened:
        yield f"Judged only in {narrow}, and not also in float32, because {models.why_not_widened}."
    if models.can_widen and (inexact := list(reference.widened_precision.tensor_floors)):
        yield f"Judged only in {narrow}, since expected lacks their values: {_listed(inexact)}."
    if models.can_widen and seen.rounding:
        rounding = _listed(list(seen.rounding))
        yield f"Judged only in {narrow}, to which it rounds whatever its weights are: {rounding}."
    unpaired = [name for name in facts.weights if name not in reference.gradients.pairs]
    if unpaired and seen.probes & {"backward", "training"}:
        yield f"Expected has no single counterpart for the gradient of {_listed(unpaired)}."
    if models.skips.patterns:
        yield f"Left out, as asked: {_listed(models.skips.patterns)}."


def _listed(names: Sequence[str]) -> str:
    return some_of([printable(name) or "the model's own forward" for name in names], 3)
