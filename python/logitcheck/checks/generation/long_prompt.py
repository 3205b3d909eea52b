"""A long prompt. Faults in rotary embeddings grow with distance, and a window slides only once it is full."""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice

from logitcheck.checks.generation.prompts import Continuation, Prompt, continuation
from logitcheck.checks.generation.result import Observations
from logitcheck.errors import InputError
from logitcheck.runners.models.calling import context_length
from logitcheck.runners.models.prompts import LONG_PROMPT, unreached_window
from logitcheck.runners.servers.server import Server
from logitcheck.traces.facts import text_config

_LONG = 512  # tokens
_MOST_PAST = 256  # tokens beyond the window
_MOST_LOGITS = 2**31  # the reference computes a row for every token of the prompt


def long_text(
    server: Server,
    reference: object,
    texts: Sequence[Continuation],
    is_wanted: bool,
    window: int | None,
    max_tokens: int,
    top_k: int,
    seen: Observations,
) -> Continuation | None:
    """A text that is long, if that `is_wanted`, and passes `window`. What it cannot reach is added to `seen`.

    None if `texts` go far enough already, or if no longer text fits.
    """
    if not (window or is_wanted):
        return None
    context = min(server.context_length() or math.inf, context_length(reference) or math.inf)
    if window and context <= window + 1:
        seen.resolution.append(f"The server's context is too short to pass the window of {window:,} tokens.")
        window = None
    wanted = max(_LONG * is_wanted, window + min(window, _MOST_PAST) if window else 0)
    affordable = _MOST_LOGITS // getattr(text_config(reference), "vocab_size", 1)
    length = int(min(wanted, min(context, affordable) - max_tokens - 1))
    added, refusal = None, ""
    if length > max(text.positions.start + 1 for text in texts):
        try:
            added = continuation(server, _prompt(server, texts, length), max_tokens, top_k)
        except InputError as error:
            refusal = f"A prompt of {length:,} tokens could not be checked ({error}). "
    longest = max(text.positions.stop for text in [*texts, added] if text)
    if window and (unreached := unreached_window(reference, longest)):
        seen.gaps.append(f'{unreached[0]} {refusal}Give a longer prompt, or skip="window".')
    elif refusal:
        seen.gaps.append(f"{refusal}Give prompts that the server takes.")
    return added


def _prompt(server: Server, texts: Sequence[Continuation], length: int) -> Prompt:
    with suppress(Exception):  # there is no tokenizer, or it cannot encode English
        if len(tokens := server.encode(_filler(length))) >= length:
            return Prompt(None, tokens[:length])
    return Prompt(None, [*islice(cycle(token for text in texts for token in text.tokens), length)])


def _filler(words: int) -> str:
    """Sentences in changing order. A text that repeats could be predicted from its last few tokens."""
    text, shuffler = " ".join(LONG_PROMPT.split()), random.Random(0)
    sentences, rounds = text.split(". "), words // len(text.split()) + 1
    return ". ".join(
        [text, *(one for _ in range(rounds) for one in shuffler.sample(sentences, len(sentences)))]
    )
