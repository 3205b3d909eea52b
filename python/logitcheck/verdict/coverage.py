"""How much a check compared, and how little is too little for a pass."""

from dataclasses import dataclass

from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import COVERAGE_DEFAULTS, Limits


@dataclass(frozen=True)
class Coverage:
    rows: int  # the tokens or tensors whose values were compared
    limits: int  # the finite limits that were applied to them
    values: float = 1.0  # the share of the values that found a partner, less those that the caller left out
    cut_mass: float = 0.0  # the most probability that a row has in columns that were not compared

    def shortfalls(self, given: Limits) -> list[Gate]:
        """The gates that so little fails. `given` may allow a partial comparison on purpose."""
        least_values, most_mass = (given.get(name, default) for name, default in COVERAGE_DEFAULTS.items())
        gates = [
            Gate("compared_rows", self.rows, 1, at_least=True),
            Gate("applied_limits", self.limits, 1, at_least=True),
            Gate("compared_values", self.values, least_values, at_least=True),
            Gate("cut_mass", self.cut_mass, most_mass),
        ]
        return [gate for gate in gates if not gate.passed]
