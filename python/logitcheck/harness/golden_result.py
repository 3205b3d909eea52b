"""What a golden check found."""

from dataclasses import asdict, dataclass, field
from typing import Any

from logitcheck.checks.result import Comparison
from logitcheck.report.golden import golden_report
from logitcheck.report.strict_json import jsonable


@dataclass(frozen=True)
class TopToken:
    id: int
    text: str | None
    logit: float


@dataclass(frozen=True)
class TopTokens:
    """Each side's likeliest tokens at a record's last compared position."""

    position: int
    golden: list[TopToken]
    actual: list[TopToken]
    overlap_count: int
    jaccard_similarity: float
    rank_agreement_percentage: float


@dataclass(frozen=True)
class LogitGap:
    size: float
    position: int
    token_id: int
    golden: float
    actual: float


@dataclass(frozen=True)
class LogitGaps:
    """Raw logits against each other, element by element."""

    largest_absolute: LogitGap
    largest_relative: LogitGap
    outside_tolerance: int | None  # None without atol


@dataclass(frozen=True)
class VocabularyCut:
    side: str  # the wider one
    width: int
    kept: int
    largest_mass: float  # over the compared positions


@dataclass
class RecordResult:
    """One record. With a `problem` it could not be compared, and has no figures."""

    index: int
    prompt: str
    problem: str | None = None
    passed: bool = False
    positions: int = 0
    mean_kl: float | None = None
    max_kl: float | None = None
    worst_position: int | None = None
    worst_input_token: int | None = None
    top_tokens: TopTokens | None = None
    gaps: LogitGaps | None = None
    cut: VocabularyCut | None = None


@dataclass(frozen=True)
class GoldenResult:
    """`comparison` has a sequence for each record, empty if it has a problem; it is None if all have."""

    records: list[RecordResult]
    comparison: Comparison | None
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        is_complete = all(record.problem is None for record in self.records)
        return is_complete and self.comparison is not None and self.comparison.passed

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return jsonable(
            {
                "passed": self.passed,
                "records": [asdict(record) for record in self.records],
                "comparison": None if self.comparison is None else self.comparison.to_dict(),
                "notes": self.notes,
            }
        )

    def __str__(self) -> str:
        return golden_report(self)

    __repr__ = __str__
