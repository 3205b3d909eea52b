"""Finding that experts which are modules of their own are in another order."""

import re

from logitcheck.checks.dumps.by_value import probe
from logitcheck.checks.dumps.layout.auxiliary import Auxiliary
from logitcheck.checks.dumps.match import Bundle
from logitcheck.checks.dumps.options import Options
from logitcheck.checks.dumps.read.index import grouped
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.reordering import reordered
from logitcheck.replay.tensors.matching import RADIUS, Matcher

_EXPERT = re.compile(r"(?<=experts[._])\d{1,3}(?=[._]|$)")


def note_expert_order(
    compared: list[tuple[Bundle, BundleResult]], sides: tuple[Auxiliary, Auxiliary], options: Options
) -> None:
    """For the first layer whose experts fail: those after it have wrong inputs, or repeat the story."""
    experts = [pair for pair in compared if _EXPERT.search(pair[0].name) and pair[0].expected]
    layers = grouped(experts, lambda pair: (_EXPERT.sub("", pair[0].name), *pair[0].tags.values()))
    layer = next((own for own in layers.values() if any(result.notes.errors for _, result in own)), [])
    failed = {int(_EXPERT.findall(bundle.name)[0]): bundle for bundle, result in layer if result.notes.errors}
    matcher: Matcher[int] = Matcher()
    for number, bundle in failed.items():
        if found := probe(bundle.expected, sides[0], options):
            matcher.add(found.kind, found.sample, number)
    moves = {}
    for number, bundle in failed.items():
        found = probe(bundle.actual, sides[1], options)
        source, distance = matcher.nearest(found.kind, found.sample) if found else (None, RADIUS)
        if source is None or source == number or distance >= RADIUS:
            return
        moves[number] = source
    if moves and set(moves.values()) == moves.keys():
        count = 1 + max(int(_EXPERT.findall(bundle.name)[0]) for bundle, _ in layer)
        first = next(result for _, result in layer if result.notes.errors)
        first.causes.append(reordered("experts", [moves.get(number, number) for number in range(count)]))
