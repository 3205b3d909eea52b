"""The few kinds of block that a report is made of. Their strings are plain text, and may be users'."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

Status = Literal["passed", "failed", "incomplete"]
Role = Literal["", "cause", "warning", "aside"] | Status
Verbosity = Literal["minimal", "normal", "verbose"]

STATUSES = get_args(Status)


class Heading(NamedTuple):
    """Starts a section, which need not have a title."""

    title: str = ""
    role: Role = ""


class Text(NamedTuple):
    """A paragraph, which hangs under its label."""

    text: str
    role: Role = ""
    label: str = ""
    depth: int = 0


class Column(NamedTuple):
    title: str = ""
    is_number: bool = False
    keep: Literal["all", "start", "end"] = "all"  # of a cell that does not fit


class Row(NamedTuple):
    cells: Sequence[str | float]  # a float is a bar, from 0 to 1
    role: Role = ""
    remark: str = ""


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Row]
    depth: int = 1


class Code(NamedTuple):
    """Lines of a user's code, likeliest first: the file, number and text of each."""

    lines: Sequence[tuple[str, int, str]]


class Box(NamedTuple):
    name: str
    status: Status | None = None  # None where nothing is known of it alone
    remarks: Sequence[str] = ()


class Boxes(NamedTuple):
    """A check's parts side by side, such as a step's phases. It stands for a section of the same title."""

    title: str
    caption: str
    boxes: Sequence[Box]


class Series(NamedTuple):
    """A measure of error at each position of some sequences, which lie end to end in NumPy arrays."""

    name: str
    values: Any
    counted: Any
    lengths: list[int]
    floor: Any | None  # the same measure for the baseline
    limits: Mapping[str, float]  # on its "max", "p99" or "mean"


@dataclass(frozen=True)
class Token:
    """Both sides' logprobs for one id. `at_most` names a side whose value is only an upper bound."""

    id: int
    text: str | None
    expected: float
    actual: float
    at_most: str | None


class Tokens(NamedTuple):
    """Both sides' likeliest tokens at one place."""

    place: str
    tokens: Sequence[Token]


class Interval(NamedTuple):
    name: str
    mean: float
    low: float
    high: float
    p99: float
    ties_next: bool
    remark: str


class Intervals(NamedTuple):
    """A measure of error for several candidates, for a picture. A table has the same for text."""

    name: str
    rows: Sequence[Interval]


class Word(NamedTuple):
    """One token of a text, with the error at its position and both sides' likeliest tokens there."""

    position: int
    id: int
    text: str | None
    error: float | None = None  # None where nothing was compared
    tokens: Sequence[Token] = ()
    changes_top: bool = False


class Passage(NamedTuple):
    """A sequence, of which `words` may be only the worst stretches."""

    title: str
    summary: str
    positions: range
    words: Sequence[Word]


class Passages(NamedTuple):
    """Texts to be shaded by a measure of error, worst first, out of so many `sequences` and `tokens`."""

    name: str
    caption: str
    passages: Sequence[Passage]
    sequences: int
    tokens: int
    limit: float | None  # on one token
    level: float | None  # errors up to this are harmless, and are shaded palely


class ChartPoint(NamedTuple):
    label: str
    x: float
    value: float
    mean: float | None = None
    floor: float | None = None
    limit: float | None = None
    role: Role = ""
    remark: str = ""


class Chart(NamedTuple):
    """A measure of error along an axis, for a page. `names` says what each field of a point is called."""

    title: str
    axis: str
    names: Mapping[str, str]
    points: Sequence[ChartPoint]
    limits: Mapping[str, float]  # that hold all along the axis
    marked: ChartPoint | None = None


class Fields(NamedTuple):
    """Named values for programs. The JSON is made of these, and people are not shown them."""

    values: Mapping[str, Any]


Block = Heading | Text | Table | Code | Series | Tokens | Intervals | Boxes | Passages | Chart | Fields


def section(blocks: Iterable[Block], title: str = "", role: Role = "") -> list[Block]:
    """The blocks under a heading, or nothing if there are none."""
    blocks = list(blocks)
    return [Heading(title, role), *blocks] if blocks else []
