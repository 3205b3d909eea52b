"""What a comparison of two dump directories found, and its JSON Lines records."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from logitcheck.checks.result import Comparison
from logitcheck.dumps.index import DumpDirectory, DumpFile
from logitcheck.dumps.judge import TensorComparison
from logitcheck.dumps.names import HOOK_PREFIX, layer_in_name
from logitcheck.dumps.notes import Notes
from logitcheck.dumps.options import Options
from logitcheck.dumps.tables import Table

_VERDICTS = ("passed", "failed", "skipped", "errored")


@dataclass(eq=False)
class BundleResult:
    """One value, put together from all the ranks and steps that hold it."""

    name: str
    tags: dict[str, str | int]
    steps: list[int]
    first_file: DumpFile = field(repr=False)
    verdict: str = "errored"
    kind: str = "comparison"
    """The type of its record. `tensors` holds the fields of a `comparison`, `fields` those of any other."""
    tensors: TensorComparison | None = field(default=None, repr=False)
    fields: dict[str, Any] = field(default_factory=dict, repr=False)
    notes: Notes = field(default_factory=Notes, repr=False)
    stage: int | None = field(default=None, repr=False)
    """The target's pipeline stage, where its files say."""

    @property
    def rel_diff(self) -> float | None:
        """None where no two tensors of one shape were compared."""
        return self.tensors.diff.rel_diff if self.tensors and self.tensors.diff else None

    @property
    def messages(self) -> list[str]:
        """Why it did not pass, then what to be wary of."""
        return [note.message for note in dict.fromkeys(self.notes.errors + self.notes.warnings)]

    @property
    def label(self) -> str:
        """For people: the name without the hooks' prefix, and the tags that add something to it."""
        name = self.name.replace(HOOK_PREFIX, "", 1)
        usual = {
            ("duplicate_index", 0),
            ("recompute_status", "disabled"),
            ("layer_id", str(layer_in_name(name))),
        }
        tags = " ".join(f"{key}={value}" for key, value in self.tags.items() if (key, value) not in usual)
        return f"{name} [{tags}]" if tags else name

    @property
    def logits(self) -> Comparison | None:
        """The comparison of the distributions, for a tensor with a vocabulary axis."""
        return self.tensors.logits if self.tensors else None

    @property
    def is_empty(self) -> bool:
        return self.tensors is not None and 0 in self.tensors.unified_shape


@dataclass(eq=False, repr=False)
class DumpComparison:
    """The result of `compare_dumps`. `str()` gives the report."""

    options: Options
    baseline: DumpDirectory
    target: DumpDirectory
    tables: list[Table]
    bundles: list[BundleResult]
    """In execution order."""
    notes: Notes
    """About the run as a whole. It passes if and only if there is no error here."""

    @property
    def passed(self) -> bool:
        return not self.notes.errors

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

    def records(self) -> list[dict[str, Any]]:
        """The JSON Lines report: config, tables, bundles by the target's rank and dump_index, summary."""
        return [_plain(record) for record in self._records()]

    def __bool__(self) -> bool:
        """`assert compare_dumps(...)` means what it says."""
        return self.passed

    def __str__(self) -> str:
        from logitcheck.dumps.text import plain_report

        return plain_report(self)

    def __repr__(self) -> str:
        return f"DumpComparison(passed={self.passed}, summary={self.summary})"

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
                **(_plain(bundle.tensors) if bundle.tensors else bundle.fields),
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


def _plain(value: Any) -> Any:
    """In JSON's own types. NaN and infinity become null, as readers of SGLang's reports expect."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Comparison):
        return value.to_dict()
    if is_dataclass(value):
        return {member.name: _plain(getattr(value, member.name)) for member in fields(value)}
    return str(value)
