"""What `check_rollout` returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from logitcheck.checks.rollout.batch import SideName
from logitcheck.checks.rollout.hypotheses import TITLES
from logitcheck.report.blocks import Block, Fields, Tile, Tiles, Verbosity
from logitcheck.report.page.outline import Report
from logitcheck.report.text import counted, number
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.result import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RolloutResult(Result):
    """Whether a trainer's and a rollout engine's logprobs differ by rounding alone.

    `side` is the one that is wrong: "trainer" or "rollout", or None if neither is or both are. `rows` are the
    sequences that were scored again, `worst` those of them that are wrong, and `metrics` are a
    `MismatchMonitor`'s on the whole batch, if it has both sides.
    """

    side: SideName | None
    rows: Sequence[int]
    worst: Sequence[int]
    tokens: int
    metrics: Mapping[str, float]
    gates: Sequence[Gate]
    causes: Sequence[Cause]
    hints: Sequence[str]
    gaps: Sequence[str]
    resolution: Sequence[str]
    warnings: Sequence[str]

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.tokens, 1)

    @property
    def finding(self) -> str:
        """The verdict in a sentence or two, without its status."""
        if not self.failures:
            largest = max(gate.value for gate in self.gates if gate.name.endswith("_error"))
            return (
                f"the sides differ by rounding alone. Over {counted(self.tokens, 'token')}, their error is "
                f"at most {number(largest)} times the floor."
            )
        who, whose = (
            (f"the {TITLES[self.side]} is wrong", "Its") if self.side else ("both sides are wrong", "Their")
        )
        ratio = max((gate.value for gate in self.failures if gate.name.endswith("_error")), default=0)
        if ratio == math.inf:
            return f"{who}. {whose} logprobs cannot be those of a clean pass."
        if ratio:
            return (
                f"{who}. {whose} logprobs are {number(ratio)} times further from a clean pass than rounding "
                "explains."
            )
        return f"{who}. {whose} logprobs are near a clean pass, but lean one way, as rounding does not."

    @property
    def headline(self) -> str:
        return super().headline if self.status == "incomplete" else f"{self.status.upper()}: {self.finding}"

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        fields = Fields(
            {name: getattr(self, name) for name in ("side", "rows", "worst", "tokens", "metrics")}
        )
        gates = self._gate_blocks() if verbosity == "verbose" else []
        return [fields, *self._verdict_blocks(), *self._cause_blocks(), *gates, *self._warning_blocks()]

    def figures(self) -> list[Block]:
        if not (self.failures and self.worst):
            return []
        tiles = [Tile(f"row {row}", "failed" if row in self.worst else None) for row in sorted(self.rows)]
        return [
            Tiles(
                "Sequences", "The rows of the batch that were scored again. The marked ones are wrong.", tiles
            )
        ]

    def as_report(self, blocks: Sequence[Block] | None = None) -> Report:
        return super().as_report(blocks or self.blocks("verbose"))
