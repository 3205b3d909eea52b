"""What a verdict rests on: values against their limits, and explanations that held."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from logitcheck.report.blocks import Row
from logitcheck.report.text import number, printable

_TITLES = {
    "logprob_gap": "top-k logprob gap",
    "non_finite_rows": "non-finite rows",
    "infinite_kl_rows": "rows of infinite KL",
}


@dataclass(frozen=True)
class Gate:
    """One measured value, held against its limit.

    Attributes:
        name: What was measured, such as "mean_kl".
        value: The measurement. One that is not finite fails.
        limit: The most that the value may be, in size.
        where: The place at which a maximum was found.
        at_least: True if `limit` is instead the least that the value may be.
        ideal: What the value would be if the two sides were equal.
    """

    name: str
    value: float
    limit: float
    where: str | None = None
    at_least: bool = False
    ideal: float = 0.0

    @property
    def passed(self) -> bool:
        """Whether the value is within its limit."""
        is_within = self.value >= self.limit if self.at_least else abs(self.value) <= self.limit
        return math.isfinite(self.value) and is_within

    @property
    def usage(self) -> float:
        """The share of the way from `ideal` to the limit that the value has gone. Above 1, it fails."""
        used, allowed = (self.limit, self.value) if self.at_least else (abs(self.value), self.limit)
        if self.ideal:
            used, allowed = (
                abs(self.value - self.ideal),
                (self.limit - self.ideal) * (-1 if self.at_least else 1),
            )
        if math.isfinite(self.value) and allowed > 0:
            return used / allowed
        return 0.0 if self.passed else math.inf

    @property
    def title(self) -> str:
        return _TITLES.get(self.name) or printable(self.name.replace("_kl", " KL").replace("_", " "), 32)

    def sentence(self) -> str:
        value, limit = number(self.value), number(self.limit)
        if self.at_least or self.usage == math.inf:
            return f"{self.title}: {value}, {'least allowed' if self.at_least else 'limit'} {limit}"
        origin = f", measured from {self.ideal:g}" * bool(self.ideal)
        return f"{self.title} {value} is {self._share()}{' of' * self.passed} its limit {limit}{origin}"

    def row(self) -> Row:
        relation = (("<=", ">="), (">", "<"))[not self.passed][self.at_least]
        cells = [self.title, number(self.value), relation, number(self.limit), self._share()]
        if self.passed:
            return Row(["ok", *cells])
        return Row(["FAIL", *cells], "failed", f"at {self.where}" if self.where else "")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed}

    def _share(self) -> str:
        share = f"{self.usage:.0%}" if self.passed else f"{number(self.usage)}x"
        return share if self.usage < math.inf else ""


@dataclass(frozen=True)
class Cause:
    """An explanation of a failure that was tried on the data and held.

    Attributes:
        kind: A short name for programs to test, such as "temperature".
        message: The explanation in words.
        evidence: The numbers in the message, by name.
    """

    kind: str
    message: str
    evidence: dict[str, Any] = field(default_factory=dict, compare=False)
