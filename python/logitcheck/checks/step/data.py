"""The data phase: did the ranks together train on the one-device step's batch?

A difference here fails only if a later phase differs too, since a job may add rows that count for nothing.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from logitcheck.checks.step.fault import StepFault, capitalised, rank_words
from logitcheck.replay.ranks.sharding import MicroBatch, Sharding
from logitcheck.report.text import counted, printable


def data_fault(sharding: Sharding) -> StepFault | None:
    index, unit = sharding.tokens, "token" if sharding.is_text else "row"
    if _is_only_rearranged(sharding):
        return None
    uses = index.uses[index.is_needed]
    missing = []
    if count := int((uses == 0).sum()):
        missing.append(f"No rank trains on {count:,} of the one-device step's {counted(len(uses), unit)}.")
    for batch, unknown in _unknown_tokens(sharding):
        finding = (
            f"rank {batch.rank} trains on {counted(unknown, unit)} that the one-device step does not have"
        )
        return StepFault("data", finding, missing, "other_batch", batch.rank)
    if not len(uses) or uses.min() == uses.max():
        return None
    token = int(np.flatnonzero(index.is_needed & (index.uses == uses.max()))[0])
    ranks = [one.rank for one in sharding.batches if one.given and token in one.tokens]  # type: ignore[operator]
    row, times = index.sequence_of(token), counted(len(ranks), "time")
    repeated = f"Row {row} of the batch is used {times}, on {rank_words(ranks)}"
    if missing:
        details = [*missing, f"{repeated}."] if len(ranks) > 1 else missing
        finding = "a part of the one-device step's batch reaches no rank"
        return StepFault("data", finding, details, "missing_rows", ranks[-1])
    details = [f"{repeated}, and another row only {counted(int(uses.min()), 'time')}."]
    finding = "a part of the batch is trained on more often than the rest"
    return StepFault("data", finding, details, "repeated_rows", ranks[-1])


def split_batch_fault(sharding: Sharding) -> StepFault | None:
    """Ranks that compute one product together, each with a part of the matrix, need the same sequences."""
    starts = np.cumsum([len(ids) for ids, _ in sharding.tokens.rows])
    sequences = defaultdict[int, tuple[int, ...]](tuple)  # by rank
    for batch in sharding.batches:
        if batch.tokens is not None:
            tokens = batch.tokens[batch.tokens >= 0]
            rows = np.searchsorted(starts, tokens[~sharding.tokens.is_ambiguous[tokens]], "right")
            sequences[batch.rank] += tuple(dict.fromkeys(rows.tolist()))
    for name, holders in sharding.holders.items():
        parts = defaultdict(set)  # the sequences that meet each part of the weight, in order
        for one in holders if sharding.survey.weights[name].ndim == 2 else ():
            for overlap in one.overlaps_after(one.history.cuts_in_use, sharding.survey.weights):
                if overlap.name == name and not overlap.theirs.is_whole and sequences[one.rank]:
                    parts[overlap.theirs.key].add(sequences[one.rank])
        if len({frozenset(one) for one in parts.values()}) > 1:
            last = next(one for one in holders if sequences[one.rank] != sequences[holders[0].rank])
            ranks = rank_words([holders[0].rank, last.rank])
            details = [
                f"{capitalised(ranks)} each hold a part of {printable(last.name)}, so they need "
                "the same sequences, in the same order."
            ]
            finding = f"tensor-parallel {ranks} get different batches"
            return StepFault("data", finding, details, "split_batch", last.rank)
    return None


def data_gaps(sharding: Sharding) -> Iterator[str]:
    index = sharding.tokens
    if (missing := int((index.is_needed & (index.uses == 0)).sum())) or not index.is_needed.any():
        yield (
            f"{missing:,} of the one-device step's {counted(int(index.is_needed.sum()), 'token')} were "
            "not found in what the ranks gave their models, so their activations were not compared. "
            'skip="data" accepts that.'
        )
        return
    stages: dict[tuple[float, float], list[MicroBatch]] = defaultdict(list)
    for batch in sharding.batches:
        if not batch.recording.is_partial:
            stages[batch.span].append(batch)
    for batches in stages.values():
        found = np.concatenate([[-1], *(one.tokens.ravel() for one in batches if one.tokens is not None)])
        lost = [one.rank for one in batches if one.tokens is None]
        if lost and not np.isin(np.flatnonzero(index.is_needed), found).all():
            yield (
                f"It is not known which tokens a call on {rank_words(lost)} holds, so its activations were "
                'not compared. skip="data" accepts that.'
            )


def _is_only_rearranged(sharding: Sharding) -> bool:
    """The ranks have the right ids, in an order that could not be matched."""
    given = [batch.given for batch in sharding.batches if batch.given]
    return not given or (any(_unknown_tokens(sharding)) and sharding.tokens.holds_the_same_ids(given))


def _unknown_tokens(sharding: Sharding) -> Iterator[tuple[MicroBatch, int]]:
    for batch in sharding.batches:
        if batch.given and (unknown := int((batch.given.is_needed & (batch.tokens < 0)).sum())):  # type: ignore[operator]
            yield batch, unknown
