"""Where a golden check gets each side's records: from a file, an implementation or a server."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from logitcheck.errors import InputError, prefixed
from logitcheck.formats.golden import read_golden
from logitcheck.formats.golden_record import GoldenRecord, one_sequence, shared_positions
from logitcheck.memory import release_freed_memory
from logitcheck.runners.models.calling import call_for_logits
from logitcheck.runners.models.scoring import Scorer, bos_token, score_positions
from logitcheck.runners.servers.server import Server

Path = str | os.PathLike[str]
_Next = Callable[[int, GoldenRecord | None], GoldenRecord | None]  # from the golden's record to a side's


@dataclass
class Sources:
    golden: Path
    actual: Path | Scorer
    baseline: Path | Scorer | None
    tokenizer: Any
    bos_token_id: int | None
    token_size: int | None
    top_k: int
    progress: Callable[[int, int], None] | None
    # What reading has shown so far.
    longest: int = 0
    first_prompt: tuple[list[int], str] | None = None  # the first record with both tokens and text
    holds_both_sides: bool = False
    lacked_bos: bool = False  # a llama.cpp base file needed the BOS token, and nothing gave it

    @property
    def is_one_file(self) -> bool:
        """Whether the golden is compared with itself."""
        if not isinstance(self.actual, str | os.PathLike) or self.holds_both_sides:
            return False
        return os.path.samefile(self.golden, self.actual)

    def records(self) -> Generator[tuple[GoldenRecord | None, GoldenRecord | None, GoldenRecord | None]]:
        """The golden's, actual's and the baseline's, one of each at a time. A file that ended gives None."""
        with ExitStack() as cleanup:
            goldens = self._read(self.golden, cleanup)
            next_actual = self._open(self.actual, "the candidate", cleanup)
            next_baseline = (
                None if self.baseline is None else self._open(self.baseline, "the baseline", cleanup)
            )
            for index in count():
                golden = next(goldens, None)
                actual = next_actual(index, golden)
                if golden is None and actual is None:
                    return
                baseline = next_baseline(index, golden) if next_baseline else None
                if golden:
                    if next_baseline and not baseline:
                        raise InputError(f"{self.golden}: record {index}: the baseline lacks this record")
                    self._note(golden)
                yield golden, actual, baseline
                del golden, actual, baseline
                release_freed_memory()

    def _note(self, golden: GoldenRecord) -> None:
        self.longest = max(self.longest, golden.positions.stop)
        self.holds_both_sides |= golden.holds_both_sides
        if golden.tokens and golden.prompt and not self.first_prompt:
            self.first_prompt = golden.tokens, golden.prompt

    def _find_bos(self) -> int | None:
        token = bos_token(self.actual) if self.bos_token_id is None else self.bos_token_id
        self.lacked_bos = token is None
        return token

    def _read(self, path: Path, cleanup: ExitStack, as_candidate: bool = False) -> Iterator[GoldenRecord]:
        records = read_golden(
            path, as_candidate=as_candidate, tokenizer=self.tokenizer, find_bos=self._find_bos
        )
        return cleanup.enter_context(closing(records))

    def _open(self, given: Path | Scorer, role: str, cleanup: ExitStack) -> _Next:
        """A file gives its next record, and anything else is run on the golden one's tokens."""
        if isinstance(given, str | os.PathLike):
            stored = self._read(given, cleanup, as_candidate=True)
            return lambda *_: next(stored, None)

        def run(index: int, golden: GoldenRecord | None) -> GoldenRecord | None:
            with prefixed(f"{self.golden}: record {index}: {role}"):
                return golden and self._run(given, golden)

        return run

    def _run(self, scorer: Scorer, golden: GoldenRecord) -> GoldenRecord:
        if (tokens := golden.tokens) is None:
            raise InputError("the record has no token ids to run it on")
        if not isinstance(scorer, Server):
            logits = call_for_logits(scorer, tokens)
            checked = one_sequence(logits, len(tokens))
            return GoldenRecord(golden.prompt, tokens, checked, logits.dtype == torch.float64)
        wanted = shared_positions(golden.positions, range(self.token_size or len(tokens)))
        if not (positions := shared_positions(wanted, range(len(tokens) - 1))):
            raise InputError("a server cannot score a sequence's last position, and no other one counts here")
        top = score_positions(scorer, tokens, positions, self.top_k, self.progress)
        return GoldenRecord(golden.prompt, tokens, top, first=positions.start)
