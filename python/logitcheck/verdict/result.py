"""The base of every verdict."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from logitcheck.report.blocks import Block, Column, Fields, Heading, Status, Table, Text, Verbosity, section
from logitcheck.report.lines import as_text
from logitcheck.report.page.outline import Report
from logitcheck.report.strict_json import as_dict
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import Limits

_GATE_COLUMNS = (Column(), Column(), Column(is_number=True), Column(), Column(), Column(is_number=True))
_SHARED_FIELDS = (
    *("passed", "status", "unseen", "resolution"),
    *("gates", "coverage", "causes", "warnings", "hints"),
)


class Result(ABC):
    """What a check found. Every check returns one of its subclasses.

    A result is true only if it passed, so `assert result` works. `str(result)` is the report.

    Attributes:
        gates: The measured values, each with its limit. One that is past its limit fails the result.
        causes: Explanations that were tried on the data and held, likeliest first. There may be none.
        hints: Guesses that fit the data and were not proven.
        resolution: Sentences that say how small a difference could have shown, and what the models did not
            offer.
        warnings: Remarks on the call or its inputs. None of them puts the verdict in doubt.
    """

    gates: Sequence[Gate]
    causes: Sequence[Cause]
    hints: Sequence[str]
    resolution: Sequence[str] = ()
    warnings: Sequence[str]
    gaps: Sequence[str] = ()  # this result's own share of `unseen`
    given: Limits = Limits()  # by the caller

    @property
    @abstractmethod
    def coverage(self) -> Coverage:
        """How much was compared."""

    @property
    def parts(self) -> Sequence["Result"]:
        """The results that this one is made of. If one of them does not pass, nor does this."""
        return ()

    @property
    def failures(self) -> list[Gate]:
        """The gates that failed. Comparing nothing, or applying no limit, also counts as one."""
        of_parts = [gate for part in self.parts for gate in part.failures]
        gates = [*self.gates, *of_parts, *self.coverage.shortfalls(self.given)]
        return list({(gate.name, gate.where): gate for gate in gates if not gate.passed}.values())

    @property
    def unseen(self) -> list[str]:
        """What was asked about and not seen, each with the argument that would show it or leave it out."""
        of_parts = [gap for part in self.parts for gap in part.unseen]
        return list(dict.fromkeys([*self.gaps, *of_parts, *self.coverage.gaps(self.given)]))

    @property
    def status(self) -> Status:
        """The verdict: "passed", "failed" or "incomplete".

        It is "failed" if a difference was shown. Otherwise it is "incomplete" if anything is `unseen`.
        """
        return "failed" if self.failures else "incomplete" if self.unseen else "passed"

    @property
    def passed(self) -> bool:
        """True only if `status` is "passed"."""
        return self.status == "passed"

    @property
    def limits(self) -> Limits:
        """The limits that were applied, by gate. Any check takes them back as `limits=`."""
        return Limits.applied({gate.name: gate.limit for gate in self.gates})

    @property
    def tightest(self) -> Gate:
        """The gate that came nearest to its limit, or went furthest past it."""
        return max(self.failures or self.gates, key=lambda gate: gate.usage)

    @property
    def headline(self) -> str:
        """The verdict on one line."""
        if self.status == "incomplete":
            return f"INCOMPLETE: {self.unseen[0].split('. ')[0].removesuffix('.')}"
        return f"{self.status.upper()}: {self.tightest.sentence()}"

    @abstractmethod
    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        """The report, for any renderer."""

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON, without its per-token tensors. NaN and infinities become strings."""
        shared = {name: getattr(self, name) for name in _SHARED_FIELDS}
        return as_dict([Fields(shared), *self.blocks("minimal")])

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as one HTML page that needs no network.

        Args:
            path: A file to write the page to.

        Returns:
            The page's markup.

        Examples:
            >>> logits = torch.linspace(0, 9, 600).view(6, 100)
            >>> result = lc.compare(2 * logits, logits, input_ids=range(6), decode=lambda id: f" w{id}")
            >>> "The text, shaded by KL" in result.to_html()
            True
        """
        from logitcheck.report.page.render import page, write_page

        markup = page(self.as_report())
        if path is not None:
            write_page(markup, path)
        return markup

    def figures(self) -> list[Block]:
        """The charts and shaded text, which only the HTML page shows."""
        return [figure for part in self.parts for figure in part.figures()]

    def as_report(self, blocks: Sequence[Block] | None = None) -> Report:
        """All that a page is made from, with `blocks` in place of the usual ones."""
        causes = [(cause.kind, cause.message) for cause in self.causes]
        unseen, blocks = [] if self.failures else self.unseen, blocks or self.blocks()
        return Report(self.headline, self.status, causes, self.hints, unseen, self.figures(), blocks)

    def _repr_html_(self) -> str:
        from logitcheck.report.page.render import notebook_view

        return notebook_view(self.as_report())

    def __bool__(self) -> bool:
        """`assert check(...)` means what it says."""
        return self.passed

    def __str__(self) -> str:
        return as_text(self.blocks())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.headline}>"

    def _verdict_blocks(self) -> list[Block]:
        unseen = [Text(f"Not seen: {gap}", depth=1) for gap in self.unseen if not self.failures]
        return [Heading(), Text(self.headline, self.status), *unseen]

    def _cause_blocks(self) -> list[Block]:
        causes = [
            Text(f"{'Also' if index else 'Likely cause'} ({cause.kind}): {cause.message}", "cause")
            for index, cause in enumerate(self.causes)
        ]
        return section([*causes, *map(Text, self.hints)])

    def _gate_blocks(self, title: str = "Limits") -> list[Block]:
        gates = {(gate.name, gate.where): gate for gate in (*self.gates, *self.failures)}
        return section([Table(_GATE_COLUMNS, [gate.row() for gate in gates.values()])], title)

    def _warning_blocks(self) -> list[Block]:
        limits = section((Text(line, depth=1) for line in self.resolution if not self.failures), "Resolution")
        return [*limits, *section(Text(f"Warning: {warning}", "warning") for warning in self.warnings)]
