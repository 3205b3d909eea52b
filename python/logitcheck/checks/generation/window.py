"""A prompt that is longer than the model's attention window, since no shorter one makes the window slide."""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice

from logitcheck.checks.generation.prompts import Continuation, Prompt, continuation
from logitcheck.checks.generation.result import Observations
from logitcheck.errors import InputError
from logitcheck.runners.models.calling import context_length
from logitcheck.runners.models.prompts import LONG_PROMPT, attention_window, unreached_window
from logitcheck.runners.servers.server import Server
from logitcheck.traces.facts import text_config

_MOST_PAST = 256  # tokens beyond the window
_MOST_LOGITS = 2**31  # the reference computes a row for every token of the prompt


def reach_window(
    server: Server,
    reference: object,
    texts: Sequence[Continuation],
    max_tokens: int,
    top_k: int,
    seen: Observations,
) -> Continuation | None:
    """One more text, unless there is no window, or one of `texts` has a prompt that passes it well."""
    window, longest = attention_window(reference), max(text.positions.stop for text in texts)
    if window is None or any(text.positions.start >= window + min(window, _MOST_PAST) // 2 for text in texts):
        return None
    context = min(server.context_length() or math.inf, context_length(reference) or math.inf)
    if context <= window + 1:
        seen.resolution.append(
            f"The server's context is too short to pass the attention window of {window:,}."
        )
        return None
    affordable = _MOST_LOGITS // getattr(text_config(reference), "vocab_size", 1)
    length = int(min(window + min(window, _MOST_PAST), min(context, affordable) - max_tokens))
    text, problem = None, ""
    if length > 0 and length + max_tokens > window + 1:
        try:
            text = continuation(server, _prompt(server, texts, length), max_tokens, top_k)
            longest = max(longest, text.positions.stop)
        except InputError as error:
            problem = f" A longer one was refused ({error})."
    for reason in unreached_window(reference, longest):
        seen.gaps.append(f'{reason}{problem} Give a longer prompt, or skip="window".')
    return text


def _prompt(server: Server, texts: Sequence[Continuation], length: int) -> Prompt:
    with suppress(Exception):  # there is no tokenizer, or one for other letters
        if len(tokens := server.encode(_filler(length))) >= length:
            return Prompt(None, tokens[:length])
    return Prompt(None, [*islice(cycle(token for text in texts for token in text.tokens), length)])


def _filler(words: int) -> str:
    """Sentences in changing order. A text that repeats could be predicted from its last few tokens."""
    sentences, shuffler = " ".join(LONG_PROMPT.split()).split(". "), random.Random(0)
    rounds = words // len(LONG_PROMPT.split()) + 1
    return ". ".join(one for _ in range(rounds) for one in shuffler.sample(sentences, len(sentences)))
