"""Listing a dump directory from its file names alone."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from logitcheck.checks.dumps.read.names import UNRECORDED_TAG
from logitcheck.errors import InputError, reason
from logitcheck.report.text import counted, some_of
from logitcheck.verdict.notes import Notes

SEPARATOR = "___"
_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class DumpFile:
    """One value from one rank."""

    path: Path
    filename: str
    step: int
    rank: int
    dump_index: int
    tags: dict[str, str | int]
    """Every tag but `dump_index`, and `duplicate_index`, which numbers files whose other tags agree."""

    @property
    def name(self) -> str:
        return str(self.tags["name"])

    @property
    def duplicate_index(self) -> int:
        return int(self.tags["duplicate_index"])


@dataclass(frozen=True)
class DumpDirectory:
    path: Path
    files: list[DumpFile]  # ordered by rank, then by `dump_index`
    unrecorded: list[DumpFile]

    @property
    def steps(self) -> set[int]:
        return {file.step for file in self.files}

    @property
    def ranks(self) -> set[int]:
        return {file.rank for file in self.files}

    @property
    def tag_names(self) -> list[str]:
        return list(dict.fromkeys(tag for file in self.files for tag in file.tags))


def grouped(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    """Groups in the order of their first items."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def parse_tags(filename: str) -> dict[str, str]:
    pieces = (piece.partition("=") for piece in filename.removesuffix(".pt").split(SEPARATOR))
    return {key: value for key, equals, value in pieces if equals}


def index_directory(path: str | os.PathLike[str], notes: Notes) -> DumpDirectory:
    """The dump files in `path`, or in its one subdirectory that has some."""
    try:
        root, filenames = _find_dumps(Path(path))
    except OSError as error:
        raise InputError(f"{error.filename or path}: {reason(error)}") from error
    parsed = {filename: _parse_file(root, filename) for filename in sorted(filenames)}
    files = sorted(filter(None, parsed.values()), key=lambda file: (file.rank, file.dump_index))
    if not files:
        raise InputError(
            f"{root}: no file is named like a dump (step=0___rank=0___dump_index=1___name=hidden.pt)"
        )
    if strays := [filename for filename, file in parsed.items() if file is None]:
        notes.warn(
            "stray_files", f"{root}: ignored {counted(len(strays), 'file')} without tags: {some_of(strays)}"
        )
    seen: Counter[frozenset[tuple[str, str | int]]] = Counter()
    for file in files:
        identity = frozenset(file.tags.items())
        file.tags["duplicate_index"] = seen[identity]
        seen[identity] += 1
    _mention_gaps(root, files, notes)
    kinds = grouped(files, lambda file: UNRECORDED_TAG in file.tags)
    return DumpDirectory(root, kinds.get(False, []), kinds.get(True, []))


def _find_dumps(path: Path) -> tuple[Path, list[str]]:
    if filenames := list(_list_files(path)):
        return path, filenames
    children = {child: list(_list_files(child)) for child in sorted(path.iterdir()) if child.is_dir()}
    found = [child for child, filenames in children.items() if filenames]
    if not found:
        raise InputError(f"{path}: no .pt files here or one level down")
    if len(found) > 1:
        names = some_of([child.name for child in found])
        raise InputError(f"{path}: several subdirectories hold dumps ({names}); name one of them")
    return found[0], children[found[0]]


def _list_files(directory: Path) -> Iterator[str]:
    for entry in os.scandir(directory):
        if not entry.is_dir():
            if entry.name.endswith(".pt") and not entry.name.startswith("."):
                yield entry.name
        elif {"dump_index", "name"} <= parse_tags(entry.name).keys():
            # A slash in a name or tag made SGLang's dumper split one file name over directories.
            yield from (file.relative_to(directory).as_posix() for file in Path(entry).rglob("*.pt"))


def _parse_file(root: Path, filename: str) -> DumpFile | None:
    tags = parse_tags(filename)
    try:
        step, rank, dump_index = (int(tags.pop(key, 0)) for key in ("step", "rank", "dump_index"))
    except ValueError:
        return None
    if "name" not in tags:
        return None
    return DumpFile(root / filename, filename, step, rank, dump_index, {"step": step, "rank": rank, **tags})


def _mention_gaps(root: Path, files: list[DumpFile], notes: Notes) -> None:
    """A value that the dumper could not write leaves no trace but a hole in its rank's numbering."""
    gaps = [
        f"rank {rank} dump_index {before + 1}" + (f" to {after - 1}" if after - before > 2 else "")
        for rank, own in grouped(files, lambda file: file.rank).items()
        for before, after in pairwise([0, *(file.dump_index for file in own)])
        if after - before > 1
    ]
    if gaps:
        notes.resolution(
            "missing_files",
            f"{root}: no file for {some_of(gaps, 3)}; they were deleted, or never written "
            "because the file name was too long",
        )
