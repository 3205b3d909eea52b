"""The outcome of checking a training step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from logitcheck.checks.step.fault import Phase, StepFault
from logitcheck.report.blocks import (
    Block,
    Box,
    Boxes,
    Column,
    Fields,
    Row,
    Status,
    Table,
    Text,
    Verbosity,
    section,
)
from logitcheck.report.page.outline import Report
from logitcheck.report.text import number
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.result import Result

_MARKS = {"passed": "ok", "failed": "FAIL"}
_RANKS_SHOWN = 64


@dataclass(frozen=True)
class PhaseRun:
    name: Phase
    status: Literal["passed", "failed", "not judged", "not run", "skipped"]
    compared: str = ""
    ratio: float | None = None  # the largest of an error to its rounding noise


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StepResult(Result):
    """Whether a training step equals the one-device step, and if not, where it first departs.

    Attributes:
        phases: Each of the seven phases, with its `name`, its `status`, what was `compared`, and the largest
            `ratio` of an error to its rounding noise. The status is "passed", "failed", "skipped", "not run"
            if neither step has the phase, or "not judged" if it follows the fault or could not be seen.
        fault: What is wrong, with the report's `finding` and `details`. None if nothing is.
        ranks: How many ranks took part.
        tensors: How many tensors were compared.

    Examples:
        >>> import copy
        >>> reference, batch = torch.nn.Linear(8, 32), torch.randn(4, 8)
        >>> def step(model):
        ...     model(batch).sum().backward()
        >>> result = lc.check_step(copy.deepcopy(reference), reference, step)
        >>> result.phase, [phase.name for phase in result.phases if phase.status == "passed"]
        (None, ['data', 'forward', 'loss', 'backward', 'reduce'])
    """

    gates: Sequence[Gate]
    gaps: Sequence[str]
    resolution: Sequence[str]
    warnings: Sequence[str] = ()
    hints: Sequence[str] = ()
    fault: StepFault | None
    phases: Sequence[PhaseRun]
    ranks: int
    tensors: int

    @property
    def phase(self) -> Phase | None:
        """The first wrong phase: "data", "forward", "loss", "backward", "reduce", "clip" or "update"."""
        return self.fault.phase if self.fault else None

    @property
    def module(self) -> str | None:
        """The faulty module, by its name on that rank. None if the fault belongs to no one module."""
        return self.fault.module if self.fault else None

    @property
    def expected_module(self) -> str | None:
        """That module's counterpart in `expected`."""
        return self.fault.expected_module if self.fault else None

    @property
    def weight(self) -> str | None:
        """The weight whose value, gradient or update is wrong."""
        return self.fault.weight if self.fault else None

    @property
    def rank(self) -> int | None:
        """The first rank on which the fault shows."""
        return self.fault.rank if self.fault else None

    @property
    def causes(self) -> list[Cause]:  # type: ignore[override]
        if not (self.fault and self.fault.cause):
            return []
        return [Cause(self.fault.cause, " ".join([f"{self.fault.finding}.", *self.fault.details]))]

    @property
    def coverage(self) -> Coverage:
        return Coverage(
            max(self.tensors, bool(self.gaps)), sum(math.isfinite(gate.limit) for gate in self.gates)
        )

    @property
    def headline(self) -> str:
        if self.fault:
            return f"FAILED ({self.fault.phase}): {self.fault.finding}."
        if self.status != "passed":
            return super().headline
        ranks = f" on {self.ranks} ranks" * (self.ranks > 1)
        return f"PASSED: the step{ranks} agrees with the one-device step."

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        names = ("phase", "module", "expected_module", "weight", "rank", "ranks", "fault", "phases")
        blocks = [Fields({name: getattr(self, name) for name in names}), *self._verdict_blocks()]
        blocks += [Text(line, depth=1) for line in [*(self.fault.details if self.fault else ()), *self.hints]]
        if verbosity != "minimal":
            columns = Column(), Column("phase"), Column("error/noise", is_number=True), Column("compared")
            blocks += section([Table(columns, [_row(one) for one in self.phases])], "Phases")
        return [*blocks, *self._warning_blocks()]

    def figures(self) -> list[Block]:
        caption = "In the order in which they run. Those after a fault are not judged."
        figures: list[Block] = [Boxes("Phases", caption, [*map(self._box, self.phases)])]
        if self.ranks > 1 and (self.passed or self.rank is not None):
            figures.append(self._rank_boxes())
        return figures

    def as_report(self, blocks: Sequence[Block] | None = None) -> Report:
        return super().as_report(blocks)._replace(causes=[])  # the headline and details are the cause

    def _box(self, phase: PhaseRun) -> Box:
        statuses: dict[str, Status] = {"passed": "passed", "failed": "failed"}
        statuses |= {} if self.fault else {"not judged": "incomplete"}
        ratio = _ratio(phase) and f"{_ratio(phase)}x the noise"
        return Box(
            phase.name, statuses.get(phase.status), [*filter(None, [phase.compared, ratio])] or [phase.status]
        )

    def _rank_boxes(self) -> Boxes:
        shown = {*range(min(self.ranks, _RANKS_SHOWN)), self.rank or 0}
        others: Status | None = "passed" if self.passed else None
        boxes = [Box(f"rank {rank}", "failed" if rank == self.rank else others) for rank in sorted(shown)]
        caption = (
            f"All {self.ranks} ranks agree with the one-device step."
            if self.passed
            else f"The fault first shows on rank {self.rank} of {self.ranks}. Others may have it too."
        )
        return Boxes("Ranks", caption, boxes)


def _ratio(phase: PhaseRun) -> str:
    return "" if phase.ratio is None or not math.isfinite(phase.ratio) else number(phase.ratio)


def _row(phase: PhaseRun) -> Row:
    cells = [_MARKS.get(phase.status, phase.status), phase.name, _ratio(phase), phase.compared]
    return Row(cells, "failed" if phase.status == "failed" else "")
