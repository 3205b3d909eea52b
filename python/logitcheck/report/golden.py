"""The report of a golden check, as plain text of at most 80 columns."""

import math
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size

from logitcheck.report.text import counted, printable, wrapped

if TYPE_CHECKING:
    from logitcheck.harness.golden_result import GoldenResult, LogitGaps, RecordResult, TopToken, TopTokens

_PROMPT_WIDTH = 24
_TOKEN_WIDTH = 16
_RECORDS_LISTED = 20


def golden_report(result: "GoldenResult", *, verbose: bool = False) -> str:
    compared = [record for record in result.records if record.problem is None]
    detailed = compared if verbose or not compared else [max(compared, key=_badness)]
    comparison = result.comparison
    sections = [
        _record_table(result.records, verbose),
        "\n".join(wrapped(note, "Note: ") for note in [*_cut_notes(compared), *result.notes]),
        *map(_details, detailed),
        # A pass of the remaining records must not read as a pass of the file.
        "" if comparison is None or comparison.passed != result.passed else str(comparison),
        verdict(result),
    ]
    return "\n\n".join(filter(None, sections))


def _badness(record: "RecordResult") -> tuple[bool, float]:
    kl = record.max_kl or 0.0
    return not record.passed, math.inf if math.isnan(kl) else kl


def verdict(result: "GoldenResult") -> str:
    total = counted(len(result.records), "record")
    if result.passed:
        return f"PASSED: {total} checked"
    unmatched = sum(record.problem is not None for record in result.records)
    beyond = sum(not record.passed for record in result.records) - unmatched
    parts = [
        f"{beyond} beyond the limits" if beyond else "",
        f"{unmatched} not comparable" if unmatched else "",
    ]
    return f"FAILED: of {total}, {' and '.join(filter(None, parts))}"


def _cell(text: str, width: int) -> str:
    shown = printable(text, 4 * width)
    return (
        set_cell_size(shown, width) if cell_len(shown) <= width else set_cell_size(shown, width - 3) + "..."
    )


def _record_table(records: list["RecordResult"], verbose: bool) -> str:
    failures_first = sorted(records, key=lambda record: record.passed)
    listed = records if verbose else sorted(failures_first[:_RECORDS_LISTED], key=lambda record: record.index)
    lines = [f"record  {'prompt':<{_PROMPT_WIDTH}}  tokens   mean KL    max KL     at  top-k"]
    for record in listed:
        start = f"{record.index:>6}  {_cell(record.prompt, _PROMPT_WIDTH)}"
        if record.top_tokens is None:
            lines += [f"{start}{'FAIL':>48}", wrapped(record.problem or "", " " * 8)]
            continue
        overlap = f"{record.top_tokens.overlap_count}/{len(record.top_tokens.golden)}"
        lines.append(
            f"{start}{record.positions:>8}{record.mean_kl:>10.2e}{record.max_kl:>10.2e}"
            f"{record.worst_position:>7}{overlap:>7}  {'PASS' if record.passed else 'FAIL'}"
        )
    if len(listed) < len(records):
        lines.append(f"        and {len(records) - len(listed):,} more; --verbose lists them")
    return "\n".join(lines)


def _cut_notes(records: list["RecordResult"]) -> list[str]:
    masses: dict[tuple[str, int, int], list[float]] = {}
    for cut in filter(None, (record.cut for record in records)):
        masses.setdefault((cut.side, cut.width, cut.kept), []).append(cut.largest_mass)
    return [
        f"{side} was cut from {width:,} columns to {kept:,}; the rest held up to "
        f"{max(values, key=lambda mass: (math.isnan(mass), mass)):.2g} of a position's probability"
        for (side, width, kept), values in masses.items()
    ]


def _details(record: "RecordResult") -> str:
    lines = _top_token_table(record.index, record.top_tokens) if record.top_tokens else []
    return "\n".join([*lines, *(_gap_lines(record.index, record.gaps) if record.gaps else [])])


def _top_token_table(index: int, top: "TopTokens") -> list[str]:
    has_text = top.golden[0].text is not None

    def columns(token_id: object, text: str, logit: str) -> str:
        return f"{token_id:>9}{'  ' + _cell(text, _TOKEN_WIDTH) if has_text else ''}{logit:>10}"

    def side(token: "TopToken") -> str:
        logit = f"{token.logit:.4f}" if abs(token.logit) < 1000 else f"{token.logit:.2e}"
        return columns(token.id, repr(token.text), logit)

    pairs = enumerate(zip(top.golden, top.actual, strict=True), 1)
    return [
        f"Record {index}: top tokens at position {top.position}, the last compared",
        f"    {columns('golden', 'token', 'logit')} {columns('actual', 'token', 'logit')}",
        *(
            f"{rank:>4}{side(theirs)} {side(ours)}{'' if theirs.id == ours.id else '*'}"
            for rank, (theirs, ours) in pairs
        ),
        f"  overlap {top.overlap_count}/{len(top.golden)}, Jaccard {top.jaccard_similarity:.2f}, "
        f"rank agreement {top.rank_agreement_percentage:.0f}%",
    ]


def _gap_lines(index: int, gaps: "LogitGaps") -> list[str]:
    if gaps.largest_absolute.size == 0:
        return ["", f"Record {index}: the logits are equal"]
    lines = ["", f"Record {index}: largest gaps between raw logits"]
    lines += [
        wrapped(
            f"{gap.size:.3g} at position {gap.position}, id {gap.token_id}: "
            f"golden {gap.golden:.5g}, actual {gap.actual:.5g}",
            f"  {name} ",
        )
        for name, gap in (("absolute", gaps.largest_absolute), ("relative", gaps.largest_relative))
    ]
    if gaps.outside_tolerance:
        lines.append(f"  {counted(gaps.outside_tolerance, 'logit')} outside atol + rtol * |golden|")
    return lines
