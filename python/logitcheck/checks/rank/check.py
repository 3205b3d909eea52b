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
from logitcheck.checks.rank.sequences import Passage, given_passages, stored_passages
from logitcheck.checks.rank.tally import Tally, score
from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.formats.llama_cpp import FLOOR_NOTE, BaseRows
from logitcheck.logits.base_files import listed
from logitcheck.logits.lists import as_list
from logitcheck.memory import release_freed_memory
from logitcheck.runners.models.scoring import Scorer, bos_token, score_positions
from logitcheck.runners.servers.server import Server
from logitcheck.verdict.coverage import blank_row_gaps
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import Limits

Contender = Scorer | str | os.PathLike[str]

_LIMITS = ("mean_kl", "p99_kl", "max_kl")
_KNOWN = (*_LIMITS, "compared_values")
_FEW_SEQUENCES = (
    f"With fewer than {intervals.FEWEST_SEQUENCES} sequences the intervals rest on stretches of the same "
    "ones, and may be too narrow. Use a longer text or a shorter context."
)


def rank(
    candidates: Mapping[str, Contender],
    reference: Contender,
    sequences: Iterable[Iterable[int]] | None = None,
    *,
    reference_name: str = "the reference",
    top_k: int = 20,
    most_sequences: int | None = None,
    tokenizer: Any = None,
    limits: Limits | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Ranking:
    """Order named `candidates` by their mean KL(reference || candidate). The reference runs once.

    Each side is a module, a function of a list of ids, a `Server`, or the path of any golden file. Files
    bring their tokens; without one, `sequences` are lists of token ids. `top_k` is asked of servers, and
    `tokenizer` reads saved responses. Limits on `mean_kl`, `p99_kl` or `max_kl` hold for every candidate.

    >>> candidates = {"far": lambda ids: 1.2 * reference(ids), "near": lambda ids: 1.02 * reference(ids)}
    >>> [standing.name for standing in lc.rank(candidates, reference, [token_ids]).candidates]
    ['near', 'far']
    """
    limits = Limits.given(_KNOWN, limits)
    if not candidates or reference_name in candidates:
        raise InputError("give one or more candidates, none of them under the reference's name")
    run = _Run({reference_name: reference, **candidates}, top_k)
    if bool(run.files) == (sequences is not None):
        raise InputError("give a text or stored files, and not both: a stored file brings its own tokens")
    if sequences is None:
        passages = stored_passages(run.files, tokenizer=tokenizer, find_bos=run.find_bos)
    else:
        passages = given_passages(sequences)
    for passage in islice(passages, most_sequences):
        run.add(passage)
        totals = [len(sequences)] if isinstance(sequences, Sized) else run.chunk_counts(passage)
        if progress is not None and totals:
            progress(run.sequences, min(totals[0], most_sequences or totals[0]))
        del passage  # or its records would stay in memory while the next are read
        release_freed_memory()
    return run.finish(limits)


class _Run:
    def __init__(self, sides: Mapping[str, Contender], top_k: int) -> None:
        self._reference, *names = sides
        self.files = {name: side for name, side in sides.items() if isinstance(side, str | os.PathLike)}
        self._live = {name: side for name, side in sides.items() if not isinstance(side, str | os.PathLike)}
        self._top_k = top_k
        self._tallies = [Tally(name) for name in names]
        self.sequences = 0
        self._lengths: list[int] = []
        self._left_out = 0
        self._bounds: dict[str, None] = {}  # why the KL is one

    def find_bos(self) -> int | None:
        return next((token for token in map(bos_token, self._live.values()) if token is not None), None)

    @staticmethod
    def chunk_counts(passage: Passage) -> list[int]:
        sides = [record.logits for record in passage.stored.values()]
        return [side.file.chunks for side in sides if isinstance(side, BaseRows)]

    def add(self, passage: Passage) -> None:
        width = self._list_width(passage)
        expected = self._side(self._reference, passage, None)
        found = []
        for tally in self._tallies:
            actual = self._side(tally.name, passage, width)
            with prefixed(f"{tally.name}: sequence {self.sequences}"), as_input_error():
                found.append(score({"actual": actual, "expected": expected}, passage.targets))
            del actual
        # Every candidate is judged on the same rows.
        chosen = torch.stack([passage.mask, *(scores.is_compared for scores in found)]).all(0)
        for tally, scores in zip(self._tallies, found, strict=True):
            tally.add(scores, chosen)
        self.sequences += 1
        self._left_out += int((passage.mask & ~chosen).sum())
        self._lengths += [int(chosen.sum())] * bool(chosen.any())

    def _list_width(self, passage: Passage) -> int | None:
        """The shortest list of any side. An exact KL must not be ranked against a bound."""
        widths = [getattr(record.logits, "top_k", None) for record in passage.stored.values()]
        widths += [self._top_k for side in self._live.values() if isinstance(side, Server)]
        width = min((width for width in widths if width is not None), default=None)
        if width is not None:
            self._bounds[
                f"every candidate is cut to {width} tokens a position, so the KL is a lower bound"
            ] = None
        elif self.chunk_counts(passage):
            self._bounds[FLOOR_NOTE] = None
        return width

    def _side(self, name: str, passage: Passage, width: int | None) -> Any:
        with prefixed(f"{name}: sequence {self.sequences}"), as_input_error():
            if name in passage.stored:
                side = passage.stored[name].at(passage.positions)
            else:
                side = score_positions(self._live[name], passage.tokens, passage.positions, self._top_k)
            width = getattr(side, "top_k", None) if width is None else width
            if width is None:
                return side
            return as_list(listed(side) if isinstance(side, BaseRows) else side, width, passage.targets)

    def finish(self, limits: Limits) -> Ranking:
        if not self._lengths:
            raise InputError("no position has logprobs on every side, so there is nothing to rank")
        starts = intervals.independent_groups(self._lengths)
        pairs = [(tally.standing(starts), tally) for tally in self._tallies]
        pairs.sort(key=lambda pair: (math.isnan(pair[0].mean_kl), pair[0].mean_kl))
        ties = [not intervals.differ(one.kl, two.kl, starts) for (_, one), (_, two) in pairwise(pairs)]
        standings = [replace(pair[0], ties_next=tie) for pair, tie in zip(pairs, [*ties, False], strict=True)]
        broken = {tally.name: int((~np.isfinite(tally.kl)).sum()) for tally in self._tallies}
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
            gaps=blank_row_gaps(self._left_out, sum(self._lengths), limits),
            resolution=[*(f"{why[0].upper()}{why[1:]}." for why in self._bounds), *limits.unmeasured(_KNOWN)],
            warnings=[_FEW_SEQUENCES] * (len(self._lengths) < intervals.FEWEST_SEQUENCES),
        )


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
