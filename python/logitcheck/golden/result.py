"""What a golden check found."""

from dataclasses import dataclass, field

from logitcheck.checks.result import Comparison
from logitcheck.golden import wording
from logitcheck.golden.records import RecordResult
from logitcheck.report.blocks import Block, Fields, Text, Verbosity, section
from logitcheck.report.text import counted
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import RAW_LOGIT_LIMITS, Limits
from logitcheck.verdict.result import Result


@dataclass(eq=False, repr=False)
class GoldenResult(Result):
    """`comparison` has a sequence for each record, empty if it has a problem; it is None if all have."""

    records: list[RecordResult]
    comparison: Comparison | None
    notes: list[str] = field(default_factory=list)
    given: Limits = field(default_factory=Limits)  # by the caller

    def __post_init__(self) -> None:
        unmatched = sum(record.problem is not None for record in self.records)
        self.gates = [Gate("records_not_comparable", unmatched, 0)] if unmatched else []
        self.causes, self.warnings, self.hints = [], [], []
        if (found := self.comparison) is not None:
            self.gates = [*found.gates, *self.gates]
            self.causes, self.warnings, self.hints = found.causes, found.warnings, found.hints

    @property
    def coverage(self) -> Coverage:
        return Coverage(0, 0) if self.comparison is None else self.comparison.coverage

    @property
    def parts(self) -> list[Result]:
        return [] if self.comparison is None else [self.comparison]

    @property
    def limits(self) -> Limits:
        raw = {name: self.given[name] for name in RAW_LOGIT_LIMITS if name in self.given}
        return Limits.applied(({} if self.comparison is None else self.comparison.limits) | raw)

    @property
    def headline(self) -> str:
        total = counted(len(self.records), "record")
        unmatched = sum(record.problem is not None for record in self.records)
        beyond = sum(not record.passed for record in self.records) - unmatched
        counts = {"beyond the limits": beyond, "not comparable": unmatched}
        failures = " and ".join(f"{count} {what}" for what, count in counts.items() if count)
        return f"PASSED: {total} checked" if self.passed else f"FAILED: of {total}, {failures}"

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        found, verbose = self.comparison, verbosity == "verbose"
        # A pass of the remaining records must not read as a pass of the file.
        overall = [] if found is None or found.passed != self.passed else found.blocks()
        return [
            *wording.record_table(self.records, verbose),
            *section(Text(note, label="Note: ") for note in [*wording.cuts(self.records), *self.notes]),
            *wording.details(self.records, verbose),
            *(block for block in overall if not isinstance(block, Fields)),
            *self._verdict_blocks(),
            Fields({"records": self.records, "comparison": found, "notes": self.notes}),
        ]
