"""The outcome of a comparison."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from torch import Tensor

from logitcheck.checks import wording
from logitcheck.report.strict_json import jsonable


@dataclass(frozen=True)
class Gate:
    """One measured value against its limit."""

    name: str
    value: float
    limit: float
    where: str | None = None  # the place of a maximum

    @property
    def passed(self) -> bool:
        return math.isfinite(self.value) and self.value <= self.limit

    @property
    def usage(self) -> float:
        """The value as a share of the limit; above 1 where the gate fails."""
        if math.isfinite(self.value) and self.limit > 0:
            return self.value / self.limit
        return 0.0 if self.passed else math.inf


@dataclass(frozen=True)
class Cause:
    """An explanation that was tried on the data and held."""

    kind: str
    message: str


@dataclass(frozen=True)
class Token:
    """Both sides' logprobs for one id. Where a fingerprint lacks one, that side is named in `at_most`."""

    id: int
    text: str | None
    expected: float
    actual: float
    at_most: str | None


@dataclass(frozen=True)
class Position:
    """One row of logits, with both sides' top tokens."""

    row: int
    sequence: int
    position: int
    label: str
    kl: float
    tokens: list[Token]


@dataclass(frozen=True)
class TargetStats:
    """How well each side predicts the targets, and the gap between their logprobs for them."""

    count: int
    expected_perplexity: float
    actual_perplexity: float
    mean_logprob_gap: float
    max_logprob_gap: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison:
    """The verdict, the numbers behind it and, on a failure, the likely causes. `str()` is the report.

    KL is KL(expected || actual) in nats. `kl`, `logprob_gap`, `baseline_kl` and `mask` are CPU tensors of
    the logits' leading shape, and 0 where a row is masked out. The statistics are over the rows that count,
    and are NaN if one of those is not finite; the gates then hold the statistics of the finite rows.
    """

    gates: list[Gate]
    causes: list[Cause]
    warnings: list[str]
    hints: list[str]
    tokens: int
    vocab_size: int
    dtypes: Mapping[str, str]
    profile: str | None
    noise_factor: float | None
    mean_kl: float
    median_kl: float
    p99_kl: float
    max_kl: float
    top1_agreement: float
    is_lower_bound: bool
    covered_mass: float | None
    targets: TargetStats | None
    worst: list[Position]
    kl: Tensor
    logprob_gap: Tensor
    baseline_kl: Tensor | None
    mask: Tensor
    lengths: list[int]

    @property
    def passed(self) -> bool:
        return all(gate.passed for gate in self.gates)

    @property
    def limits(self) -> dict[str, float]:
        """The limit that was applied, by gate."""
        return {gate.name: gate.limit for gate in self.gates}

    @property
    def tightest(self) -> Gate:
        """The gate that came nearest to its limit, or went furthest past it."""
        # The baseline's own gate is not about the logits under test, unless it is the one that failed.
        gates = [gate for gate in self.gates if gate.name != "baseline_mean_kl" or not gate.passed]
        return max(gates, key=lambda gate: (gate.name == "non_finite_rows", gate.usage))

    @property
    def summary(self) -> str:
        """The verdict and the tightest gate, on one line."""
        return wording.summary(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the per-token tensors, as strict JSON: NaN and infinities become strings."""
        per_token = {"kl", "logprob_gap", "baseline_kl", "mask", "lengths"}
        data = {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.name not in per_token}
        data["gates"] = [asdict(gate) | {"passed": gate.passed} for gate in self.gates]
        return jsonable({"passed": self.passed, **data})

    def __bool__(self) -> bool:
        """`assert compare(...)` means what it says."""
        return self.passed

    def __str__(self) -> str:
        return wording.report(self)

    def __repr__(self) -> str:
        return f"<Comparison {self.summary}>"


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return asdict(value) if isinstance(value, Cause | Position | TargetStats) else value
