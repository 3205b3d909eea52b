"""The sequences of a ranking, which come from a text or from the stored files among its sides."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.errors import InputError
from logitcheck.formats.golden import read_golden
from logitcheck.formats.golden_record import GoldenRecord, shared_positions


class RankedSequence(NamedTuple):
    tokens: list[int]
    positions: range  # that every side has, and that have a next token
    mask: Tensor  # over those
    stored: dict[str, GoldenRecord]  # by the side's name

    @property
    def targets(self) -> Tensor:
        return torch.tensor(self.tokens[self.positions.start + 1 : self.positions.stop + 1])


def given_sequences(sequences: Iterable[list[int]]) -> Iterator[RankedSequence]:
    for tokens in sequences:
        if len(tokens) < 2:
            raise InputError("a sequence needs at least 2 tokens")
        yield RankedSequence(
            tokens, range(len(tokens) - 1), torch.ones(len(tokens) - 1, dtype=torch.bool), {}
        )


def stored_sequences(files: Mapping[str, str | os.PathLike[str]], **reading: Any) -> Iterator[RankedSequence]:
    """The files' records, side by side. `reading` goes to `read_golden`."""
    with ExitStack() as cleanup:
        readers = [cleanup.enter_context(closing(read_golden(path, **reading))) for path in files.values()]
        for index, records in enumerate(zip_longest(*readers)):
            stored: dict[str, GoldenRecord] = dict(zip(files, records, strict=True))
            tokens: list[int] = []
            for name, record in stored.items():
                if record is None or record.tokens is None:
                    raise InputError(f"{name}: there is no record {index} with token ids")
                if record.tokens != (tokens := tokens or record.tokens):
                    raise InputError(f"{name}: record {index} has other tokens than in {next(iter(files))}")
            positions = shared_positions(range(len(tokens) - 1), *(record.positions for record in records))
            if not positions:
                raise InputError(f"record {index}: the files share no position that has a next token")
            mask = torch.stack([record.mask_at(positions) for record in records]).all(0)
            yield RankedSequence(tokens, positions, mask, stored)
