"""Judging the gradients of the first training step, since Adam hides one that is only scaled."""

from collections.abc import Collection

import torch
from torch import Tensor

from logitcheck.replay.baseline import SameChoices
from logitcheck.replay.engine import Replayer
from logitcheck.replay.outcome import Replay
from logitcheck.replay.weights.gradients import Sketches
from logitcheck.traces.recording import Site
from logitcheck.verdict.gate import Gate

_NOISE_FACTOR = 4.0
# One ReLU that rounding turns off moves a mini model's gradient by about 1%.
_LEAST_LIMIT = 0.02
# In 16 bits, the baseline's error in fewer values says too little about another run's.
_FEWEST_VALUES = 16


class _Sketcher(SameChoices):
    """Expected's gradients with nothing patched but actual's choices, so that no token goes to another expert."""

    def __init__(
        self, replayer: Replayer, replay: Replay, dtype: torch.dtype | None, *, shakes: bool = False
    ) -> None:
        super().__init__(replay.run.points, shakes=shakes)
        self.sketches: Sketches = {}
        self._gradients, recording = replayer.reference.gradients, replayer.recordings[0]
        options = {"cotangents": replay.run.cotangents, "training": recording.is_training}
        replayer.reference.run([recording.step], self, dtype, **options)  # type: ignore[arg-type]
        self._gradients.add_zeros(self.sketches, replayer.reference.runner.weights)

    def see_weight_gradient(self, name: str, gradient: Tensor) -> None:
        self._gradients.add(self.sketches, name, gradient)


def gradient_gate(
    replayer: Replayer, replay: Replay, ours: Collection[str], theirs: Collection[str]
) -> Gate | None:
    """For the weight that is nearest to its limit; None if none can be judged.

    `ours` and `theirs` are the weights that each side trains. One that is not trained has no gradient.
    """
    reference, entries = replayer.reference, replayer.recordings[0].entries
    exact = _Sketcher(replayer, replay, reference.dtype).sketches
    dtype = reference.baseline_dtype(reference.precision)
    rounded = _Sketcher(replayer, replay, dtype, shakes=not reference.has_baseline).sketches
    gates = []
    for name, pair in reference.gradients.pairs.items():
        entry = entries.get(Site(name, 0, "weight", "", True))
        sketch = entry.value.load() if entry and name in ours else torch.zeros(())
        readings = []
        sides = (reference.gradients.candidates(name, side) or [] for side in (exact, rounded))
        for origin, expected, baseline in zip(pair.origins, *sides, strict=True):
            is_trained = origin[0].name in theirs
            if (is_trained or name in ours) and (
                expected.numel() >= _FEWEST_VALUES or not reference.has_baseline
            ):
                limit = max(_LEAST_LIMIT, _NOISE_FACTOR * _gap(baseline, expected))
                readings.append(Gate("gradient_gap", _gap(sketch, expected * is_trained), limit, name))
        # Weights of equal values, as fresh gains are, could be any of each other.
        gates += sorted(readings, key=lambda gate: gate.usage)[:1]
    return max(gates, key=lambda gate: gate.usage, default=None)


def _gap(sketch: Tensor, expected: Tensor) -> float:
    size = max(float(sketch.double().norm()), float(expected.double().norm()))
    difference = float((sketch - expected).double().norm())
    return difference / size if size else difference  # 0, unless expected is NaN
