"""Weights that differ where the probes do not look, such as rows or an expert that no token used."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor

from logitcheck.replay.patching import Patcher
from logitcheck.replay.reference import Reference
from logitcheck.replay.weights.differences import WeightDifference, line_errors
from logitcheck.replay.weights.pairing import Pairing
from logitcheck.runners.module import fixed_cotangents
from logitcheck.runners.runner import CrashError, UnsupportedError
from logitcheck.traces.recording import Step
from logitcheck.traces.sketches import lines_of

Lines = tuple[str, bool]  # one of expected's weights, and whether it is taken by columns


class _Reach(Patcher):
    """A line of a weight has an effect on the output if it gets a gradient."""

    def __init__(self, watched: Collection[Lines]) -> None:
        super().__init__()
        self.lines: dict[Lines, np.ndarray | bool] = dict.fromkeys(watched, False)

    def see_weight_gradient(self, name: str, gradient: Tensor) -> None:
        for key in {(name, False), (name, True)} & self.lines.keys():
            self.lines[key] |= lines_of(gradient.to_dense(), key[1]).any(1).cpu().numpy()


def unreached(
    differences: Sequence[WeightDifference], reference: Reference, step: Step
) -> Iterator[tuple[WeightDifference, bool]]:
    """Those without an effect on the step, and whether a part has one. Any other has been made up for."""
    differing = {one: found for one in differences if (found := _differing_lines(one, reference.pairing))}
    if not differing:
        return
    reach, options = (
        _Reach({key for one in differing.values() for key in one}),
        {"cotangents": fixed_cotangents},
    )
    with suppress(CrashError, UnsupportedError):  # without gradients, nothing is known
        with reference.runner.blamed_for_errors([step], **options):
            reference.runner.run([step], reach, **options)  # type: ignore[arg-type]
        for one, found in differing.items():
            views = [(differs, reach.lines[key] & differs) for key, differs in found.items()]
            if any(_has_idle_part(*view) for view in views):
                yield one, any(is_reached.any() for _, is_reached in views)


def _has_idle_part(differs: np.ndarray, is_reached: np.ndarray) -> bool:
    """A change to all lines is taken as one, such as a scale, for which any line speaks."""
    return not is_reached.any() or (not differs.all() and (differs & ~is_reached).any())


def _differing_lines(difference: WeightDifference, pairing: Pairing) -> dict[Lines, np.ndarray]:
    pair = pairing.pairs.get(difference.name)
    if pair is None or pairing.actual is None or difference.kind in ("rounded", "untied"):
        return {}
    if pair.namesake and pairing.shapes[pair.name] == pairing.expected[pair.namesake].shape:
        errors = line_errors(pairing.actual[pair.name], pairing.expected[pair.namesake], pairing.dtype)
        return {(pair.namesake, False): errors > 0}
    return {
        (name, way): np.isin(np.arange(len(lines_of(pairing.expected[name], way))), lines)
        for name, way, lines in pair.lacking
    }
