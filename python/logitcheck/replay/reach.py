"""Weights that differ where the probes do not look, such as rows or an expert that no token used."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor

from logitcheck.replay.patching import Patcher
from logitcheck.replay.reference import Reference
from logitcheck.replay.weights.differences import WeightDifference, line_errors
from logitcheck.runners.module import fixed_cotangents
from logitcheck.runners.runner import CrashError, UnsupportedError
from logitcheck.traces.recording import Step
from logitcheck.traces.sketches import lines_of


class _Reach(Patcher):
    """A line of a weight has an effect on the output if it gets a gradient."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.lines: dict[str, np.ndarray | bool] = dict.fromkeys(names, False)

    def see_weight_gradient(self, name: str, gradient: Tensor) -> None:
        if name in self.lines:
            self.lines[name] |= lines_of(gradient.to_dense(), False).any(1).cpu().numpy()


def unreached(
    differences: Sequence[WeightDifference], reference: Reference, step: Step
) -> Iterator[tuple[WeightDifference, bool]]:
    """Those without an effect on the step, and whether a part has one. Any other has been made up for."""
    pairing = reference.pairing
    namesakes = {
        one: name
        for one in differences
        if (pair := pairing.pairs.get(one.name)) and (name := pair.namesake)
        if one.kind not in ("rounded", "untied") and pairing.shapes[one.name] == pairing.expected[name].shape
    }
    if not namesakes or pairing.actual is None:
        return
    reach, options = _Reach(set(namesakes.values())), {"cotangents": fixed_cotangents}
    with suppress(CrashError, UnsupportedError):  # without gradients, nothing is known
        with reference.runner.blamed_for_errors([step], **options):
            reference.runner.run([step], reach, **options)  # type: ignore[arg-type]
        for one, name in namesakes.items():
            differs = line_errors(pairing.actual[one.name], pairing.expected[name], pairing.dtype) > 0
            is_reached = reach.lines[name] & differs
            # A change to all lines is taken as one, such as a scale, for which any line speaks.
            if not is_reached.any() or (not differs.all() and (differs & ~is_reached).any()):
                yield one, bool(is_reached.any())
