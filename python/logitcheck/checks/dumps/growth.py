"""The default limit on `rel_diff`, which lets rounding grow along the execution order.

In float32 the limit is multiplied by (1 + tokens / 256)^2, and may rise to 16 times the worst `rel_diff` so
far. Between two values of one MLP it starts from 2e-11, which shows a tanh GELU in place of the exact one.

In 16 bits, an error over the limit but at most 4 times the worst so far is a gap, not a failure. So is one
within the limit that leaps 16-fold inside a layer. A noise floor decides both.

Growth never excuses more than 100 times the fixed limit in float32, or 10 times in 16 bits.
"""

import math
import re
from dataclasses import replace

import torch

from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.tensors.rule import Rule
from logitcheck.verdict.limits import DEFAULT_REL_DIFF
from logitcheck.verdict.noise import NOISE_FACTOR

# On rel_diff, where nothing measures the noise. docs/dumps.md has the measurements.
FIXED_LIMITS = {"float32": 1e-9, "float16": 1e-4, "bfloat16": DEFAULT_REL_DIFF}
# Between two values of one MLP lies one product or one elementwise function, and no attention.
_WITHIN_AN_MLP = 2e-11
_MLP = re.compile(r"(?!grad__)(.*\.(?:mlp|ffn|feed_forward))\..*", re.DOTALL)
# A rotary angle is a position times a float32 frequency, so its rounding grows with the position.
_POSITIONS_PER_LIMIT = 256
_MOST_GROWTH = {"float32": 100.0, "float16": 10.0, "bfloat16": 10.0}  # with depth, of the fixed limit

# Ratios of a rel_diff to the worst before it: what rounding can do, what is suspect, and what is plain.
CREEP, _LEAP, JUMP = 4.0, 16.0, 1000.0
# Below this lies float32 rounding, whose growth means nothing.
FLOAT32_ROUNDING = 1e-10
_TO_TELL = "to tell rounding from a fault, give a trusted run at the target's precision as --noise-path"


class Growth:
    """What the bundles so far allow the next one, where the caller gives no threshold."""

    def __init__(self, length: int) -> None:
        self._length, self._worst, self._has_leapt = length, 0.0, False
        self._last: BundleResult | None = None

    def length_factor(self, length: int) -> float:
        """The factor by which the `rel_diff` of float32 rounding may have grown after so many tokens."""
        return (1 + max(length, self._length) / _POSITIONS_PER_LIMIT) ** 2

    def rule(self, bundle: BundleResult, length: int) -> Rule:
        fixed = FIXED_LIMITS[bundle.precision]
        if bundle.precision == "float32":
            fixed = min(fixed * self.length_factor(length), FIXED_LIMITS["float16"])
            mlp = _MLP.fullmatch(bundle.name)
            is_within_mlp = mlp and self._last and self._last.name.startswith(f"{mlp[1]}.")
            limit = max(_WITHIN_AN_MLP if is_within_mlp else fixed, _LEAP * self._worst)
        else:
            limit = max(fixed, 0 if self._has_leapt else CREEP * self._worst)
        limit = float(f"{min(limit, _MOST_GROWTH[bundle.precision] * fixed):.2g}")
        # Without its offset, a nearly constant token or channel is all rounding, in any precision.
        return replace(Rule.at_most(limit), least_for_slices=(fixed, DEFAULT_REL_DIFF))

    def add(self, bundle: BundleResult, rule: Rule | None) -> None:
        """Take in a judged bundle. `rule` is the default that judged it, or None if something else did."""
        if bundle.notes.errors or bundle.rel_diff is None or not bundle.is_float or bundle.excused_tokens:
            return
        if rule and bundle.precision != "float32":
            is_adjacent = self._last and self._last.layer == bundle.layer is not None
            has_leapt = bundle.rel_diff > max(_LEAP * self._worst, rounding_of(bundle))
            if is_adjacent and has_leapt and not bundle.is_gradient:
                self._has_leapt = True
                leap = f"rel_diff leaps from {self._worst:.2g} to {bundle.rel_diff:.2g}"
                bundle.notes.gap("leap", f"{leap}, within the limit; {_TO_TELL}")
            elif _is_beyond_fixed(bundle, rule):
                bundle.notes.gap(
                    "creep",
                    f"the error creeps past the limit a little at a time, as rounding can; {_TO_TELL}",
                )
        self._worst, self._last = max(self._worst, bundle.rel_diff), bundle


def _is_beyond_fixed(bundle: BundleResult, rule: Rule) -> bool:
    """Whether a gate held only because the rule has grown."""
    return any(
        gate.usage * (rule.threshold or 0) > rule.least_for_slices["core" in gate.name]
        for gate in bundle.gates
        if gate.name.endswith("rel_diff")
    )


def worst_rel_diff(bundles: list[BundleResult]) -> float | None:
    values = [bundle.rel_diff for bundle in bundles if bundle.rel_diff is not None]
    return math.nan if any(map(math.isnan, values)) else max(values, default=None)


def find_onset(passing: list[BundleResult]) -> tuple[BundleResult, float] | None:
    """Where the error first jumps, though within the limit, and the worst before it."""
    worst = None
    for bundle in passing:
        if bundle.rel_diff is None:
            continue
        if worst is not None and bundle.rel_diff > max(JUMP * worst, rounding_of(bundle)):
            return bundle, worst
        worst = max(worst or 0.0, bundle.rel_diff)
    return None


def rounding_of(bundle: BundleResult) -> float:
    """The rel_diff that this bundle's precision, or its noise run, explains."""
    assert bundle.tensors
    step, noise = torch.finfo(getattr(torch, bundle.precision)).eps, bundle.tensors.noise
    return max(FLOAT32_ROUNDING, NOISE_FACTOR**2 * noise.rel_diff if noise else 0, step**2)
