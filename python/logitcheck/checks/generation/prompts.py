"""Prompts as token ids, and what a server writes after them."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from logitcheck.errors import InputError
from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.runners.models.prompts import SHORT_PROMPTS
from logitcheck.runners.servers.server import Server
from logitcheck.runners.token_ids import unpadded
from logitcheck.verdict.limits import COVERAGE_DEFAULTS, LOGIT_LIMITS, Limits

# These give no logprobs for a token that holds only part of a character.
_SKIP_PIECES = ("llama.cpp", "ollama", "tgi")


class Prompt(NamedTuple):
    text: str | None
    tokens: list[int]


class Continuation(NamedTuple):
    tokens: list[int]  # with the prompt's
    top: TopLogprobs  # a row for each new token
    is_cut: bool  # at a token whose id could not be told

    @property
    def positions(self) -> range:
        return range(len(self.tokens) - len(self.top) - 1, len(self.tokens) - 1)


def encoded(
    server: Server, prompts: Sequence[Any] | Mapping[str, Any] | None, reference: Any = None
) -> list[Prompt]:
    """Each prompt is a text or a sequence of ids; or they are a tokenizer's output."""
    if isinstance(prompts, str) or (prompts is not None and not len(prompts)):
        raise InputError("prompts must be a list of one or more texts or lists of ids")
    if prompts is None:
        # A server that takes only text cannot name a part of a character, and the check would end there.
        prompts = [text for text in SHORT_PROMPTS if server.takes_ids or text.isascii()]
    found = []
    given: Sequence[Any] = [prompts] if isinstance(prompts, Mapping) else prompts
    for is_text, group in groupby(given, _is_text):
        if is_text:
            found += [Prompt(text, server.encode(text)) for text in group]
        else:
            found += [Prompt(None, tokens) for tokens in unpadded(group, [server, reference])]
    return found


def _is_text(prompt: Any) -> bool:
    return isinstance(prompt, str)


def limits_for(server: Server, limits: Limits | None, texts: Sequence[Continuation]) -> Limits:
    """Allow blank rows where the engine skips parts of characters, unless another reason is known."""
    is_excused = server.api in _SKIP_PIECES and not any(text.top.notes for text in texts)
    offered = {"compared_values": COVERAGE_DEFAULTS["compared_values"]} if is_excused else {}
    return Limits.applied(offered | Limits.given(LOGIT_LIMITS, limits))


def blank_row_reasons(texts: Sequence[Continuation], limits: Limits) -> list[str]:
    """Gaps that say why rows are blank, where that is known and the caller has not accepted it."""
    notes = [] if "compared_values" in limits else [note for text in texts for note in text.top.notes]
    return [
        f"The server {note}. To accept that, give the limit compared_values." for note in dict.fromkeys(notes)
    ]


def continuation(
    server: Server, prompt: Prompt, max_tokens: int, top_k: int, reuse_cache: bool = True
) -> Continuation:
    top = server.generate(prompt.tokens, max_tokens, top_k, reuse_cache=reuse_cache)
    assert top.targets is not None
    new = top.targets.tolist()
    known = new[: new.index(-1)] if -1 in new else new
    if not known:
        raise InputError(f"{server.url}: the id of the first generated token cannot be told from its text")
    return Continuation([*prompt.tokens, *known], top[: len(known)], len(known) < len(new))
