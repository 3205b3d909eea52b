"""The cause for experts that are numbered differently, where each expert is a module of its own."""

import re

from logitcheck.checks.dumps.causes.reordering import reordered
from logitcheck.checks.dumps.pairing.by_name import Bundle
from logitcheck.checks.dumps.pairing.by_value import signature_of
from logitcheck.checks.dumps.read.index import grouped
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.run import DumpedRun
from logitcheck.replay.matching import RADIUS, Matcher

_EXPERT = re.compile(r"(?<=experts[._])\d{1,3}(?=[._]|$)")


def note_expert_order(
    compared: list[tuple[Bundle, BundleResult]], baseline: DumpedRun, target: DumpedRun
) -> None:
    """Only for the first layer whose experts fail, since later layers already have wrong inputs."""
    experts = [pair for pair in compared if _EXPERT.search(pair[0].name) and pair[0].expected]
    layers = grouped(experts, lambda pair: (_EXPERT.sub("", pair[0].name), *pair[0].tags.values()))
    layer = next((own for own in layers.values() if any(result.notes.errors for _, result in own)), [])
    failed = {int(_EXPERT.findall(bundle.name)[0]): bundle for bundle, result in layer if result.notes.errors}
    matcher: Matcher[int] = Matcher()
    for number, bundle in failed.items():
        if found := signature_of(bundle.expected, baseline):
            matcher.add(*found, number)
    moves = {}
    for number, bundle in failed.items():
        found = signature_of(bundle.actual, target)
        source, distance = matcher.nearest(*found) if found else (None, RADIUS)
        if source is None or source == number or distance >= RADIUS:
            return
        moves[number] = source
    if moves and set(moves.values()) == moves.keys():
        count = 1 + max(int(_EXPERT.findall(bundle.name)[0]) for bundle, _ in layer)
        first = next(result for _, result in layer if result.notes.errors)
        first.causes.append(reordered("experts", [moves.get(number, number) for number in range(count)]))
