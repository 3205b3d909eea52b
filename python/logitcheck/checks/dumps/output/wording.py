"""The bundles of a run as blocks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

from logitcheck.checks.dumps.growth import find_onset, worst_rel_diff
from logitcheck.checks.dumps.output.tables import InputTable
from logitcheck.checks.dumps.read.index import DumpDirectory
from logitcheck.checks.dumps.read.names import shown_name
from logitcheck.checks.dumps.records import BundleResult, TensorComparison, format_number
from logitcheck.checks.dumps.tensors.measure import Stats
from logitcheck.report.blocks import Block, Column, Heading, Role, Row, Table, Text, section
from logitcheck.report.text import counted, printable, some_of
from logitcheck.verdict.limits import DEFAULT_REL_DIFF
from logitcheck.verdict.notes import Note, Notes

_MARKS = {"failed": "FAIL", "errored": "ERROR", "passed": "ok", "skipped": "skip"}  # worst first
_ROLES: dict[str, Role] = {"passed": "passed", "failed": "failed", "errored": "failed", "skipped": "warning"}
# At normal verbosity: bundles listed one by one, rows of growth, and entries of any other list.
_MAX_BUNDLES, _MAX_ROWS, _MAX_ENTRIES = 30, 100, 8
_SMALLEST_BAR = 1e-16
_PAIRINGS = {
    "value": "by value",
    "role": "because both are the output",
    "place": "by size and place, since no value is near; if they are not meant to agree, "
    "name either in --allow-skipped-pattern",
}


@dataclass(frozen=True)
class Wording:
    _bundles: list[BundleResult]
    _first: BundleResult | None
    _verbose: bool

    def directories(self, sides: dict[str, DumpDirectory | None]) -> Block:
        rows = []
        for label, side in sides.items():
            if side is None:
                continue
            sizes = {"file": side.files, "rank": side.ranks, "step": side.steps}
            counts = ", ".join(counted(len(items), noun) for noun, items in sizes.items())
            rows.append(Row([label, str(side.path), f"({counts})"]))
        return Table([Column(), Column(keep="end"), Column()], rows, depth=0)

    def first_divergence(self) -> Iterator[Block]:
        if (first := self._first) is None:
            return
        yield Heading(f"First divergence: {first.label}", "failed")
        yield from self._details(first, 1)
        before = [b for b in self._bundles[: self._bundles.index(first)] if b.verdict == "passed"]
        if (worst := worst_rel_diff(before)) is not None:
            passed = f"{counted(len(before), 'bundle')} passed with rel_diff at most {worst:.2g}"
            yield Text(f"before it, {passed}; the last was {before[-1].label}", depth=1)
        if onset := find_onset(before):
            leap = f"at {onset[0].label} rel_diff leaps from {onset[1]:.2g} to {onset[0].rel_diff:.2g}"
            yield Text(f"the error may start earlier, within the limit: {leap}", "warning", depth=1)

    def growth(self) -> Iterator[Block]:
        one_by_one = self._verbose or len(self._bundles) <= _MAX_BUNDLES
        rows = [list(run) for _, run in groupby(self._bundles, id if one_by_one else _layer_label)]
        if not rows:
            return
        grouped = "; the worst of each layer" if len(rows) < len(self._bundles) else ""
        yield Heading(f"rel_diff in execution order (log scale{grouped})")
        start, stop = 0, len(rows)
        if len(rows) > _MAX_ROWS and not self._verbose:
            centre = next((index for index, row in enumerate(rows) if self._first in row), 0)
            start = max(0, min(centre - _MAX_BUNDLES // 2, len(rows) - _MAX_BUNDLES))
            stop = start + _MAX_BUNDLES
        shown = rows[start:stop]
        lines = list(map(_growth_row, shown, _bars(list(map(worst_rel_diff, shown)))))
        yield from _more(start)
        yield Table([Column(), Column(keep="end"), Column(is_number=True), Column()], lines)
        yield from _more(len(rows) - stop)

    def other_bundles(self) -> Iterator[Block]:
        titles = {
            "failed": "Also failed" if self._first else "Failed",
            "errored": "Could not be compared",
            "passed": "Passed" if self._verbose else "Logits that passed",
        }
        for verdict, title in titles.items():
            bundles = [b for b in self._bundles if b.verdict == verdict and b is not self._first]
            if verdict == "passed" and not self._verbose:
                bundles = [bundle for bundle in bundles if bundle.logits is not None]
            shown = bundles if self._verbose else _worth_showing(bundles)
            entries = [[Text(b.label, _ROLES[verdict], depth=1), *self._details(b, 2)] for b in shown]
            yield from section(chain(*entries, _more(len(bundles) - len(shown))), title)

    def tables(self, tables: list[InputTable]) -> Iterator[Block]:
        for kind, label, rows in tables:
            if kind == "rank_info" and len(rows) == 1 and not self._verbose:
                continue
            yield Heading(f"{label.capitalize()} {'ranks' if kind == 'rank_info' else 'tokens'}")
            yield from self._some([*map(_rank if kind == "rank_info" else self._tokens, rows)], 1)

    def notes(self, run: Notes, with_infos: bool) -> list[Block]:
        warned: dict[str, list[str]] = defaultdict(list)
        informed: dict[str, list[str]] = defaultdict(list)
        for bundle in self._bundles:
            for notes, names in (bundle.notes.warnings, warned), (bundle.notes.infos, informed):
                for note in dict.fromkeys(notes):
                    names[note.message].append(bundle.label)
        warnings = section(self._listed(run.warnings, warned), "Warnings", "warning")
        return warnings + section(self._listed(run.infos, informed) if with_infos else [], "Notes")

    def _listed(self, own: list[Note], names: dict[str, list[str]]) -> list[Text]:
        most = len(self._bundles) if self._verbose else 3
        entries = [f"{some_of(those, most)}: {text}" for text, those in names.items()]
        return [Text(note.message, depth=1) for note in own] + self._some(entries, 1)

    def _some(self, entries: list[str], depth: int) -> list[Text]:
        shown = entries if self._verbose else entries[:_MAX_ENTRIES]
        return [Text(entry, depth=depth) for entry in shown] + _more(len(entries) - len(shown))

    def _tokens(self, row: dict[str, Any]) -> str:
        content = repr(row["decoded_text"]) if "decoded_text" in row else row["input_ids"]
        line = f"step {row['step']}, rank {row['rank']}, {counted(row['num_tokens'], 'token')}: {content}"
        shows_positions = self._verbose and row["positions"]
        positions = f" at positions {printable(row['positions'], 60)}" if shows_positions else ""
        return printable(line, 74) + positions

    def _details(self, bundle: BundleResult, depth: int) -> list[Text]:
        reasons = [note.message for note in dict.fromkeys(bundle.notes.errors)]
        if not reasons and bundle.verdict == "failed":
            reasons = [f"--strict: {message}" for message in bundle.messages]
        if bundle.kind == "non_tensor" and not reasons:
            reasons = [printable(bundle.fields["target_value"], 200)]
        if bundle.paired_by != "name":
            partner = shown_name(bundle.baseline_name or "")
            reasons.append(f"paired with the baseline's {partner} {_PAIRINGS[bundle.paired_by]}")
        reasons += [
            f"likely cause: {cause.message}" for cause in bundle.causes if cause.message not in reasons
        ]
        if bundle.undone_by:
            reasons.append(f"the model undoes this: it is gone from {bundle.undone_by}")
        figures = self._figures(bundle.tensors) if bundle.tensors else ()
        return self._some(reasons, depth) + [Text(line, depth=depth) for line in figures]

    def _figures(self, tensors: TensorComparison) -> Iterator[str]:
        x, y, diff = tensors.baseline, tensors.target, tensors.diff
        if diff:
            dtypes = " against ".join(dict.fromkeys(side.dtype.removeprefix("torch.") for side in (x, y)))
            x_value, y_value = map(format_number, (diff.baseline_at_max, diff.target_at_max))
            place = f"at {diff.max_diff_coord}: baseline {x_value}, target {y_value}"
            if diff.num_non_finite_mismatches:
                yield f"{dtypes} {y.shape}; the first is {place}"
            elif diff.num_different:
                yield f"{dtypes} {y.shape}; {diff.num_different:,} differ, mean gap {diff.mean_abs_diff:.3g}"
                yield f"largest gap {diff.max_abs_diff:.3g} {place}"
            else:
                yield f"{dtypes} {y.shape}; all equal"
        if tensors.noise:
            yield f"the noise run has rel_diff {tensors.noise.rel_diff:.3g}"
        elif tensors.diff_downcast and (
            self._verbose
            or (tensors.diff_downcast.passed and diff and diff.rel_diff > (diff.diff_threshold or 0))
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


def _more(count: int) -> list[Text]:
    return [Text(f"... {count:,} more; --verbosity verbose shows all", "aside", depth=1)] if count else []


def _rank(row: dict[str, Any]) -> str:
    places = (f"{axis} {at}" for axis, at in row.items() if axis != "rank" and not at.endswith("/1"))
    return f"rank {row['rank']}: {', '.join(places) or 'no parallel axis'}"


def _worth_showing(bundles: list[BundleResult]) -> list[BundleResult]:
    """The first few, then those that say more than that the error has spread."""
    telling = [
        bundle
        for bundle in bundles[3:]
        if bundle.logits is not None or {note.category for note in bundle.notes.errors} != {"threshold"}
    ]
    return (bundles[:3] + telling)[:_MAX_ENTRIES]


def _layer_label(bundle: BundleResult) -> str:
    if (layer := bundle.layer) is None:
        return bundle.label
    step = f" [step={bundle.tags['step']}]" if "step" in bundle.tags else ""
    return f"layer {layer}{' backward' * bundle.is_gradient}{step}"


def _growth_row(bundles: list[BundleResult], bar: float | str) -> Row:
    verdicts, worst = [bundle.verdict for bundle in bundles], worst_rel_diff(bundles)
    label = bundles[0].label if len(bundles) == 1 else _layer_label(bundles[0])
    if "failed" in verdicts and len(bundles) > 1:
        label += f" ({verdicts.count('failed')} of {len(bundles)} failed)"
    verdict = next(own for own in _MARKS if own in verdicts)
    figure = "-" if worst is None else f"{worst:.2e}" if worst else "0"
    return Row([_MARKS[verdict], label, figure, bar], _ROLES[verdict])


def _bars(values: list[float | None]) -> list[float | str]:
    """The scale spans the values that are not 0, and at least two decades below the default limit."""
    logs = [math.log10(max(value, _SMALLEST_BAR)) if value else None for value in values]
    finite = [log for log in logs if log is not None and math.isfinite(log)]
    limit = math.log10(DEFAULT_REL_DIFF)
    low = min([*finite, limit - 2])
    span = max([*finite, limit]) - low
    return ["" if log is None else (log - low) / span if math.isfinite(log) else 1.0 for log in logs]


def _stats(stats: Stats) -> str:
    return f"mean {stats.mean:.4g}, std {stats.std:.4g}, min {stats.min:.4g}, max {stats.max:.4g}"
