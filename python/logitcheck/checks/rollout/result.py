"""What `check_rollout` returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from logitcheck.checks.rollout.batch import SideName
from logitcheck.checks.rollout.hypotheses import TITLES
from logitcheck.report.blocks import Block, Box, Boxes, Fields, Verbosity
from logitcheck.report.page.outline import Report
from logitcheck.report.text import counted, number
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.result import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RolloutResult(Result):
    """Whether a trainer's and a rollout engine's logprobs differ by rounding alone.

    Attributes:
        side: The side that is wrong, "trainer" or "rollout". None if neither is, or both are.
        rows: The rows of the batch that were scored again.
        worst: Those of them that are wrong by themselves, the worst first.
        tokens: How many tokens were scored again.
        metrics: A `MismatchMonitor`'s metrics of the whole batch. Empty without the trainer's logprobs.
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
                f"at most {number(largest)} times the noise floor."
            )
        who = f"the {TITLES[self.side]} is wrong" if self.side else "both sides are wrong"
        logprobs = "Its logprobs" if self.side else "Their logprobs"
        ratio = max((gate.value for gate in self.failures if gate.name.endswith("_error")), default=0)
        if ratio == math.inf:
            return f"{who}. {logprobs} cannot be those of this model."
        if ratio:
            return (
                f"{who}. {logprobs} are {number(ratio)} times further from a clean float32 pass than "
                "rounding explains."
            )
        if self.failures[0].name == "sampler_evidence":
            return f"{who}. {logprobs} are the model's, but its tokens were not drawn from them."
        return (
            f"{who}. {logprobs} are near a clean float32 pass, but have a bias that rounding does not give."
        )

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
        boxes = [Box(f"row {row}", "failed" if row in self.worst else None) for row in sorted(self.rows)]
        return [
            Boxes(
                "Sequences", "The rows of the batch that were scored again. The marked ones are wrong.", boxes
            )
        ]

    def as_report(self, blocks: Sequence[Block] | None = None) -> Report:
        return super().as_report(blocks or self.blocks("verbose"))
