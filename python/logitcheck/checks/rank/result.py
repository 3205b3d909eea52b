"""The outcome of a ranking."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from logitcheck.report.blocks import (
    Block,
    Column,
    Fields,
    Heading,
    Interval,
    Intervals,
    Row,
    Table,
    Text,
    Verbosity,
    section,
)
from logitcheck.report.text import counted, number, printable
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.result import Result

_FIGURES = ("mean KL", "95% interval", "p99 KL", "top-1", "perplexity")


@dataclass(frozen=True)
class Standing:
    """One candidate against the reference. A figure is None where its logprobs do not give it."""

    name: str
    mean_kl: float
    interval: tuple[float, float]
    p99_kl: float
    max_kl: float
    top1_agreement: float | None
    perplexity: float | None
    covered_mass: float | None  # only for a lower bound from lists
    ties_next: bool = False  # the text cannot tell it from the next candidate


@dataclass(eq=False, repr=False)
class Ranking(Result):
    """What `rank` found. It passes if every row is finite, and every candidate keeps the given limits.

    Attributes:
        reference: The reference's name.
        reference_perplexity: Its perplexity on the same tokens.
        candidates: Nearest first. Each has a `name`, a `mean_kl` with its 95% `interval`, `p99_kl`, `max_kl`,
            `top1_agreement` and `perplexity`. A figure is None where the logprobs do not give it.
        tokens: How many positions were ranked.
        sequences: How many sequences those are in.
        blank_rows: The positions that were left out, since some side has no logprobs for them.
        is_lower_bound: Whether a side gave only part of the vocabulary, so that the true KL may be larger.
        gates: Each limit against the candidate that does worst by it.
        warnings: Remarks on the call.
        given: The limits that were given.
        gaps: What was not seen.
        resolution: What limits the figures.
    """

    reference: str
    reference_perplexity: float | None
    candidates: list[Standing]
    tokens: int
    sequences: int
    blank_rows: int
    is_lower_bound: bool
    gates: list[Gate]
    warnings: list[str]
    given: Limits = field(default_factory=Limits)
    gaps: list[str] = field(default_factory=list)
    resolution: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.causes, self.hints = [], []

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.tokens, len(self.gates), self.tokens / (self.tokens + self.blank_rows))

    @property
    def ties(self) -> list[tuple[str, str]]:
        """The neighbours that cannot be told apart."""
        return [(first.name, second.name) for first, second in pairwise(self.candidates) if first.ties_next]

    @property
    def headline(self) -> str:
        if self.status == "incomplete":
            return super().headline
        if self.failures:
            return super().headline + (f", for {printable(name)}" if (name := self.tightest.where) else "")
        nearest = next(index for index, standing in enumerate(self.candidates) if not standing.ties_next)
        names = " or ".join(printable(standing.name) for standing in self.candidates[: nearest + 1])
        opening = "PASSED: every candidate keeps the limits. " if len(self.gates) > 1 else ""
        return f"{opening}Nearest to {printable(self.reference)}: {names}"

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        measure = "KL, lower bound" if self.is_lower_bound else "KL"
        bound = " (a lower bound)" if self.is_lower_bound else ""
        scope = f"KL from the reference{bound}, on {counted(self.tokens, 'token')}"
        columns = [Column("candidate", keep="end"), *(Column(title, is_number=True) for title in _FIGURES)]
        reference = Row(["(reference)", *[""] * 4, _perplexity(self.reference_perplexity)], "aside")
        has_limits = len(self.gates) > 1 or bool(self.failures)
        facts = ("reference", "reference_perplexity", "candidates", "ties", "tokens", "sequences")
        return [
            *self._verdict_blocks(),
            Heading(f"{scope} in {counted(self.sequences, 'sequence')}"),
            Table(columns, [*map(_row, self.candidates), reference]),
            Intervals(f"mean {measure}", [*map(_interval, self.candidates)]),
            *section(Text(f"This text cannot tell {first} from {second}.") for first, second in self.ties),
            *(self._gate_blocks() if has_limits else ()),
            *self._warning_blocks(),
            Fields({name: getattr(self, name) for name in (*facts, "is_lower_bound")}),
        ]


def _perplexity(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}"


def _agreement(value: float | None) -> str:
    return "-" if value is None else f"{math.floor(round(value * 1000, 6)) / 10:g}%"


def _row(standing: Standing) -> Row:
    low, high = map(number, standing.interval)
    figures = number(standing.mean_kl), f"{low} to {high}", number(standing.p99_kl)
    return Row(
        [standing.name, *figures, _agreement(standing.top1_agreement), _perplexity(standing.perplexity)]
    )


def _interval(standing: Standing) -> Interval:
    remark = f"top-1 {_agreement(standing.top1_agreement)}, perplexity {_perplexity(standing.perplexity)}"
    return Interval(
        standing.name, standing.mean_kl, *standing.interval, standing.p99_kl, standing.ties_next, remark
    )
