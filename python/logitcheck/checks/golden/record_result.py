"""What a golden check finds in one record."""

import math
from dataclasses import dataclass

from logitcheck.report.blocks import Status
from logitcheck.verdict.coverage import Coverage

_NOTHING = Coverage(rows=0, limits=0)


def nan_first(value: float) -> tuple[bool, float]:
    """A key by which NaN is the largest."""
    return math.isnan(value), value


@dataclass(frozen=True)
class TopToken:
    id: int
    text: str | None
    logit: float


@dataclass(frozen=True)
class TopTokenOverlap:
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
    status: Status = "failed"
    positions: int = 0
    mean_kl: float | None = None
    max_kl: float | None = None
    worst_position: int | None = None
    worst_input_token: int | None = None
    top_tokens: TopTokenOverlap | None = None
    gaps: LogitGaps | None = None
    cut: VocabularyCut | None = None
    coverage: Coverage = _NOTHING
