"""What a check of a server's generation found."""

from dataclasses import asdict, dataclass, field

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
    is_overruled: bool  # the server's own logprobs prefer another token to the one that it wrote


@dataclass
class Observations:
    """What the check learns beside the logprobs: of tokenizers, the window, and the causes of a failure."""

    gates: list[Gate] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    resolution: list[str] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class GenerationResult(Result):
    """What `check_generation` found.

    Attributes:
        comparison: The server's logprobs against the reference's. It is None if the server takes only text
            and has another tokenizer, since nothing is generated then.
        divergences: Each place where the reference would have chosen another token, with its `prompt`,
            `position`, `token`, `expected_token`, and the `gap` between the reference's logprobs of the two.
        tie_margin: The widest gap that counts as a near tie, in nats.
        generated: The ids that the server generated after each prompt.
        observed: What was learnt beside the logprobs. It is also in `gates`, `causes` and `unseen`.
    """

    comparison: Comparison | None
    divergences: list[Divergence]
    tie_margin: float
    generated: list[list[int]]
    observed: Observations

    def __post_init__(self) -> None:
        seen, found, errors = self.observed, self.comparison, self.errors
        self.gates, self.causes, self.gaps = list(seen.gates), list(seen.causes), seen.gaps
        self.hints, self.warnings, self.resolution = list(seen.hints), list(seen.warnings), seen.resolution
        if found is None:
            return
        place = f"prompt {errors[0].prompt}, position {errors[0].position}" if errors else None
        self.given = found.given
        self.gates += [*found.gates, Gate("wrong_tokens", len(errors), 0, place)]
        self.causes += found.causes
        self.hints += [] if seen.causes else found.hints
        self.warnings += found.warnings
        if overruled := sum(error.is_overruled for error in errors):
            message = (
                f"for {overruled} of {counted(len(errors), 'wrong token')} the server's own logprobs "
                "prefer another token, so it does not decode greedily: look for a penalty, a bias "
                "or a temperature."
            )
            self.causes.append(
                Cause("sampler", message, {"overruled": overruled, "wrong_tokens": len(errors)})
            )
        margin = (
            f"A generated token counts as wrong if the reference puts it more than {number(self.tie_margin)} "
            "nats below its own choice."
        )
        self.resolution = [*found.resolution, margin, *self.resolution]

    @property
    def near_ties(self) -> list[Divergence]:
        """The divergences that rounding explains."""
        return [found for found in self.divergences if self._is_tie(found)]

    @property
    def errors(self) -> list[Divergence]:
        """The other divergences. Any of them fails the check."""
        return [found for found in self.divergences if not self._is_tie(found)]

    @property
    def coverage(self) -> Coverage:
        return Coverage(1, len(self.gates)) if self.comparison is None else self.comparison.coverage

    @property
    def parts(self) -> list[Result]:
        return [] if self.comparison is None else [self.comparison]

    @property
    def limits(self) -> Limits:
        return Limits() if self.comparison is None else self.comparison.limits

    def blocks(self, verbosity: Verbosity = "normal") -> list[Block]:
        if self.comparison is None:
            return [
                *self._verdict_blocks(),
                *self._cause_blocks(),
                *self._gate_blocks(),
                *self._warning_blocks(),
            ]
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
        """Rounding moves the server's logprobs, but cannot make it write against them."""
        return found.gap <= self.tie_margin and not found.is_overruled

    def _row(self, found: Divergence) -> Row:
        tokens = [
            f"{token}" if text is None else f'{token} "{printable(text, 14)}"'
            for token, text in ((found.token, found.text), (found.expected_token, found.expected_text))
        ]
        cells = [str(found.prompt), str(found.position), *tokens, number(found.gap)]
        return Row([*cells, "near tie"]) if self._is_tie(found) else Row([*cells, "ERROR"], "failed")
