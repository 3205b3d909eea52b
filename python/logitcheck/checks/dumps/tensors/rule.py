"""The fixed rule that a difference must meet."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from logitcheck.checks.dumps.tensors.measure import Diff

FIGURES = ("rel", "max_abs", "mean_abs")
Figures = Mapping[str, float]

_LARGEST_REL = 2.0


@dataclass(frozen=True)
class Rule:
    predicate: str
    test: Callable[[Figures], bool]
    threshold: float | None = None  # the limit on `rel`, where the rule is just that
    least_for_slices: tuple[float, float] = (0.0, 0.0)  # what tokens and channels, and their cores, go by

    @staticmethod
    def at_most(limit: float) -> "Rule":
        return Rule(f"rel <= {limit!r}", lambda figures: figures["rel"] <= limit, limit)

    def holds(self, diff: Diff, rel: float | None = None) -> bool:
        """NaN meets no rule, however the rule is negated. `rel` stands in for the measured one."""
        values = diff.rel_diff if rel is None else rel, diff.max_abs_diff, diff.mean_abs_diff
        try:
            return not any(map(math.isnan, values)) and self.test(dict(zip(FIGURES, values, strict=True)))
        except (ArithmeticError, ValueError):
            return False

    def limit_on_rel(self, diff: Diff) -> float:
        """How far `rel` could rise in a difference that meets the rule."""
        if self.threshold is not None:
            return self.threshold
        if self.holds(diff, _LARGEST_REL):
            return math.inf
        low, high = max(diff.rel_diff, 1e-100), _LARGEST_REL
        while high > 1.0001 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.holds(diff, middle) else (low, middle)
        return high
