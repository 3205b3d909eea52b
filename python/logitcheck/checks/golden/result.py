"""What a golden check found."""

from dataclasses import dataclass, field, replace

from logitcheck.checks.golden import wording
from logitcheck.checks.golden.record_result import RecordResult, nan_first
from logitcheck.logits.result import Comparison
from logitcheck.report.blocks import Block, Fields, Text, Verbosity, section
from logitcheck.report.text import counted
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import COVERAGE_DEFAULTS, RAW_LOGIT_LIMITS, Limits
from logitcheck.verdict.result import Result


@dataclass(eq=False, repr=False)
class GoldenResult(Result):
    """The result of `check_golden`. It is true if it passed, and prints as the report.

    Attributes:
        records: One entry for each record, with the same fields in the JSON:

            - `index` and `prompt`; `status` and `passed`;
            - `problem`: why it could not be compared, or None;
            - `positions`: how many were compared, with their `mean_kl` and `max_kl`;
            - `worst_position`, and the `worst_input_token` there;
            - `top_tokens`: both sides' likeliest tokens at the last position that was compared;
            - `gaps`: the largest absolute and relative differences between raw logits, if both have all;
            - `cut`: the columns that were cut from a larger vocabulary, and `coverage`.
        comparison: The `Comparison` of all positions, in which sequence n is record n. It is None if no
            record could be compared.
        notes: What reading the files changed, or could not check.

    Examples:
        >>> import json, pathlib
        >>> _ = pathlib.Path("golden.json").write_text(json.dumps({"tokens": [1], "logits": [[0.0, 2.0]]}))
        >>> [record] = lc.check_golden("golden.json", lambda ids: torch.tensor([[0.0, 3.0]])).records
        >>> record.passed, record.worst_position
        (False, 0)
    """

    records: list[RecordResult]
    comparison: Comparison | None
    notes: list[str] = field(default_factory=list)
    given: Limits = field(default_factory=Limits)  # by the caller
    gaps: list[str] = field(default_factory=list)
    resolution: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        unmatched = sum(record.problem is not None for record in self.records)
        self.gates = [Gate("records_not_comparable", unmatched, 0)] if unmatched else []
        self.causes, self.hints, self.warnings = [], [], []
        if (found := self.comparison) is not None:
            self.gates = [*found.gates, *self.coverage.shortfalls(self.given), *self.gates]
            self.causes, self.hints = found.causes, found.hints
            self.warnings, self.resolution = found.warnings, [*found.resolution, *self.resolution]

    @property
    def coverage(self) -> Coverage:
        if self.comparison is None:
            return Coverage(0, 0)
        own = [record.coverage for record in self.records]
        values, cut_mass = min(c.values for c in own), max((c.cut_mass for c in own), key=nan_first)
        return replace(self.comparison.coverage, values=values, cut_mass=cut_mass)

    @property
    def parts(self) -> list[Result]:
        return [] if self.comparison is None else [self.comparison]

    @property
    def limits(self) -> Limits:
        raw = {
            name: self.given[name] for name in (*RAW_LOGIT_LIMITS, *COVERAGE_DEFAULTS) if name in self.given
        }
        return Limits.applied(({} if self.comparison is None else self.comparison.limits) | raw)

    @property
    def headline(self) -> str:
        if self.status == "incomplete":
            return super().headline
        total = counted(len(self.records), "record")
        unmatched = sum(record.problem is not None for record in self.records)
        beyond = sum(record.status == "failed" for record in self.records) - unmatched
        counts = {"beyond the limits": beyond, "not comparable": unmatched}
        failures = " and ".join(f"{count} {what}" for what, count in counts.items() if count)
        return f"PASSED: {total} checked" if self.passed else f"FAILED: of {total}, {failures}"

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        found, verbose = self.comparison, verbosity == "verbose"
        # A pass of the remaining records must not read as a pass of the file.
        agrees = found is not None and found.status == self.status != "incomplete"
        overall = replace(found, warnings=[], resolution=[]).blocks() if found is not None and agrees else []
        shortfalls = self.coverage.shortfalls(self.given) if found is not None else []
        return [
            *wording.record_table(self.records, verbose),
            *section(Text(note, label="Note: ") for note in [*wording.cuts(self.records), *self.notes]),
            *wording.details(self.records, verbose),
            *(block for block in overall if not isinstance(block, Fields)),
            *section(wording.shortfalls(shortfalls)),
            *self._warning_blocks(),
            *self._verdict_blocks(),
            *(
                Text(f"likely cause: {cause.message}", depth=1)
                for cause in self.causes[:1]
                if not self.passed
            ),
            Fields({"records": self.records, "comparison": found, "notes": self.notes}),
        ]
