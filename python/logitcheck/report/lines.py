"""Blocks as lines of plain text."""

import os
import textwrap
from collections.abc import Iterable, Iterator

from rich.cells import cell_len, set_cell_size

from logitcheck.report.blocks import (
    Block,
    Code,
    Column,
    Fields,
    Heading,
    Role,
    Row,
    Table,
    Text,
    Token,
    Tokens,
)
from logitcheck.report.text import number, printable

_WIDTH = 76  # 80 columns behind pytest's "E   " margin
_BAR_WIDTH = 20
_NARROWEST_COLUMN = 12

_Lines = Iterator[tuple[str, Role]]


def as_text(blocks: Iterable[Block]) -> str:
    return "\n".join(line for line, _ in lines(blocks))


def lines(blocks: Iterable[Block], width: int = _WIDTH) -> _Lines:
    for index, block in enumerate(block for block in blocks if not isinstance(block, Fields)):
        match block:
            case Heading(title, role):
                if index:
                    yield "", ""
                yield from _wrapped(Text(title, role), width)
            case Text():
                yield from _wrapped(block, width)
            case Table():
                yield from _table(block, width)
            case Code():
                for file, line, text in block.lines:
                    place = f"{os.path.basename(file)}:{line}"
                    yield from _wrapped(Text(f"{place}: {printable(text, 160)}", depth=1), width)
            case Tokens(_, tokens) if tokens:
                yield from _table(token_table(tokens), width)


def token_table(tokens: Iterable[Token]) -> Table:
    numbers = [Column(title, is_number=True) for title in ("token", "expected", "actual", "gap")]
    return Table([*numbers, Column(keep="start")], [*map(_token, tokens)], 2)


def _wrapped(block: Text, width: int) -> _Lines:
    text, first = printable(block.text), "  " * block.depth + block.label
    for line in textwrap.wrap(
        text,
        max(width - (cell_len(text) - len(text)), width // 2),  # textwrap counts a wide character as one
        initial_indent=first,
        subsequent_indent=" " * (len(first) + (0 if block.label else 2)),
        break_long_words=False,
        break_on_hyphens=False,
    ):
        yield line, block.role


def _table(table: Table, width: int) -> _Lines:
    titles = [column.title for column in table.columns]
    rows = [Row(titles), *table.rows] if any(titles) else table.rows
    texts = [
        [
            printable(cell) if isinstance(cell, str) else "#" * round(1 + cell * (_BAR_WIDTH - 1))
            for cell in cells
        ]
        for cells, _, _ in rows
    ]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
    flexible = [index for index, column in enumerate(table.columns) if column.keep != "all" and widths]
    for left, index in zip(range(len(flexible), 0, -1), flexible, strict=True):
        excess = max(2 * table.depth + sum(widths) + 2 * (len(widths) - 1) - width, 0)
        widths[index] = max(widths[index] - excess // left, min(widths[index], _NARROWEST_COLUMN))
    for row, cells in zip(rows, texts, strict=True):
        yield ("  " * table.depth + "  ".join(map(_fitted, cells, table.columns, widths))).rstrip(), row.role
        yield from _wrapped(Text(row.remark, row.role, depth=table.depth + 4), width)


def _fitted(text: str, column: Column, width: int) -> str:
    if cell_len(text) > width:
        order = -1 if column.keep == "end" else 1
        return (set_cell_size(text[::order], width - 3) + "...")[::order]
    padding = " " * (width - cell_len(text))
    return padding + text if column.is_number else text + padding


def _token(token: Token) -> Row:
    def logprob(value: float, side: str = "gap") -> str:
        digits = f"{value:.4f}" if 1e-3 <= abs(value) < 100 else number(value)
        return f"<={digits}" if token.at_most == side else digits

    gap = "" if token.at_most else logprob(token.actual - token.expected)
    text = "" if token.text is None else f'"{printable(token.text, 22)}"'
    logprobs = logprob(token.expected, "expected"), logprob(token.actual, "actual")
    return Row([str(token.id), *logprobs, gap, text])
