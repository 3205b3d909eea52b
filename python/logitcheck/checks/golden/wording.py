"""The records of a golden check as blocks."""

import math
from collections.abc import Iterator

from logitcheck.checks.golden.record_result import (
    LogitGaps,
    RecordResult,
    TopToken,
    TopTokenOverlap,
    nan_first,
)
from logitcheck.report.blocks import Block, Column, Heading, Row, Table, Text
from logitcheck.report.text import counted, printable
from logitcheck.verdict.gate import Gate

_RECORDS_LISTED = 20
_MASS_IN_CUT = (
    "The columns that were cut hold up to {0.value:.2g} of a position's probability, so they are not mere "
    "padding. If that is meant, raise --cut-mass ({0.limit:g})."
)
_NAN_IN_CUT = "The columns that were cut hold NaN or +inf, which a softmax would spread over the whole row."
_MARKS = {"passed": "PASS", "failed": "FAIL", "incomplete": "PART"}
_FIGURES = ("tokens", "mean KL", "max KL", "at", "top-k")


def record_table(records: list[RecordResult], verbose: bool) -> Iterator[Block]:
    failures_first = sorted(records, key=lambda record: record.passed)
    listed = records if verbose else sorted(failures_first[:_RECORDS_LISTED], key=lambda record: record.index)
    figures = [Column(name, is_number=True) for name in _FIGURES]
    columns = [Column("record", is_number=True), Column("prompt", keep="start"), *figures]
    yield Table([*columns, Column()], [*map(_record_row, listed)], depth=0)
    if len(listed) < len(records):
        yield Text(f"and {len(records) - len(listed):,} more; --verbose lists them", "aside", depth=4)


def cuts(records: list[RecordResult]) -> list[str]:
    masses: dict[tuple[str, int, int], list[float]] = {}
    for cut in filter(None, (record.cut for record in records)):
        masses.setdefault((cut.side, cut.width, cut.kept), []).append(cut.largest_mass)
    return [
        f"{side} was cut from {width:,} columns to {kept:,}; the rest held up to "
        f"{max(values, key=nan_first):.2g} of a position's probability"
        for (side, width, kept), values in masses.items()
    ]


def shortfalls(gates: list[Gate]) -> Iterator[Block]:
    for gate in gates:
        if gate.name == "cut_mass":
            yield Text(_NAN_IN_CUT if math.isnan(gate.value) else _MASS_IN_CUT.format(gate), "failed")


def details(records: list[RecordResult], verbose: bool) -> Iterator[Block]:
    """Of every record that was compared, or of the worst."""
    compared = [record for record in records if record.problem is None]
    for record in compared if verbose or not compared else [max(compared, key=_badness)]:
        yield from _top_tokens(record.index, record.top_tokens) if record.top_tokens else ()
        yield from _gaps(record.index, record.gaps) if record.gaps else ()


def _badness(record: RecordResult) -> tuple[bool, float]:
    kl = record.max_kl or 0.0
    return not record.passed, math.inf if math.isnan(kl) else kl


def _record_row(record: RecordResult) -> Row:
    figures = [""] * len(_FIGURES)
    if record.positions:
        top = record.top_tokens
        kl = f"{record.mean_kl:.2e}", f"{record.max_kl:.2e}"
        overlap = f"{top.overlap_count}/{len(top.golden)}" if top else ""
        figures = [str(record.positions), *kl, str(record.worst_position), overlap]
    cells = [str(record.index), printable(record.prompt, 24), *figures, _MARKS[record.status]]
    return Row(cells, "" if record.passed else record.status, record.problem or "")


def _top_tokens(index: int, top: TopTokenOverlap) -> Iterator[Block]:
    def cells(token: TopToken) -> list[str]:
        logit = f"{token.logit:.4f}" if abs(token.logit) < 1000 else f"{token.logit:.2e}"
        return [str(token.id), "" if token.text is None else printable(repr(token.text), 16), logit]

    shared = Column("" if top.golden[0].text is None else "token", keep="start"), Column("logit", True)
    columns = [Column("", True), Column("golden", True), *shared, Column("actual", True), *shared, Column()]
    pairs = enumerate(zip(top.golden, top.actual, strict=True), 1)
    yield Heading(f"Record {index}: top tokens at position {top.position}, the last compared")
    yield Table(columns, [Row([str(n), *cells(e), *cells(a), "*" * (e.id != a.id)]) for n, (e, a) in pairs])
    overlap = f"overlap {top.overlap_count}/{len(top.golden)}, Jaccard {top.jaccard_similarity:.2f}"
    yield Text(f"{overlap}, rank agreement {top.rank_agreement_percentage:.0f}%", depth=1)


def _gaps(index: int, gaps: LogitGaps) -> Iterator[Block]:
    if gaps.largest_absolute.size == 0:
        yield Heading(f"Record {index}: the logits are equal")
        return
    yield Heading(f"Record {index}: largest gaps between raw logits")
    for name, gap in (("absolute ", gaps.largest_absolute), ("relative ", gaps.largest_relative)):
        place = f"position {gap.position}, id {gap.token_id}"
        values = f"golden {gap.golden:.5g}, actual {gap.actual:.5g}"
        yield Text(f"{gap.size:.3g} at {place}: {values}", label=name, depth=1)
    if gaps.outside_tolerance:
        yield Text(f"{counted(gaps.outside_tolerance, 'logit')} outside atol + rtol * |golden|", depth=1)
