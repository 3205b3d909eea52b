"""How the error grows along the execution order."""

import math

import torch

from logitcheck.checks.dumps.records import BundleResult
from logitcheck.replay.tensors.floor import NOISE_FACTOR

# rel_diff is quadratic, so this is a thirtyfold rise in the size of the errors.
JUMP = 1000.0
# Below this lies float32 rounding, whose growth means nothing.
_ROUNDING = 1e-10
# The most by which rounding lifts rel_diff from one bundle to the next.
CREEP = 4.0


def worst_rel_diff(bundles: list[BundleResult]) -> float | None:
    values = [bundle.rel_diff for bundle in bundles if bundle.rel_diff is not None]
    return math.nan if any(map(math.isnan, values)) else max(values, default=None)


def find_onset(passing: list[BundleResult]) -> tuple[BundleResult, float] | None:
    """Where the error first leaps, though within the limit, and the worst before it."""
    worst = None
    for bundle in passing:
        if bundle.rel_diff is None:
            continue
        if worst is not None and bundle.rel_diff > max(JUMP * worst, rounding_of(bundle)):
            return bundle, worst
        worst = max(worst or 0.0, bundle.rel_diff)
    return None


def may_be_rounding(bundles: list[BundleResult], first: BundleResult) -> bool:
    """Whether the first divergence is of a narrow dtype, and hardly worse than what passed before it."""
    before = bundles[: bundles.index(first)]
    worst = worst_rel_diff(before)
    if not (worst and first.rel_diff) or rounding_of(first) <= _ROUNDING or find_onset(before):
        return False
    return worst < first.rel_diff <= CREEP * worst


def rounding_of(bundle: BundleResult) -> float:
    """The rel_diff that this bundle's dtypes, or its noise run, explain."""
    assert bundle.tensors
    sides, noise = (bundle.tensors.baseline, bundle.tensors.target), bundle.tensors.noise
    dtypes = [getattr(torch, side.dtype.removeprefix("torch.")) for side in sides]
    steps = [torch.finfo(dtype).eps ** 2 for dtype in dtypes if dtype.is_floating_point]
    return max(_ROUNDING, NOISE_FACTOR**2 * noise.rel_diff if noise else 0, *steps)
