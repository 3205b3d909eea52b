"""The report as text. Names, tags and messages are users' text, so every line goes through `printable`."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from logitcheck.dumps.diff import Stats
from logitcheck.dumps.growth import GrowthRow, find_onset, rows_by_bundle, rows_by_layer, worst_rel_diff
from logitcheck.dumps.judge import TensorComparison, format_number
from logitcheck.dumps.notes import some_of
from logitcheck.dumps.result import BundleResult, DumpComparison
from logitcheck.dumps.tables import Table
from logitcheck.dumps.thresholds import DEFAULT_THRESHOLD
from logitcheck.report.text import counted, printable

_MARKS = {
    "passed": ("ok", "green"),
    "failed": ("FAIL", "bold red"),
    "errored": ("ERROR", "bold magenta"),
    "skipped": ("skip", "yellow"),
}
# At normal verbosity: bundles listed one by one, rows of growth, and entries of any other list.
_MAX_BUNDLES, _MAX_ROWS, _MAX_ENTRIES = 30, 100, 8
_BAR_WIDTH = 20
_SMALLEST_BAR = 1e-16

_Lines = Iterator[Text]


def plain_report(result: DumpComparison) -> str:
    return "\n".join(line.plain for line in Report(result).lines())


class Report:
    def __init__(self, result: DumpComparison, *, verbosity: str = "normal", width: int = 80) -> None:
        self._result = result
        self._minimal, self._verbose = verbosity == "minimal", verbosity == "verbose"
        self._width = max(width, 50)

    def lines(self) -> _Lines:
        sections = [self._header(), self._first_divergence()]
        if not self._minimal:
            sections += [self._growth(), self._other_bundles(), *map(self._table, self._result.tables)]
        for section in [*sections, self._warnings()]:
            if lines := list(section):
                yield from lines
                yield Text()
        yield from self._verdict()

    def _wrap(self, text: str, indent: int = 0, style: str = "", hang: int = 2) -> _Lines:
        margins = {"initial_indent": " " * indent, "subsequent_indent": " " * (indent + hang)}
        for line in textwrap.wrap(printable(text), self._width, break_on_hyphens=False, **margins):  # type: ignore[arg-type]
            yield Text(line, style)

    def _some(self, count: int) -> int:
        return count if self._verbose else min(count, _MAX_ENTRIES)

    def _more(self, count: int) -> _Lines:
        if count:
            yield Text(f"  ... {count:,} more; --verbosity verbose shows all", "dim")

    def _header(self) -> _Lines:
        for label, side in ("baseline", self._result.baseline), ("target", self._result.target):
            sizes = {"file": side.files, "rank": side.ranks, "step": side.steps}
            counts = ", ".join(counted(len(items), noun) for noun, items in sizes.items())
            yield Text(f"{label:<9} {_shorten(str(side.path), self._width - len(counts) - 13)} ({counts})")

    def _first_divergence(self) -> _Lines:
        first, bundles = self._result.first_divergence, self._result.bundles
        if first is None:
            return
        yield from self._wrap(f"First divergence: {first.label}", style="bold red")
        yield from self._details(first, 2)
        before = [bundle for bundle in bundles[: bundles.index(first)] if bundle.verdict == "passed"]
        if (worst := worst_rel_diff(before)) is not None:
            yield from self._wrap(
                f"before it, {counted(len(before), 'bundle')} passed with rel_diff at most {worst:.2g}; "
                f"the last was {before[-1].label}",
                2,
            )
        if onset := find_onset(before):
            yield from self._wrap(
                f"the error may start earlier, within the limit: at {onset[0].label} rel_diff leaps from "
                f"{onset[1]:.2g} to {onset[0].rel_diff:.2g}",
                2,
                "yellow",
            )

    def _details(self, bundle: BundleResult, indent: int) -> _Lines:
        reasons = [note.message for note in dict.fromkeys(bundle.notes.errors)]
        if not reasons and bundle.verdict == "failed":
            reasons = [f"--strict: {message}" for message in bundle.messages]
        shown = self._some(len(reasons))
        for message in reasons[:shown]:
            yield from self._wrap(message, indent)
        yield from self._more(len(reasons) - shown)
        if bundle.kind == "non_tensor" and not reasons:
            yield from self._wrap(printable(bundle.fields["target_value"], 200), indent)
        if bundle.tensors:
            for line in self._figures(bundle.tensors):
                yield from self._wrap(line, indent)

    def _figures(self, tensors: TensorComparison) -> Iterator[str]:
        x, y, diff = tensors.baseline, tensors.target, tensors.diff
        if diff:
            dtypes = " against ".join(dict.fromkeys(side.dtype.removeprefix("torch.") for side in (x, y)))
            values = (
                f"baseline {format_number(diff.baseline_at_max)}, target {format_number(diff.target_at_max)}"
            )
            place = f"at {diff.max_diff_coord}: {values}"
            if diff.num_non_finite_mismatches:
                yield f"{dtypes} {y.shape}; the first is {place}"
            elif diff.num_different:
                yield f"{dtypes} {y.shape}; {diff.num_different:,} differ, mean gap {diff.mean_abs_diff:.3g}"
                yield f"largest gap {diff.max_abs_diff:.3g} {place}"
            else:
                yield f"{dtypes} {y.shape}; all equal"
        if tensors.diff_downcast and (
            self._verbose or tensors.diff_downcast.passed != (diff and diff.passed)
        ):
            yield f"with both rounded to bfloat16, rel_diff is {tensors.diff_downcast.rel_diff:.3g}"
        if (logits := tensors.logits) is not None:
            kl = f"KL mean {logits.mean_kl:.3g}, max {logits.max_kl:.3g}"
            yield f"{kl}; top-1 agreement {logits.top1_agreement:.1%}"
            # The advice on non-finite rows is for callers of `compare`; the errors have the counts.
            causes = [cause.message for cause in logits.causes if cause.kind != "non_finite"]
            for message in causes if self._verbose else causes[:1]:
                yield f"likely cause (actual is the target): {message}"
        if self._verbose:
            yield from (f"{label}: {_stats(side.stats)}" for label, side in (("baseline", x), ("target", y)))
        if self._verbose and diff and diff.num_different:
            gaps = ", ".join(f"p{level} {gap:.3g}" for level, gap in diff.abs_diff_percentiles.items())
            yield f"gaps{'' if diff.percentiles_exact else ' (sampled)'}: {gaps}"

    def _growth(self) -> _Lines:
        bundles, first = self._result.bundles, self._result.first_divergence
        rows = (
            rows_by_bundle(bundles)
            if self._verbose or len(bundles) <= _MAX_BUNDLES
            else rows_by_layer(bundles)
        )
        if not rows:
            return
        grouped = "; the worst of each layer" if len(rows) < len(bundles) else ""
        yield Text(f"rel_diff in execution order (log scale{grouped})", "bold")
        start, stop = 0, len(rows)
        if len(rows) > _MAX_ROWS and not self._verbose:
            centre = next((index for index, row in enumerate(rows) if first in row.bundles), 0)
            start = max(0, min(centre - _MAX_BUNDLES // 2, len(rows) - _MAX_BUNDLES))
            stop = start + _MAX_BUNDLES
        labels = [_row_label(row) for row in rows[start:stop]]
        room = min(max(map(len, labels)), self._width - _BAR_WIDTH - 20)
        bars = _bars([row.rel_diff for row in rows[start:stop]])
        yield from self._more(start)
        for row, label, bar in zip(rows[start:stop], labels, bars, strict=True):
            mark, style = _MARKS[row.verdict]
            figure = "-" if row.rel_diff is None else f"{row.rel_diff:.2e}" if row.rel_diff else "0"
            line = Text.assemble((f"  {mark:<6}", style), f"{_shorten(label, room):<{room}} {figure:>9}")
            yield line.append(bar, style)
        yield from self._more(len(rows) - stop)

    def _other_bundles(self) -> _Lines:
        rest = [bundle for bundle in self._result.bundles if bundle is not self._result.first_divergence]
        passed = [bundle for bundle in rest if bundle.verdict == "passed"]
        groups = {
            "Also failed" if self._result.first_divergence else "Failed": [
                b for b in rest if b.verdict == "failed"
            ],
            "Could not be compared": [bundle for bundle in rest if bundle.verdict == "errored"],
            "Passed" if self._verbose else "Logits that passed": [
                bundle for bundle in passed if self._verbose or bundle.logits is not None
            ],
        }
        gap = False
        for title, bundles in groups.items():
            if not bundles:
                continue
            if gap:
                yield Text()
            gap = True
            yield Text(title, "bold")
            shown = bundles if self._verbose else _worth_showing(bundles)
            for bundle in shown:
                yield from self._wrap(bundle.label, 2, _MARKS[bundle.verdict][1])
                yield from self._details(bundle, 4)
            yield from self._more(len(bundles) - len(shown))

    def _table(self, table: Table) -> _Lines:
        ranks = table.kind == "rank_info"
        if ranks and len(table.rows) == 1 and not self._verbose:
            return
        yield Text(f"{table.label.capitalize()} {'ranks' if ranks else 'tokens'}", "bold")
        shown = self._some(len(table.rows))
        for row in table.rows[:shown]:
            if ranks:
                places = (
                    f"{axis} {at}" for axis, at in row.items() if axis != "rank" and not at.endswith("/1")
                )
                yield from self._wrap(f"rank {row['rank']}: {', '.join(places) or 'no parallel axis'}", 2)
                continue
            content = repr(row["decoded_text"]) if "decoded_text" in row else row["input_ids"]
            line = f"step {row['step']}, rank {row['rank']}, {counted(row['num_tokens'], 'token')}: {content}"
            yield Text("  " + printable(line, self._width - 2))
            if self._verbose and row["positions"]:
                yield Text("    " + printable(f"positions {row['positions']}", self._width - 4))
        yield from self._more(len(table.rows) - shown)

    def _warnings(self) -> _Lines:
        run, bundles = self._result.notes, self._result.bundles
        warned: dict[str, list[str]] = defaultdict(list)
        informed: dict[str, list[str]] = defaultdict(list)
        for bundle in bundles:
            if bundle.fields.get("reason") == "not_in_baseline":
                warned["not in the baseline, so skipped"].append(bundle.label)
            for notes, names in (bundle.notes.warnings, warned), (bundle.notes.infos, informed):
                for note in dict.fromkeys(notes):
                    names[note.message].append(bundle.label)
        for title, own, names in ("Warnings", run.warnings, warned), ("Notes", run.infos, informed):
            entries = [note.message for note in own]
            entries += [
                f"{some_of(those, len(those) if self._verbose else 3)}: {text}"
                for text, those in names.items()
            ]
            if entries and not (self._minimal and title == "Notes"):
                yield Text(title, "bold yellow" if title == "Warnings" else "bold")
                shown = len(entries) if self._verbose else len(own) + _MAX_ENTRIES
                for entry in entries[:shown]:
                    yield from self._wrap(entry, 2)
                yield from self._more(len(entries[shown:]))

    def _verdict(self) -> _Lines:
        result = self._result
        total, *counts = result.summary.items()
        parts = ", ".join(f"{count:,} {verdict}" for verdict, count in counts if count or verdict == "passed")
        word, style = ("PASSED", "bold green") if result.passed else ("FAILED", "bold red")
        yield Text.assemble((word, style), f": {counted(total[1], 'bundle')}; {parts}")
        for note in result.notes.errors:
            if note.category not in ("failed", "errored"):
                yield from self._wrap(note.message, 2)
        if first := result.first_divergence:
            allowed = (
                "allowed to fail" if result.options.may_fail.fullmatch(first.name) else "first divergence"
            )
            yield from self._wrap(f"{allowed}: {first.label}", 2)


def _worth_showing(bundles: list[BundleResult]) -> list[BundleResult]:
    """The first few, then those that say more than that the error has spread."""
    telling = [
        bundle
        for bundle in bundles[3:]
        if bundle.logits is not None or {note.category for note in bundle.notes.errors} != {"threshold"}
    ]
    return (bundles[:3] + telling)[:_MAX_ENTRIES]


def _row_label(row: GrowthRow) -> str:
    label = printable(row.label)
    failed = sum(bundle.verdict == "failed" for bundle in row.bundles)
    return f"{label} ({failed} of {len(row.bundles)} failed)" if failed and len(row.bundles) > 1 else label


def _shorten(text: str, room: int) -> str:
    """Keeps the end, where both paths and module names are most specific."""
    text = printable(text)
    return text if len(text) <= room else "..." + text[len(text) - max(room - 3, 8) :]


def _bars(values: list[float | None]) -> list[str]:
    """The scale spans the values that are not 0, and at least two decades below the default limit."""
    logs = [math.log10(max(value, _SMALLEST_BAR)) if value else None for value in values]
    finite = [log for log in logs if log is not None and math.isfinite(log)]
    limit = math.log10(DEFAULT_THRESHOLD)
    low = min([*finite, limit - 2])
    span = max([*finite, limit]) - low
    shares = [log if log is None else (log - low) / span if math.isfinite(log) else 1 for log in logs]
    return ["" if share is None else "  " + "#" * round(1 + share * (_BAR_WIDTH - 1)) for share in shares]


def _stats(stats: Stats) -> str:
    return f"mean {stats.mean:.4g}, std {stats.std:.4g}, min {stats.min:.4g}, max {stats.max:.4g}"
