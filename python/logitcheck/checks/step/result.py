"""The outcome of checking a training step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from logitcheck.checks.step.fault import Phase, StepFault
from logitcheck.report.blocks import Block, Column, Fields, Row, Table, Text, Verbosity, section
from logitcheck.report.text import number
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.result import Result

_MARKS = {"passed": "ok", "failed": "FAIL"}


@dataclass(frozen=True)
class PhaseRun:
    name: Phase
    # "not judged": it comes after the fault, or could not be seen. "not run": neither step has it.
    status: Literal["passed", "failed", "not judged", "not run", "skipped"]
    compared: str = ""
    ratio: float | None = None  # the largest of an error to its rounding noise


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StepResult(Result):
    """Whether a training step equals the one-device step, and if not, where it first departs.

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
    tensors: int  # that were compared

    @property
    def phase(self) -> Phase | None:
        """The first that is wrong: "data", "forward", "loss", "backward", "reduce", "clip" or "update"."""
        return self.fault.phase if self.fault else None

    @property
    def module(self) -> str | None:
        """Its dotted name on that rank. None for a fault that is no one module's."""
        return self.fault.module if self.fault else None

    @property
    def expected_module(self) -> str | None:
        return self.fault.expected_module if self.fault else None

    @property
    def weight(self) -> str | None:
        """The one whose value, gradient or update is wrong."""
        return self.fault.weight if self.fault else None

    @property
    def rank(self) -> int | None:
        """The first on which the fault shows."""
        return self.fault.rank if self.fault else None

    @property
    def causes(self) -> list[Cause]:  # type: ignore[override]
        fault = self.fault
        return (
            [Cause(fault.cause, " ".join([f"{fault.finding}.", *fault.details]))]
            if fault and fault.cause
            else []
        )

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


def _row(phase: PhaseRun) -> Row:
    ratio = "" if phase.ratio is None or not math.isfinite(phase.ratio) else number(phase.ratio)
    cells = [_MARKS.get(phase.status, phase.status), phase.name, ratio, phase.compared]
    return Row(cells, "failed" if phase.status == "failed" else "")
