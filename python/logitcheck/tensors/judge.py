"""The verdict on two tensors of one shape."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from logitcheck.report.text import counted
from logitcheck.tensors.blind_spots import find_blind_spots, find_wrong_tokens
from logitcheck.tensors.measure import Diff, Measurement, Stats, measure
from logitcheck.verdict.limits import DEFAULT_REL_DIFF
from logitcheck.verdict.notes import Notes

FIGURES = ("rel", "max_abs", "mean_abs")
Figures = Mapping[str, float]

_NOISE_FACTOR = 3.0
_LEAST_NOISE = 1e-12  # float32 rounding, for a baseline that equals expected


@dataclass(frozen=True)
class Rule:
    """What a difference must meet."""

    predicate: str
    test: Callable[[Figures], bool]
    threshold: float | None = None  # the limit on `rel`, where the rule is just that

    @staticmethod
    def at_most(limit: float) -> "Rule":
        return Rule(f"rel <= {limit!r}", lambda figures: figures["rel"] <= limit, limit)

    @staticmethod
    def above_noise(baseline: Tensor, expected: Tensor, noise_factor: float = _NOISE_FACTOR) -> "Rule":
        """Errors up to `noise_factor` times the baseline's. `rel_diff` is quadratic in them."""
        floor = measure(expected, baseline).diff.rel_diff
        return Rule.at_most(noise_factor**2 * max(floor, _LEAST_NOISE))

    def holds(self, diff: Diff) -> bool:
        """NaN meets no rule, however the rule is negated."""
        figures = dict(zip(FIGURES, (diff.rel_diff, diff.max_abs_diff, diff.mean_abs_diff), strict=True))
        try:
            return not any(map(math.isnan, figures.values())) and self.test(figures)
        except (ArithmeticError, ValueError):
            return False


def judge(found: Measurement, rule: Rule, *, names: tuple[str, str], trust_rule: bool = False) -> Notes:
    """Every reason why the pair fails, and what to be wary of. `names` are expected's and actual's.

    With `trust_rule`, what the rule cannot see is a warning and not an error.
    """
    diff, x, y, notes = found.diff, found.expected, found.actual, Notes()
    if diff.num_non_finite_mismatches:
        notes.error(
            "non_finite",
            f"the sides differ by NaN or infinity in {counted(diff.num_non_finite_mismatches, 'place')} "
            f"({names[0]}: {_non_finite(x)}; {names[1]}: {_non_finite(y)})",
        )
        return notes
    if x.num_nan and not found.finite_pairs:
        notes.error("non_finite", f"no finite value to compare: both sides hold {_non_finite(x)}")
    elif x.num_nan or x.num_posinf:
        notes.warn("non_finite", f"both sides hold {_non_finite(x)}, in the same places")
    exact = not any(dtype.is_floating_point or dtype.is_complex for dtype in found.dtypes)
    if exact and diff.num_different:
        # A number is a tolerance for rounding, which integers do not have. A predicate is taken at its word.
        report = notes.warn if rule.threshold is None and rule.holds(diff) else notes.error
        report("integers", f"{diff.num_different:,} of {found.finite_pairs:,} integers differ")
    elif not rule.holds(diff):
        notes.error("threshold", f"rel_diff {diff.rel_diff:.3g} does not meet {rule.predicate}")
    else:
        spots = find_blind_spots(found, DEFAULT_REL_DIFF if rule.threshold is None else rule.threshold, names)
        (notes.warnings if trust_rule else notes.errors).extend(spots)
        notes.warnings.extend(find_wrong_tokens(found))
    return notes


def _non_finite(stats: Stats) -> str:
    counts = {"NaN": stats.num_nan, "+inf": stats.num_posinf, "-inf": stats.num_neginf}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none"
