"""Judging the gradients of the first training step, since Adam hides one that is only scaled."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from logitcheck.checks.live.trace.gradients import Gradients
from logitcheck.verdict.gate import Gate

Sketches = dict[Any, Tensor]

_NOISE_FACTOR = 4.0
# One ReLU that rounding turns off moves a mini model's gradient by about 1%.
_LEAST_LIMIT = 0.02
# A token that goes to another expert takes its share of the gradient along.
_LEAST_LIMIT_WITH_FLIPS = 0.6
# The baseline's error in fewer values says too little about another run's.
_FEWEST_VALUES = 16


def actual_sketches(gradients: Gradients, found: Mapping[str, Tensor]) -> Sketches:
    return {name: gradients.of_actual(name, one) for name, one in found.items() if gradients.candidates(name)}


def expected_sketches(gradients: Gradients, found: Mapping[str, Tensor]) -> Sketches:
    parts: Gradients.Sketches = {}
    for name, one in found.items():
        parts |= gradients.of_expected(name, one)
    return dict(gradients.assembled(parts))


def gradient_gate(
    gradients: Gradients, ours: Sketches, theirs: Sketches, baseline: Sketches, *, may_flip: bool
) -> Gate | None:
    """For the weight that is nearest to its limit; None if none can be judged."""
    least = _LEAST_LIMIT_WITH_FLIPS if may_flip else _LEAST_LIMIT
    gates = []
    for name, sketch in ours.items():
        readings = [
            Gate(
                "gradient_gap",
                _gap(sketch, theirs[site]),
                max(least, _NOISE_FACTOR * _gap(baseline[site], theirs[site])),
                name,
            )
            for site in gradients.candidates(name)
            if site in theirs and sketch.numel() >= _FEWEST_VALUES
        ]
        # Weights of equal values, as fresh gains are, could be any of each other.
        gates += sorted(readings, key=lambda gate: gate.usage)[:1]
    return max(gates, key=lambda gate: gate.usage, default=None)


def _gap(sketch: Tensor, expected: Tensor) -> float:
    size = max(float(sketch.double().norm()), float(expected.double().norm()))
    difference = float((sketch - expected).double().norm())
    return difference / size if size else difference  # 0, unless expected is NaN
