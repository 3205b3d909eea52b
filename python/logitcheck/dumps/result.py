"""What a comparison of two dump directories found, and its JSON Lines records."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from logitcheck.dumps.options import Options
from logitcheck.dumps.read.index import DumpDirectory
from logitcheck.dumps.records import BundleResult
from logitcheck.dumps.tables import InputTable
from logitcheck.dumps.wording import Wording
from logitcheck.report.blocks import Block, Fields, Text, Verbosity
from logitcheck.report.strict_json import jsonable
from logitcheck.report.text import counted
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.notes import Notes
from logitcheck.verdict.result import Result

_VERDICTS = ("passed", "failed", "skipped", "errored")


@dataclass(eq=False, repr=False)
class DumpComparison(Result):
    """The result of `compare_dumps`. `str()` gives the report."""

    options: Options
    baseline: DumpDirectory
    target: DumpDirectory
    tables: list[InputTable]
    bundles: list[BundleResult]  # in execution order
    notes: Notes
    """About the run as a whole. It passes if and only if there is no error here."""

    def __post_init__(self) -> None:
        errors = Counter(note.category for note in self.notes.errors)
        may_fail = self.options.may_fail.fullmatch
        failed = [b for b in self.bundles if b.verdict == "failed" and not may_fail(b.name)]
        self.gates = [Gate("failed_bundles", len(failed), 0)]
        self.gates += [Gate(category, count, 0) for category, count in errors.items() if category != "failed"]
        logits = next((b.logits for b in failed if b.logits is not None), None)
        self.causes, self.hints = ([], []) if logits is None else (logits.causes, logits.hints)
        self.warnings = [note.message for note in self.notes.warnings]
        self.warnings += [f"{b.label}: {note.message}" for b in self.bundles for note in b.notes.warnings]

    @property
    def coverage(self) -> Coverage:
        compared = [b for b in self.bundles if b.verdict in ("passed", "failed") and not b.is_empty]
        return Coverage(rows=len(compared), limits=len(self.options.rules))

    @property
    def limits(self) -> Limits:
        return Limits(rel_diff=self.options.rules[0][1].threshold, **self.options.kl_limits)

    @property
    def summary(self) -> dict[str, int]:
        counts = Counter(bundle.verdict for bundle in self.bundles)
        return {"total": len(self.bundles), **{verdict: counts[verdict] for verdict in _VERDICTS}}

    @property
    def first_divergence(self) -> BundleResult | None:
        """The first bundle in execution order whose values were compared and found to differ."""
        differing = [
            bundle
            for bundle in self.bundles
            if bundle.kind in ("comparison", "non_tensor")
            and any(note.category != "unreadable" for note in bundle.notes.errors)
        ]
        unexpected = (bundle for bundle in differing if not self.options.may_fail.fullmatch(bundle.name))
        return next(unexpected, differing[0] if differing else None)

    @property
    def headline(self) -> str:
        (_, total), *counts = self.summary.items()
        parts = ", ".join(f"{count:,} {verdict}" for verdict, count in counts if count or verdict == "passed")
        return f"{'PASSED' if self.passed else 'FAILED'}: {counted(total, 'bundle')}; {parts}"

    def records(self) -> list[dict[str, Any]]:
        """The JSON Lines report: config, tables, bundles by the target's rank and dump_index, summary."""
        # NaN and infinity become null, as readers of SGLang's reports expect.
        return jsonable(list(self._records()), non_finite=lambda _: None)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"records": self.records()}

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        first = self.first_divergence
        words = Wording(self.bundles, first, verbosity == "verbose")
        blocks = [words.directories(self.baseline, self.target), *words.first_divergence()]
        if verbosity != "minimal":
            blocks += [*words.growth(), *words.other_bundles(), *words.tables(self.tables)]
        blocks += words.notes(self.notes, with_infos=verbosity != "minimal") + self._verdict_blocks()
        reasons = [note.message for note in self.notes.errors if note.category not in ("failed", "errored")]
        if first:
            is_allowed = self.options.may_fail.fullmatch(first.name)
            reasons.append(f"{'allowed to fail' if is_allowed else 'first divergence'}: {first.label}")
        return [*blocks, *(Text(reason, depth=1) for reason in reasons), Fields({"summary": self.summary})]

    def _records(self) -> Iterator[dict[str, Any]]:
        quiet = Notes().to_fields()
        paths = {"baseline_path": str(self.baseline.path), "target_path": str(self.target.path)}
        yield {"type": "config", "config": paths | self.options.to_dict(), **quiet}
        for table in self.tables:
            yield {"type": table.kind, "label": table.label, "rows": table.rows, **quiet}
        if self.notes.warnings or self.notes.infos:
            yield {"type": "warning", **self.notes.to_fields(), "errors": []}
        for index, bundle in sorted(
            enumerate(self.bundles), key=lambda pair: (pair[1].first_file.rank, pair[1].first_file.dump_index)
        ):
            yield {
                "type": bundle.kind,
                "name": bundle.name,
                "tags": bundle.tags,
                "verdict": bundle.verdict,
                "execution_index": index,
                "location": {"step": bundle.steps[0] if len(bundle.steps) == 1 else None},
                **(vars(bundle.tensors) if bundle.tensors else bundle.fields),
                **bundle.notes.to_fields(),
            }
        first = self.first_divergence
        yield {
            "type": "summary",
            **self.summary,
            "verdict": "passed" if self.passed else "failed",
            "first_divergence": first
            and {"name": first.name, "tags": first.tags, "rel_diff": first.rel_diff},
            **Notes(errors=self.notes.errors).to_fields(),
        }
