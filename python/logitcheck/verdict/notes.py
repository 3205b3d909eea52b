"""What the stages of a check have to say, about one part or about the whole."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Note(NamedTuple):
    category: str
    message: str


@dataclass
class Notes:
    """Errors fail, warnings fail under `strict`, and infos never do."""

    errors: list[Note] = field(default_factory=list)
    warnings: list[Note] = field(default_factory=list)
    infos: list[Note] = field(default_factory=list)

    def error(self, category: str, message: str) -> None:
        self.errors.append(Note(category, message))

    def warn(self, category: str, message: str) -> None:
        self.warnings.append(Note(category, message))

    def info(self, category: str, message: str) -> None:
        self.infos.append(Note(category, message))

    def extend(self, other: "Notes") -> None:
        self.errors += other.errors
        self.warnings += other.warnings
        self.infos += other.infos

    def to_fields(self) -> dict[str, list[dict[str, str]]]:
        kinds = {"error": self.errors, "warning": self.warnings, "info": self.infos}
        return {
            f"{kind}s": [{"kind": kind, **note._asdict()} for note in dict.fromkeys(notes)]
            for kind, notes in kinds.items()
        }
