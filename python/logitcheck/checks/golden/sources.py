"""Where a golden check gets the other sides' records: from a file, an implementation or a server."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import torch

from logitcheck.errors import InputError, prefixed
from logitcheck.formats.golden import read_golden
from logitcheck.formats.golden_record import GoldenRecord, one_sequence, shared_positions
from logitcheck.runners.models.calling import call_for_logits
from logitcheck.runners.models.scoring import Scorer, score_positions
from logitcheck.runners.servers.server import Server

Path = str | os.PathLike[str]
Source = Callable[[int, GoldenRecord | None], GoldenRecord | None]


@dataclass
class Sources:
    golden: Path
    reading: dict[str, Any]  # for `read_golden`
    token_size: int | None
    top_k: int
    progress: Callable[[int, int], None] | None
    cleanup: ExitStack = field(default_factory=ExitStack)

    def read(self, path: Path, as_candidate: bool = False) -> Iterator[GoldenRecord]:
        return self.cleanup.enter_context(
            closing(read_golden(path, as_candidate=as_candidate, **self.reading))
        )

    def open(self, given: Path | Scorer, role: str) -> Source:
        """A file gives its next record, and anything else is run on the golden one's tokens."""
        if isinstance(given, str | os.PathLike):
            stored = self.read(given, as_candidate=True)
            return lambda *_: next(stored, None)

        def run(index: int, reference: GoldenRecord | None) -> GoldenRecord | None:
            with prefixed(f"{self.golden}: record {index}: {role}"):
                return reference and self._run(given, reference)

        return run

    def _run(self, scorer: Scorer, reference: GoldenRecord) -> GoldenRecord:
        if (tokens := reference.tokens) is None:
            raise InputError("the record has no token ids to run it on")
        if not isinstance(scorer, Server):
            logits = call_for_logits(scorer, tokens)
            checked = one_sequence(logits, len(tokens))
            return GoldenRecord(reference.prompt, tokens, checked, logits.dtype == torch.float64)
        wanted = shared_positions(reference.positions, range(self.token_size or len(tokens)))
        if not (positions := shared_positions(wanted, range(len(tokens) - 1))):
            raise InputError("a server cannot score a sequence's last position, and no other one counts here")
        top = score_positions(scorer, tokens, positions, self.top_k, self.progress)
        return GoldenRecord(reference.prompt, tokens, top, first=positions.start)
