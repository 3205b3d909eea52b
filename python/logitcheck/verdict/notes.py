"""What the stages of a check have to say, about one part or about the whole."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Note(NamedTuple):
    category: str
    message: str


@dataclass
class Notes:
    errors: list[Note] = field(default_factory=list)  # a difference was shown
    gaps: list[Note] = field(default_factory=list)  # something was not seen
    resolutions: list[Note] = field(default_factory=list)  # what the limits let through
    warnings: list[Note] = field(default_factory=list)  # about the call; the verdict stands
    infos: list[Note] = field(default_factory=list)

    @property
    def reservations(self) -> list[Note]:
        """The notes that a reader should see even if nothing failed."""
        return [*self.gaps, *self.resolutions, *self.warnings]

    def error(self, category: str, message: str) -> None:
        self.errors.append(Note(category, message))

    def gap(self, category: str, message: str) -> None:
        self.gaps.append(Note(category, message))

    def resolution(self, category: str, message: str) -> None:
        self.resolutions.append(Note(category, message))

    def warn(self, category: str, message: str) -> None:
        self.warnings.append(Note(category, message))

    def info(self, category: str, message: str) -> None:
        self.infos.append(Note(category, message))

    def extend(self, other: "Notes") -> None:
        for kind, notes in vars(other).items():
            getattr(self, kind).extend(notes)

    def to_fields(self) -> dict[str, list[dict[str, str]]]:
        return {
            kind: [{"kind": kind.removesuffix("s"), **note._asdict()} for note in dict.fromkeys(notes)]
            for kind, notes in vars(self).items()
        }
