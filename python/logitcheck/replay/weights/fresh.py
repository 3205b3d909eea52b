"""Fresh weights hide faults: zeros stop every gradient before them, and ones look alike applied or not."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Size, Tensor

from logitcheck.replay.weights.pairing import Pairing
from logitcheck.runners.runner import Variation
from logitcheck.traces.sketches import is_vector


class Fresh(NamedTuple):
    actual: Variation
    expected: Variation
    stuck: list[str]  # expected's matrices of zeros that could not be moved


def fresh_weights(pairing: Pairing) -> Fresh:
    """All of one shape and value move alike, if both sides have as many: they cannot be told apart."""
    theirs = _constants(pairing.expected, pairing.expected)
    shapes = {shape for shape, _ in theirs}
    held = pairing.actual or {}
    ours = _constants(held, (name for name in held if pairing.shapes.get(name) in shapes))
    fresh = {name for names in ours.values() for name in names}
    # Where channels were reordered or rescaled, a pattern or a bias would have to be so too.
    is_plain = all(pair.is_namesake or name in fresh for name, pair in pairing.pairs.items())
    kinds = [
        kind
        for kind, names in theirs.items()
        if len(ours[kind]) == len(names) and (is_plain or not any("bias" in name for name in names))
    ]
    moved = [frozenset(name for kind in kinds for name in side[kind]) for side in (ours, theirs)]
    stuck = [
        name for (_, value), names in theirs.items() for name in names if not value and name not in moved[1]
    ]
    return Fresh(
        Variation(moved=moved[0], is_patterned=is_plain),
        Variation(moved=moved[1], is_patterned=is_plain),
        [name for name in stuck if not is_vector(pairing.expected[name])],
    )


def is_fresh(weight: Tensor) -> bool:
    return _first(weight) in (0, 1) and bool((weight == _first(weight)).all())


def _first(weight: Tensor) -> float:
    return float(weight.detach()[(0,) * weight.ndim])


def _constants(weights: Mapping[str, Tensor], names: Iterable[str]) -> dict[tuple[Size, float], list[str]]:
    found = defaultdict(list)
    for name in names:
        if is_fresh(weight := weights[name]):
            found[weight.shape, _first(weight)].append(name)
    return found
