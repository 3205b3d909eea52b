"""The outcome of a comparison."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields

from torch import Tensor

from logitcheck.logits.excerpt import Excerpt
from logitcheck.logits.figures import figures
from logitcheck.logits.layout import RowLayout
from logitcheck.report.blocks import (
    Block,
    Column,
    Fields,
    Row,
    Series,
    Table,
    Text,
    Token,
    Tokens,
    Verbosity,
    section,
)
from logitcheck.report.text import counted, number
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.result import Result

_SHOWN_IN_FULL = 2
_POSITION_BINS = 8
_BAR_DECADES = 4
_NOT_GATES = ("logprob_rtol", "noise_factor", "outlier_rows", "compared_values")
_PER_ROW = ("kl", "logprob_gap", "baseline_kl", "mask", "lengths", "layout", "excerpt")
_NOT_IN_JSON = (*_PER_ROW, "given", "blank_rows", "gaps", "module", "meaning")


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
class Comparison(Result):
    """What `compare` and `check_convergence` return: the verdict, its numbers and the likely causes.

    It has all that a `Result` has. A row is the logits of one position, and its KL is KL(expected || actual)
    in nats. The KL statistics are over the rows that count. If one of those holds NaN or +inf they are NaN,
    and the `gates` have the statistics of the other rows.

    Attributes:
        module: From `check_convergence`, the name of the faulty module, if the first step showed one.
        meaning: From `check_convergence`, what a pass means, as its headline says it.
        tokens: How many rows count.
        vocab_size: The number of columns, or None if both sides are lists of top tokens.
        dtypes: The name of each side's dtype.
        profile: The profile that gave limits, if one did.
        noise_factor: How many times the baseline's mean KL was allowed, or None without a baseline.
        mean_kl: The mean KL of the rows.
        median_kl: Their median KL.
        p99_kl: The 99th percentile of their KL.
        max_kl: Their largest KL.
        top1_agreement: The share of the rows in which both sides have the same likeliest token.
        is_lower_bound: Whether a side is a fingerprint or a list, so that the true KL may be larger.
        covered_mass: For a lower bound, the mean probability of the tokens that both sides know.
        targets: If targets were given: their `count`, `expected_perplexity`, `actual_perplexity`,
            `mean_logprob_gap` and `max_logprob_gap`.
        worst: The five worst rows. Each has its `sequence`, `position` and `kl`, and both sides' top
            `tokens`.
        kl: Each row's KL, as a CPU tensor of the logits' leading shape. It is 0 where a row is masked out.
        logprob_gap: Likewise, each row's largest difference in logprob among both sides' top tokens.
        baseline_kl: Likewise, each row's KL between expected and the baseline, if one was given.
        mask: Likewise, whether each row counts.
        lengths: The number of rows in each sequence.
        notes: What was changed to read the sides, such as rounding float64 to float32.
        blank_rows: How many rows were left out because a list has no logprob for them.
        excused_rows: The outliers that were allowed, as indices into the flattened rows.
        edge_rows: Likewise, the rows that were compared only on the tokens that both sides' filters keep.
    """

    gates: list[Gate]
    causes: list[Cause]
    warnings: list[str]
    hints: list[str]
    gaps: list[str] = field(default_factory=list)
    resolution: list[str] = field(default_factory=list)
    module: str | None = None
    meaning: str = ""
    tokens: int
    vocab_size: int | None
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
    layout: RowLayout
    excerpt: Excerpt
    notes: list[str] = field(default_factory=list)
    given: Limits = field(default_factory=Limits)
    blank_rows: int = 0
    excused_rows: list[int] = field(default_factory=list)
    edge_rows: list[int] = field(default_factory=list)

    @property
    def coverage(self) -> Coverage:
        measured = [gate for gate in self.gates if gate.name != "baseline_mean_kl" and gate.limit < math.inf]
        return Coverage(
            rows=self.tokens, limits=len(measured), values=self.tokens / (self.tokens + self.blank_rows)
        )

    @property
    def limits(self) -> Limits:
        factors = {name: self.given[name] for name in _NOT_GATES if name in self.given}
        return Limits.applied(super().limits | factors)

    @property
    def tightest(self) -> Gate:
        # The baseline's own gate is not about the logits under test, unless it is the one that failed.
        gates = [gate for gate in self.gates if gate.name != "baseline_mean_kl" or not gate.passed]
        return max(self.failures or gates, key=lambda gate: (gate.name == "non_finite_rows", gate.usage))

    @property
    def headline(self) -> str:
        if self.meaning and self.passed:
            return f"PASSED: {self.meaning}: {self.tightest.sentence()}"
        return super().headline

    @property
    def summary(self) -> str:
        """The same as `headline`: the verdict on one line."""
        return self.headline

    @property
    def limits_title(self) -> str:
        """The heading of the report's limits, which says where they came from."""
        sources = [] if self.profile is None else [f"profile {self.profile}"]
        if self.noise_factor is not None:
            sources.append(f"baseline, noise factor {self.noise_factor:g}")
        return f"Limits ({'; '.join(sources) or 'as given'})"

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        return [
            *self._verdict_blocks(),
            *self._cause_blocks(),
            *self._gate_blocks(self.limits_title),
            *self.detail_blocks(verbosity),
            *self._warning_blocks(),
            Fields({f.name: getattr(self, f.name) for f in fields(self) if f.name not in _NOT_IN_JSON}),
            Fields({} if self.module is None else {"module": self.module}),
        ]

    def detail_blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        """The figures and the worst places, for a result that has this one as a part."""
        in_full = verbosity == "verbose" or bool(self.failures)
        return [
            *section(Text(fact, label=f"{name:<10}") for name, fact in self._facts()),
            self._series(),
            *section(self._by_position() if in_full else (), "Mean KL by position (log scale)"),
            *section(
                self._worst() if in_full else (),
                "Worst positions, with the logprobs of both sides' top tokens",
            ),
        ]

    def figures(self, subject: str = "") -> list[Block]:
        return figures(self._series(), self.layout, self.excerpt, subject)

    def _facts(self) -> Iterator[tuple[str, str]]:
        masked = self.mask.numel() - self.tokens
        scope = counted(self.tokens, "token") + (f" ({masked} more masked)" if masked else "")
        yield "Compared", scope + (f", vocabulary {self.vocab_size}" if self.vocab_size else "")
        if self.excused_rows:
            yield "Excused", f"{counted(len(self.excused_rows), 'outlier')}, held to wider limits"
        yield "Dtypes", ", ".join(f"{side} {dtype}" for side, dtype in self.dtypes.items())
        yield from (("Note", note) for note in self.notes)
        quantiles = {"mean": self.mean_kl, "median": self.median_kl, "p99": self.p99_kl, "max": self.max_kl}
        yield "KL", ", ".join(f"{name} {number(value)}" for name, value in quantiles.items())
        if self.covered_mass is not None:
            yield "", f"a lower bound; the ids both sides know hold {self.covered_mass:.1%} of the mass"
        if not math.isnan(self.top1_agreement):  # a list may have only the chosen tokens
            yield "Top-1", f"agrees on {math.floor(round(self.top1_agreement * 1000, 6)) / 10:g}% of tokens"
        if (found := self.targets) is not None:
            perplexity = f"perplexity {found.actual_perplexity:.5g} against {found.expected_perplexity:.5g}"
            gap = f"logprob gap mean {number(found.mean_logprob_gap)}, max {number(found.max_logprob_gap)}"
            yield "Targets", f"{perplexity} expected; {gap}"

    def _series(self) -> Series:
        limits = {name[:-3]: self.limits.get(name, 0) for name in ("max_kl", "p99_kl", "mean_kl")}
        return Series(
            "KL, lower bound" if self.is_lower_bound else "KL",
            self.kl.flatten().numpy(),
            self.mask.flatten().numpy(),
            self.lengths,
            None if self.baseline_kl is None else self.baseline_kl.flatten().numpy(),
            {name: limit for name, limit in limits.items() if limit > 0},
        )

    def _by_position(self) -> Iterator[Block]:
        is_known = (self.mask & ~self.kl.isnan()).flatten()
        positions, kl = self.layout.position[is_known], self.kl.flatten()[is_known].double()
        if len(positions.unique()) < 2:
            return
        first, last = int(positions.min()), int(positions.max())
        width = (last - first) // _POSITION_BINS + 1
        bins = (positions - first) // width
        means = {
            index: mean
            for index, mean in enumerate((bins.bincount(kl) / bins.bincount()).tolist())
            if mean >= 0
        }
        top = max(filter(math.isfinite, means.values()), default=0) or 1
        rows = []
        for index, mean in means.items():
            start, end = first + index * width, min(first + (index + 1) * width - 1, last)
            share = min(1 + math.log10(mean / top) / _BAR_DECADES, 1.0) if mean else -1
            label = f"{start}" if start == end else f"{start} to {end}"
            rows.append(Row([label, number(mean), share if share >= 0 else ""]))
        yield Table([Column(is_number=True), Column(is_number=True), Column()], rows)

    def _worst(self) -> Iterator[Block]:
        first, *rest = self.worst
        # Rows a hundred times better than the worst say nothing about its fault.
        alike = [p for p in rest if math.isnan(p.kl) or p.kl > first.kl / 100 or p.kl == first.kl == math.inf]
        for index, position in enumerate([first, *alike]):
            yield Text(f"{position.label}: KL {number(position.kl)}", depth=1)
            if index < _SHOWN_IN_FULL:
                yield Tokens(position.label, position.tokens)
