"""Ranking candidates by their distance from one reference, a sequence at a time."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

from logitcheck.checks.rank import intervals
from logitcheck.checks.rank.result import Ranking, Standing
from logitcheck.checks.rank.sequences import RankedSequence, given_sequences, stored_sequences
from logitcheck.checks.rank.text import TextChunks
from logitcheck.checks.rank.totals import CandidateTotals, score
from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.formats.llama_cpp import FLOOR_NOTE, BaseRows
from logitcheck.logits.base_files import listed
from logitcheck.logits.lists import as_list
from logitcheck.memory import release_freed_memory
from logitcheck.runners.models.scoring import Scorer, bos_token, score_positions
from logitcheck.runners.servers.server import Server
from logitcheck.runners.token_ids import unpadded
from logitcheck.verdict.coverage import blank_row_gaps
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import Limits

RankedSide = Scorer | str | os.PathLike[str]

_LIMITS = ("mean_kl", "p99_kl", "max_kl")
_KNOWN = (*_LIMITS, "compared_values")
_FEW_SEQUENCES = (
    f"With fewer than {intervals.FEWEST_SEQUENCES} sequences, the intervals come from parts of a sequence, "
    "and may be too narrow. Use a longer text or a shorter context."
)


def rank(
    candidates: Mapping[str, RankedSide],
    reference: RankedSide,
    sequences: Iterable[Iterable[int]] | Mapping[str, Any] | None = None,
    *,
    reference_name: str = "the reference",
    top_k: int = 20,
    most_sequences: int | None = None,
    tokenizer: Any = None,
    limits: Limits | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Ranking:
    """Order candidates by their mean KL divergence from one reference.

    Each side is a torch module, a function from a list of token ids to logits, a `Server`, or the path of a
    golden file, such as the base file of `llama-perplexity`. The reference runs once, a sequence at a time.

    Args:
        candidates: The sides to rank, by the names that the report is to give them.
        reference: The side to measure from, such as the model before quantisation.
        sequences: A tokenizer's output, of which what its `attention_mask` hides is left out; or lists of
            token ids, or a tensor `[sequences, length]`, without padding. Leave it out if a side is a file,
            since a file brings its own tokens.
        reference_name: What the report calls the reference.
        top_k: How many of each position's likeliest tokens to ask a server for.
        most_sequences: Stop after so many sequences.
        tokenizer: Needed for a file of saved responses that names tokens by their text.
        limits: `mean_kl`, `p99_kl` or `max_kl`, which every candidate must keep. `compared_values` accepts
            that a side has no logprobs for some rows.
        progress: Called with the number of sequences done and their total.

    Returns:
        The candidates with their figures, nearest first.

    Raises:
        InputError: A side cannot be run or read, the files hold different tokens, or ids are padded and
            have no mask.

    Examples:
        >>> candidates = {"far": lambda ids: 1.2 * reference(ids), "near": lambda ids: 1.02 * reference(ids)}
        >>> [standing.name for standing in lc.rank(candidates, reference, [token_ids]).candidates]
        ['near', 'far']
    """
    limits = Limits.given(_KNOWN, limits)
    if not candidates or reference_name in candidates:
        raise InputError("give one or more candidates, none of them under the reference's name")
    run = _Run({reference_name: reference, **candidates}, top_k)
    if not run.files and sequences is None:
        raise InputError("give sequences of token ids to rank on; only a golden file brings its own")
    if run.files and sequences is not None:
        raise InputError(
            f"{next(iter(run.files))} is a path, so it is read as a golden file, which brings its own "
            "tokens; leave out sequences, or give a loaded model or a Server"
        )
    if sequences is None:
        source = stored_sequences(run.files, tokenizer=tokenizer, find_bos=run.find_bos)
    else:
        if not isinstance(sequences, TextChunks):  # which has no padding, and may be very long
            sequences = unpadded(sequences, [reference, *candidates.values(), tokenizer], most_sequences)
        source = given_sequences(sequences)
    for sequence in islice(source, most_sequences):
        run.add(sequence)
        counts = [len(sequences)] if isinstance(sequences, Sized) else run.chunk_counts(sequence)
        if progress is not None and counts:
            progress(run.sequences, min(counts[0], most_sequences or counts[0]))
        del sequence  # or its records would stay in memory while the next are read
        release_freed_memory()
    return run.finish(limits)


class _Run:
    def __init__(self, sides: Mapping[str, RankedSide], top_k: int) -> None:
        self._reference, *names = sides
        self.files = {name: side for name, side in sides.items() if isinstance(side, str | os.PathLike)}
        self._live = {name: side for name, side in sides.items() if not isinstance(side, str | os.PathLike)}
        for name, side in self._live.items():
            if not (callable(side) or isinstance(side, Server)):
                raise InputError(
                    f"{name} must be a module, a function, a Server or a golden file's path, "
                    f"not a {type(side).__name__}"
                )
        self._gaps = [
            f"{name} is the reference itself, so it cannot differ. Quantise a copy, or leave it out."
            for name in names
            if _is_same(sides[name], sides[self._reference])
        ]
        self._top_k = top_k
        self._totals = [CandidateTotals(name) for name in names]
        self.sequences = 0
        self._lengths: list[int] = []
        self._left_out = 0
        self._bounds: dict[str, None] = {}  # the reasons why the KL is only a lower bound

    def find_bos(self) -> int | None:
        return next((token for token in map(bos_token, self._live.values()) if token is not None), None)

    @staticmethod
    def chunk_counts(sequence: RankedSequence) -> list[int]:
        sides = [record.logits for record in sequence.stored.values()]
        return [side.file.chunks for side in sides if isinstance(side, BaseRows)]

    def add(self, sequence: RankedSequence) -> None:
        width = self._list_width(sequence)
        expected = self._side(self._reference, sequence, None)
        found = []
        for totals in self._totals:
            actual = self._side(totals.name, sequence, width)
            with prefixed(f"{totals.name}: sequence {self.sequences}"), as_input_error():
                found.append(score({"actual": actual, "expected": expected}, sequence.targets))
            del actual
        # Every candidate is judged on the same rows.
        chosen = torch.stack([sequence.mask, *(scores.is_compared for scores in found)]).all(0)
        for totals, scores in zip(self._totals, found, strict=True):
            totals.add(scores, chosen)
        self.sequences += 1
        self._left_out += int((sequence.mask & ~chosen).sum())
        self._lengths += [int(chosen.sum())] * bool(chosen.any())

    def _list_width(self, sequence: RankedSequence) -> int | None:
        """The shortest list of any side. An exact KL must not be ranked against a bound."""
        widths = [getattr(record.logits, "top_k", None) for record in sequence.stored.values()]
        widths += [self._top_k for side in self._live.values() if isinstance(side, Server)]
        width = min((width for width in widths if width is not None), default=None)
        if width is not None:
            note = f"only {width} tokens are compared at each position, so the KL is a lower bound"
            self._bounds[note] = None
        elif self.chunk_counts(sequence):
            self._bounds[FLOOR_NOTE] = None
        return width

    def _side(self, name: str, sequence: RankedSequence, width: int | None) -> Any:
        with prefixed(f"{name}: sequence {self.sequences}"), as_input_error():
            if name in sequence.stored:
                side = sequence.stored[name].at(sequence.positions)
            else:
                side = score_positions(self._live[name], sequence.tokens, sequence.positions, self._top_k)
            width = getattr(side, "top_k", None) if width is None else width
            if width is None:
                return side
            return as_list(listed(side) if isinstance(side, BaseRows) else side, width, sequence.targets)

    def finish(self, limits: Limits) -> Ranking:
        if not self._lengths:
            raise InputError("no position has logprobs on every side, so there is nothing to rank")
        starts = intervals.independent_groups(self._lengths)
        pairs = [(totals.standing(starts), totals) for totals in self._totals]
        pairs.sort(key=lambda pair: (math.isnan(pair[0].mean_kl), pair[0].mean_kl))
        ties = [not intervals.differ(one.kl, two.kl, starts) for (_, one), (_, two) in pairwise(pairs)]
        standings = [replace(pair[0], ties_next=tie) for pair, tie in zip(pairs, [*ties, False], strict=True)]
        broken = {totals.name: int((~np.isfinite(totals.kl)).sum()) for totals in self._totals}
        worst = max(broken, key=broken.__getitem__)
        return Ranking(
            reference=self._reference,
            reference_perplexity=pairs[0][1].perplexity("reference_logprob"),
            candidates=standings,
            tokens=sum(self._lengths),
            sequences=len(self._lengths),
            blank_rows=self._left_out,
            is_lower_bound=bool(self._bounds),
            gates=[Gate("non_finite_rows", broken[worst], 0, worst), *_gates(standings, limits)],
            given=limits,
            gaps=[*self._gaps, *blank_row_gaps(self._left_out, sum(self._lengths), limits)],
            resolution=[*(f"{why[0].upper()}{why[1:]}." for why in self._bounds), *limits.unmeasured(_KNOWN)],
            warnings=[_FEW_SEQUENCES] * (len(self._lengths) < intervals.FEWEST_SEQUENCES),
        )


def _is_same(one: RankedSide, other: RankedSide) -> bool:
    if isinstance(one, str | os.PathLike) and isinstance(other, str | os.PathLike):
        return os.path.realpath(one) == os.path.realpath(other)
    return one is other


def _gates(standings: list[Standing], limits: Limits) -> list[Gate]:
    """Each limit against the candidate that does worst by it."""
    return [
        max(
            (Gate(name, getattr(one, name), limit, one.name) for one in standings),
            key=lambda gate: gate.usage,
        )
        for name, limit in limits.items()
        if name in _LIMITS
    ]
