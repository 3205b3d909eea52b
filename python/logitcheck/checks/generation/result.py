"""What a check of a server's generation found."""

from dataclasses import asdict, dataclass

from logitcheck.logits.result import Comparison
from logitcheck.report.blocks import Block, Column, Fields, Row, Table, Text, Verbosity, section
from logitcheck.report.text import counted, number, printable
from logitcheck.verdict.coverage import Coverage
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.result import Result

_LISTED = 10
_COLUMNS = (
    *(Column(title, is_number=True) for title in ("prompt", "position")),
    *(Column(title, keep="start") for title in ("server", "reference")),
    Column("gap", is_number=True),
    Column(),
)


@dataclass(frozen=True)
class Divergence:
    """A position after which the reference would have written another token than the server did."""

    prompt: int
    position: int
    token: int
    expected_token: int
    text: str | None
    expected_text: str | None
    gap: float  # between the reference's logprobs of the two
    is_overruled: bool  # the server's own logprobs prefer the reference's token too


@dataclass(eq=False, repr=False)
class GenerationResult(Result):
    """`comparison` judges the logprobs of the `generated` tokens. Of the `divergences`, where the
    reference would have chosen another token, some are `near_ties` and the others `errors`.
    """

    comparison: Comparison
    divergences: list[Divergence]
    tie_margin: float
    generated: list[list[int]]
    gaps: list[str]

    def __post_init__(self) -> None:
        found, errors = self.comparison, self.errors
        place = f"prompt {errors[0].prompt}, position {errors[0].position}" if errors else None
        self.given = found.given
        self.gates = [*found.gates, Gate("wrong_tokens", len(errors), 0, place)]
        self.causes, self.hints, self.warnings = list(found.causes), found.hints, list(found.warnings)
        if overruled := sum(error.is_overruled for error in errors):
            message = (
                f"for {overruled} of {counted(len(errors), 'wrong token')} the server's own logprobs "
                "prefer the reference's token, so it does not decode greedily: look for a penalty, a bias "
                "or a temperature."
            )
            self.causes.append(
                Cause("sampler", message, {"overruled": overruled, "wrong_tokens": len(errors)})
            )
        margin = f"A wrong token shows if the reference puts it over {number(self.tie_margin)} below its own."
        self.resolution = [*found.resolution, margin]

    @property
    def near_ties(self) -> list[Divergence]:
        return [found for found in self.divergences if self._is_tie(found)]

    @property
    def errors(self) -> list[Divergence]:
        return [found for found in self.divergences if not self._is_tie(found)]

    @property
    def coverage(self) -> Coverage:
        return self.comparison.coverage

    @property
    def parts(self) -> list[Result]:
        return [self.comparison]

    @property
    def limits(self) -> Limits:
        return self.comparison.limits

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        ordered = [*self.errors, *self.near_ties]
        listed = ordered if verbosity == "verbose" else ordered[:_LISTED]
        summary = (
            f"Of {counted(sum(map(len, self.generated)), 'generated token')}, the reference would have "
            f"chosen {len(ordered)} otherwise: {counted(len(self.near_ties), 'near tie')} (a gap of up to "
            f"{number(self.tie_margin)}) and {counted(len(self.errors), 'error')}."
        )
        table = [Table(_COLUMNS, [*map(self._row, listed)])] if listed else []
        more = [Text(f"and {len(ordered) - len(listed)} more", "aside", depth=2)] * (listed != ordered)
        divergences = [asdict(found) | {"is_near_tie": self._is_tie(found)} for found in self.divergences]
        return [
            *self._verdict_blocks(),
            *self._cause_blocks(),
            *section([Text(summary), *table, *more]),
            *self._gate_blocks(self.comparison.limits_title),
            *self.comparison.detail_blocks(verbosity),
            *self._warning_blocks(),
            Fields({"divergences": divergences, "tie_margin": self.tie_margin, "generated": self.generated}),
            Fields({"comparison": self.comparison}),
        ]

    def _is_tie(self, found: Divergence) -> bool:
        return found.gap <= self.tie_margin

    def _row(self, found: Divergence) -> Row:
        tokens = [
            f"{token}" if text is None else f'{token} "{printable(text, 14)}"'
            for token, text in ((found.token, found.text), (found.expected_token, found.expected_text))
        ]
        cells = [str(found.prompt), str(found.position), *tokens, number(found.gap)]
        return Row([*cells, "near tie"]) if self._is_tie(found) else Row([*cells, "ERROR"], "failed")
