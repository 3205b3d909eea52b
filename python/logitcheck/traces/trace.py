"""`Trace`: the calls of a model, with every tensor that crossed a boundary of its modules."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logitcheck.errors import InputError
from logitcheck.traces.facts import Facts
from logitcheck.traces.file import read_trace
from logitcheck.traces.operations import Sources
from logitcheck.traces.recording import Recording
from logitcheck.traces.step import RankStep

SUFFIX = ".safetensors"
_RANK_FILE = re.compile(r"rank(\d+)\.safetensors")


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What `logitcheck.trace` recorded. `check_model` and `check_step` take it in place of the model.

    Attributes:
        recordings: One for each call of the model, on each rank in turn.
        facts: What is known of the model without running it: its weights' shapes, its modules and its config.
        sources: The lines of code that ran, by file and function.
        remarks: Sentences on what was not recorded.
        steps: What each rank did to its weights and gradients, if those were kept.

    Examples:
        >>> reference = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
        >>> with lc.trace(reference, "run"):
        ...     output = reference(torch.randn(4, 8))
        >>> lc.Trace.load("run")
        <Trace of 1 call, with 3 tensors>
    """

    recordings: list[Recording]
    facts: Facts
    sources: Sources
    remarks: list[str]
    steps: Sequence[RankStep] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        """Open a folder or a file that `logitcheck.trace` wrote. No code in it is run.

        Args:
            path: The path that `logitcheck.trace` was given. A folder must hold the file of every rank.

        Raises:
            InputError: It is no trace, a rank's file is missing or damaged, or a later release wrote it.

        Examples:
            >>> with lc.trace(model := torch.nn.Linear(8, 8), "run"):
            ...     output = model(torch.randn(4, 8))
            >>> lc.check_model(lc.Trace.load("run"), model).passed
            True
        """
        path = Path(path)
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if not (files := rank_files(path) if path.is_dir() else {0: path}):
            raise InputError(f"{path}: this folder holds no trace")
        if missing := sorted(set(range(max(files))) - set(files)):
            raise InputError(f"{path}: the file of rank {missing[0]} is missing")
        return cls(*read_trace([files[rank] for rank in sorted(files)]))

    def __repr__(self) -> str:
        calls = len(self.recordings)
        tensors = len({entry.value for one in self.recordings for entry in one.entries.values()})
        return f"<Trace of {calls} call{'s' * (calls != 1)}, with {tensors} tensors>"


def is_trace(path: str) -> bool:
    """As opposed to a model's name or folder."""
    return bool(rank_files(Path(path))) if os.path.isdir(path) else path.endswith(SUFFIX)


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}{SUFFIX}"


def rank_files(folder: Path) -> dict[int, Path]:
    return {int(match[1]): file for file in folder.iterdir() if (match := _RANK_FILE.fullmatch(file.name))}
