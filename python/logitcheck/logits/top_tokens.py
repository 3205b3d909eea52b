"""Both sides' likeliest tokens at chosen rows, as a report shows them."""

import math
from collections.abc import Callable

import numpy as np

from logitcheck.logits.rows import TopTokens
from logitcheck.report.blocks import Token

Decode = Callable[[int], str]

_TOKENS_A_SIDE = 4


def top_tokens(
    expected: TopTokens, actual: TopTokens, rows: np.ndarray, decode: Decode | None
) -> list[list[Token]]:
    found: list[dict[int, tuple[float, float, str | None]]] = [{} for _ in range(len(rows))]
    for side, other in ((expected, "actual"), (actual, "expected")):
        columns = (side.top_ids, side.top_logprobs, side.other_logprobs, side.other_known)
        lists = [column.numpy()[rows, :_TOKENS_A_SIDE].tolist() for column in columns]
        for tokens, *row in zip(found, *lists, strict=True):
            for token, own, theirs, known in zip(*row, strict=True):
                pair = (own, theirs) if other == "actual" else (theirs, own)
                if own > -math.inf:
                    tokens.setdefault(token, (*pair, None if known else other))
    return [[Token(i, token_text(decode, i), *rest) for i, rest in tokens.items()] for tokens in found]


def token_text(decode: Decode | None, token: int) -> str | None:
    try:
        text = None if decode is None else decode(token)
    except (LookupError, OverflowError, ValueError):  # a padding column, which no tokenizer knows
        return None
    return None if text is None else str(text)
