"""A reply's rows as columns of token ids and logprobs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from logitcheck.errors import InputError
from logitcheck.formats.responses.reply import ListedToken, ReplyRow
from logitcheck.formats.responses.spellings import spellings_of

NO_ENTRY = -1
NO_VALUE = -9999.0  # OpenAI's and vLLM's sentinel; llama.cpp's is lower still

_Ids = Mapping[bytes, int | None]  # by spelling


class LogprobTable(NamedTuple):
    """The arguments of `TopLogprobs`."""

    ids: list[list[int]]
    logprobs: list[list[float]]
    targets: list[int]
    target_logprobs: list[float]
    left_out: list[int]  # entries whose id could not be told
    notes: list[str]  # why rows are blank


def tabulate(
    rows: Sequence[ReplyRow], tokenizer: Any = None, targets: Sequence[int] | None = None
) -> LogprobTable:
    """`targets` are the tokens that were sent, where the caller knows them better than the reply does."""
    spelled = _spelled_ids(rows, tokenizer)
    width = max(len(row.top) for row in rows)
    reasons = dict.fromkeys(row.why_blank for row in rows if row.why_blank)
    table = LogprobTable([], [], [], [], [], [f"has no logprobs for {reason}" for reason in reasons])
    for index, row in enumerate(rows):
        ids, logprobs = _top(row.top, spelled)
        target, value = _target(row.chosen, spelled, None if targets is None else targets[index])
        table.left_out.append(ids.count(NO_ENTRY) + (value is None and row.chosen.logprob is not None))
        if value is None:
            value = logprobs[ids.index(target)] if target != NO_ENTRY and target in ids else NO_VALUE
        table.ids.append(ids + [NO_ENTRY] * (width - len(ids)))
        table.logprobs.append(logprobs + [NO_VALUE] * (width - len(ids)))
        table.targets.append(target)
        table.target_logprobs.append(value)
    return table


def chosen_tokens(rows: Sequence[ReplyRow], tokenizer: Any = None) -> list[int] | None:
    """The ids of the sequence, if all can be told."""
    spelled = _spelled_ids(rows, tokenizer)
    tokens = [_identify(row.chosen, spelled) for row in rows]
    return None if NO_ENTRY in tokens else tokens


def _identify(entry: ListedToken, spelled: _Ids) -> int:
    tokens = _readings(entry, spelled) if entry.token is None else [entry.token]
    return tokens[0] if len(tokens) == 1 and tokens[0] is not None else NO_ENTRY


def _readings(entry: ListedToken, spelled: _Ids) -> list[int | None]:
    return [spelled[data] for data in (entry.spelling, entry.fragment) if data and data in spelled]


def _top(entries: list[ListedToken], spelled: _Ids) -> tuple[list[int], list[float]]:
    """Likeliest first. An entry that is left out keeps its place."""
    # JSON has no NaN and no -inf, and writes null for both. Only NaN can fill a whole list.
    null = NO_VALUE if any(entry.logprob is not None for entry in entries) else math.nan
    values = [null if entry.logprob is None else max(entry.logprob, NO_VALUE) for entry in entries]
    ids = [_identify(entry, spelled) for entry in entries]
    counts = Counter(ids)
    order = sorted(range(len(ids)), key=lambda at: -values[at])
    return [ids[at] if counts[ids[at]] == 1 else NO_ENTRY for at in order], [values[at] for at in order]


def _target(chosen: ListedToken, spelled: _Ids, sent: int | None) -> tuple[int, float | None]:
    token = _identify(chosen, spelled)
    if sent is not None and not (token in (sent, NO_ENTRY) or chosen.is_doubtful):
        raise InputError(f"the reply has token {token} where {sent} was sent: the tokenizers differ")
    is_sure = sent is not None or (token != NO_ENTRY and not chosen.is_doubtful)
    value = None if chosen.logprob is None or not is_sure else max(chosen.logprob, NO_VALUE)
    return token if sent is None else sent, value


def _spelled_ids(rows: Sequence[ReplyRow], tokenizer: Any) -> _Ids:
    """Refuses a tokenizer that is missing where it is needed, or is not the one that the server has."""
    entries = {
        ListedToken(x.token, x.spelling, fragment=x.fragment) for row in rows for x in (row.chosen, *row.top)
    }
    named = {entry for entry in entries if entry.spelling and entry.token is None}
    if tokenizer is None:
        if named:
            raise InputError("the response names tokens by their text, not by id; give the model's tokenizer")
        return {}
    spellings = spellings_of(tokenizer)
    found = spellings.identify({data for x in named for data in (x.spelling, x.fragment) if data})
    fits = [bool(_readings(entry, found)) for entry in named] + [
        spellings.agrees(x.token, x.spelling) for x in entries if x.spelling and x.token is not None
    ]
    unknown, total = fits.count(False), len(fits)
    if unknown > max(total / 2, 2):
        raise InputError(
            f"the tokenizer is not the server's: {unknown} of {total} tokens in the response "
            "are not in its vocabulary as they are spelled there"
        )
    return found
