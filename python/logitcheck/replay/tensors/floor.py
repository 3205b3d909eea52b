"""A noise floor: how far a trusted run lies from expected, token by token and channel by channel."""

from typing import NamedTuple

import numpy as np
import torch

from logitcheck.formats.arrays import dtype_name
from logitcheck.replay.tensors.measure import Measurement
from logitcheck.replay.tensors.slices import Slices
from logitcheck.report.text import counted
from logitcheck.verdict.limits import DEFAULT_REL_DIFF
from logitcheck.verdict.notes import Notes

NOISE_FACTOR = 3.0
# Unrelated values have a rel_diff of 1. No floor allows a token more than this.
UNRELATED = 0.25

_LEAST_NOISE = 1e-10  # float32 sums in another order, for a baseline that equals expected
# Some tokens are far more sensitive than the typical one, and they are the same in every run.
_MOST_SENSITIVE = 100.0
# The worst of many slices lies further above its floor than their mean does.
_WORST_HEADROOM = 16.0
# Fewer values than this, such as a loss, can be nearly exact by luck.
_ENOUGH_VALUES = 32
# The core of a nearly constant slice is only rounding, so cores are never held to less: on average, and each.
_LEAST_MEAN, _LEAST_EACH = (0.0, 0.01), [[0.0], [0.05]]
_WILD = 0.05
_LARGE = 5e-3


class Allowance(NamedTuple):
    """What errors may reach. Each field has a row for the slices and one for their cores."""

    mean: np.ndarray  # [2]
    each: np.ndarray  # [2, n], or [2, 1] for all alike
    weights: np.ndarray  # of each slice in the mean


class Floor:
    """`found` is the baseline measured against expected. Errors up to `factor` times its own are allowed."""

    def __init__(self, found: Measurement, factor: float, least: float) -> None:
        self.found, self.factor, self._least = found, factor, max(least, _LEAST_NOISE)
        slices = Slices(found)
        self.typical = float(self._typical(slices.tokens)[0, 0])
        self.errors, self.wild_tokens = slices.tokens, self._wild(slices.tokens)
        self.far = min(_WORST_HEADROOM * self.typical, _WILD)  # a token beyond this shows more than rounding
        channels = slices.channels(self.wild_tokens)
        self.wild_channels = self._wild(channels)
        self.tokens, self.channels = (
            self._allowance(slices.tokens, UNRELATED),
            self._allowance(channels, 2 * UNRELATED),
        )

    @property
    def unequal(self) -> int:
        """How many integers may differ, where rounding moves some of the baseline's. One proves nothing."""
        count, rows = self.found.diff.num_different, np.count_nonzero(self.found.row_sums[:, 0])
        return int(self.factor * count) if rows > 1 and count <= UNRELATED * self.found.finite_pairs else 0

    def _typical(self, errors: np.ndarray) -> np.ndarray:
        """The upper quartile, and never the worst of several."""
        rank = 3 * (errors.shape[1] - 1) // 4
        typical = np.maximum(np.sort(errors)[:, rank, None], self._least)
        luck = (_ENOUGH_VALUES / max(self.found.finite_pairs, 1)) ** 2
        return np.maximum(typical, np.minimum(luck * typical, DEFAULT_REL_DIFF / NOISE_FACTOR**2))

    def _wild(self, errors: np.ndarray) -> np.ndarray:
        return errors[0] > max(_WILD, self.factor**2 * self._typical(errors)[0, 0])

    def _allowance(self, errors: np.ndarray, most: float) -> Allowance:
        typical = self._typical(errors)
        own = np.clip(errors, typical, _MOST_SENSITIVE * typical)
        each = self.factor**2 * np.maximum(own, _WORST_HEADROOM * typical)  # rel_diff is quadratic
        mean = np.maximum(self.factor**2 * typical[:, 0], _LEAST_MEAN)
        return Allowance(mean, np.clip(each, _LEAST_EACH, [[most], [2 * UNRELATED]]), typical / own)


def doubts(floor: Floor, judged: Measurement, names: tuple[str, str, str]) -> Notes:
    """Why the floor cannot give the `judged` pair a pass, or why that pass would mean less."""
    notes, (expected, actual, baseline) = Notes(), names
    if broken := floor.found.diff.num_non_finite_mismatches:
        places = counted(broken, "place")
        notes.error("noise", f"the {baseline} differs from the {expected} by NaN or infinity in {places}")
        return notes
    if not judged.diff.num_different or judged.is_of_integers:
        return notes  # the floor excuses nothing here
    if floor.typical > _WILD:
        notes.error(
            "noise",
            f"the {baseline} is itself far from the {expected} (rel_diff {floor.typical:.2g}) and would "
            "excuse almost anything; check that it is the same model on the same input",
        )
    elif floor.typical > _LARGE:
        notes.warn(
            "noise", f"the noise floor is large (rel_diff above {_LARGE:g}): a bug of that size would pass"
        )
    elif floor.wild_tokens.any() or floor.wild_channels.any():
        notes.warn("noise", f"some tokens or channels of the {baseline} are far from the {expected}")
    own, theirs = judged.dtypes[1], floor.found.dtypes[1]
    if theirs.is_floating_point and torch.finfo(theirs).eps > torch.finfo(own).eps:
        notes.warn(
            "noise",
            f"the floor is too high: the {baseline} is {dtype_name(theirs)}, the {actual} {dtype_name(own)}",
        )
    return notes
