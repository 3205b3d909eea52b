"""How much a check compared, and how little is too little for a pass."""

import math
from dataclasses import dataclass

from logitcheck.report.text import counted
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import COVERAGE_DEFAULTS, Limits

SAME_FILE = "Both sides are the same file, so this check cannot fail. Give the other run's file as one side."


@dataclass(frozen=True)
class Coverage:
    rows: int  # the tokens or tensors whose values were compared
    limits: int  # the finite limits that were applied to them
    values: float = 1.0  # the share of the values that found a partner, less those that the caller left out
    cut_mass: float = 0.0  # the most probability that a row has in columns that were not compared

    def shortfalls(self, given: Limits) -> list[Gate]:
        """A failed gate for each way in which too little was compared. `given` may allow cut columns."""
        gates = [
            Gate("compared_rows", self.rows, 1, at_least=True),
            Gate("applied_limits", self.limits, 1, at_least=True),
            Gate("cut_mass", self.cut_mass, given.get("cut_mass", COVERAGE_DEFAULTS["cut_mass"])),
        ]
        return [gate for gate in gates if not gate.passed]

    def gaps(self, given: Limits) -> list[str]:
        if self.values >= given.get("compared_values", COVERAGE_DEFAULTS["compared_values"]):
            return []
        return [f"Only {self.values:.1%} of the values were compared. {_accept_share(self.values)}"]


def blank_row_gaps(blank: int, compared: int, given: Limits) -> list[str]:
    """Rows that a side lacks are a gap, unless the caller has said what share is enough."""
    if not blank or "compared_values" in given:
        return []
    return [
        f"A side has no logprobs for {blank:,} of {counted(blank + compared, 'row')}. "
        f"{_accept_share(compared / (blank + compared))}"
    ]


def _accept_share(share: float) -> str:
    return f"If that is meant, give the limit compared_values={math.floor(100 * share) / 100:g}."
