"""The order of a page: the verdict and its causes, the faulty code, warnings, figures, and then the rest."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from logitcheck.report.blocks import (
    STATUSES,
    Block,
    Boxes,
    Code,
    Fields,
    Heading,
    Role,
    Series,
    Status,
    Table,
    Text,
    Tokens,
)
from logitcheck.report.lines import token_table

# So that a verbose report of any length still makes a small page.
_MOST_BLOCKS, _MOST_ROWS = 400, 2000


class Report(NamedTuple):
    """All that a page is made from. `causes` has each cause's kind and message."""

    headline: str
    status: Status
    causes: Sequence[tuple[str, str]]
    hints: Sequence[str]
    unseen: Sequence[str]
    figures: Sequence[Block]
    blocks: Sequence[Block]


@dataclass
class Section:
    title: str = ""
    role: Role = ""
    blocks: list[Block] = field(default_factory=list)

    @property
    def roles(self) -> set[Role]:
        return {block.role for block in self.blocks if isinstance(block, Text)}

    @property
    def has_bars(self) -> bool:
        """Bars are how text draws what the page has a chart for."""
        rows = (row for block in self.blocks if isinstance(block, Table) for row in block.rows)
        return any(not isinstance(cell, str) for row in rows for cell in row.cells)


class Outline(NamedTuple):
    verdict: list[Section]
    code: list[Section]
    warnings: list[Section]
    rest: list[Section]


def outline(report: Report) -> Outline:
    found = Outline([], [], [], [])
    said = (*(message for _, message in report.causes), *report.hints, *report.unseen)
    sections = _sections(report.blocks)
    titles = {report.headline.lower(), *(section.title.lower() for section in sections)}
    drawn = {figure.title for figure in report.figures if isinstance(figure, Boxes)}
    for section in sections:
        if section.title in drawn:
            continue
        if any(isinstance(block, Code) for block in section.blocks):
            place = found.code
        elif section.role == "failed" or (not section.title and section.roles.intersection(STATUSES)):
            place = found.verdict
        else:
            place = found.warnings if "warning" in {section.role, *section.roles} else found.rest
        section.blocks = [
            block
            for block in section.blocks
            if not (isinstance(block, Text) and (block.text.lower() in titles or block.text.endswith(said)))
        ]
        if section.blocks or section.title:
            place.append(section)
    _shorten(found.rest)
    return found


def _sections(blocks: Iterable[Block]) -> list[Section]:
    sections = [Section()]
    for block in blocks:
        if isinstance(block, Heading):
            sections.append(Section(*block))
        elif isinstance(block, Tokens):
            sections[-1].blocks += [token_table(block.tokens)] if block.tokens else []
        elif not isinstance(block, Fields | Series):
            sections[-1].blocks.append(block)
    return sections


def _shorten(sections: list[Section]) -> None:
    blocks, rows = _MOST_BLOCKS, _MOST_ROWS
    for count, section in enumerate(sections, 1):
        for index, block in enumerate(section.blocks):
            blocks -= 1
            if isinstance(block, Table):
                section.blocks[index] = block._replace(rows=block.rows[:rows])
                rows -= len(block.rows)
            if min(blocks, rows) < 0:
                section.blocks[index + 1 :] = [Text("The page ends here; the text report goes on.", "aside")]
                del sections[count:]
                return
