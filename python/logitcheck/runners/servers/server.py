"""A running inference server as a source of logprobs."""

import copy
import heapq
import math
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from logitcheck.errors import InputError, reason
from logitcheck.formats.responses.reply import ListedToken, ReplyRow
from logitcheck.formats.responses.table import tabulate
from logitcheck.formats.top_logprobs import SERVED_DTYPE, TopLogprobs
from logitcheck.report.text import printable
from logitcheck.runners.servers.connection import Connection, Refusal
from logitcheck.runners.servers.discovery import ENGINES, discover
from logitcheck.runners.servers.engine import Engine, Messages, Reading, Scoring
from logitcheck.runners.token_ids import token_list

KEY_VARIABLE = "LOGITCHECK_API_KEY"

_NEARLY_ALL_MASS = 0.999
_DETOKENIZED = 256
_NGRAM = 4  # characters

_Answer = TypeVar("_Answer")


class Server:
    """A running vLLM, SGLang, llama.cpp, TGI or Ollama server, or any with OpenAI's legacy completions.

    It needs `pip install 'logitcheck[server]'`. Repetition, presence and frequency penalties are turned off
    in each request. Whatever goes wrong raises an `InputError` that names the server.

    Args:
        url: The server's address, such as "http://localhost:8000".
        api: "vllm", "sglang", "llama.cpp", "tgi", "ollama" or "openai". By default the server is asked.
        model: The name by which the server knows the model. It is needed only if there are several.
        api_key: By default, the variable `LOGITCHECK_API_KEY`. The key goes only to `url`, through no
            redirect or proxy, and into no report or file.
        tokenizer: The model's tokenizer. TGI, Ollama and OpenAI need it, since they name tokens by their
            text. The other servers are checked against it.
        dtype: The precision that the server computes in, which the baseline and the default limits follow.
        timeout: The seconds to wait for a reply, and as many again to read it.
        retries: How often to repeat a request after a failed connection, or the status 408, 409, 429, 500 or
            502 to 504. `Retry-After` is obeyed up to 120 seconds.
        concurrency: The most requests at a time.
        max_reply_bytes: A larger reply is refused.

    Examples:
        >>> top = lc.Server(url).score(token_ids)
        >>> lc.compare(top, reference(token_ids)[:-1]).passed
        True
    """

    def __init__(
        self,
        url: str,
        *,
        api: str | None = None,
        model: str | None = None,
        api_key: str | None = None,
        tokenizer: Any = None,
        dtype: torch.dtype = SERVED_DTYPE,
        timeout: float = 120.0,
        retries: int = 3,
        concurrency: int = 4,
        max_reply_bytes: int = 2**27,
    ) -> None:
        if api is not None and api not in ENGINES:
            raise InputError(f"unknown api {api!r}; the choices are {', '.join(ENGINES)}")
        if not (0 < timeout < 1e9 and retries >= 0 and concurrency >= 1):
            raise InputError(
                "timeout must be above 0 and finite, retries 0 or more, and concurrency 1 or more"
            )
        key = os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key
        self._connection = Connection(
            url,
            key.strip(),
            timeout=timeout,
            retries=retries,
            concurrency=concurrency,
            max_reply_bytes=max_reply_bytes,
        )
        self.url, self.api, self.model = self._connection.url, api, model
        self.tokenizer, self.dtype, self.concurrency = tokenizer, dtype, concurrency

    def __repr__(self) -> str:
        return f"Server({self.url!r}, api={self.api!r}, model={self.model!r})"

    def identify(self) -> "Server":
        """Ask for `api` and `model` now, and refuse a model that the server does not list."""
        with self._naming_errors():
            self.api, self.model = discover(self._connection, self.api, self.model)
        return self

    def score(
        self,
        token_ids: Any,
        top_k: int = 20,
        *,
        start: int = 0,
        reuse_cache: bool = True,
        progress: Callable[[int, int], None] | None = None,
    ) -> TopLogprobs:
        """The server's logprobs for a sequence that you give it.

        Args:
            token_ids: One sequence of token ids.
            top_k: How many of each position's likeliest tokens to ask for. With 0, only the logprobs of the
                sequence's own tokens come back.
            start: The first position to score.
            reuse_cache: False keeps vLLM, SGLang and llama.cpp from reading their prefix cache.
            progress: Called with the number of rows done and their total.

        Returns:
            Rows that line up with `logits[start:-1]`. Each has the next token as its target.
        """
        tokens = token_list(token_ids)
        targets = tokens[start + 1 :]
        if start < 0 or not targets:
            raise InputError(f"{len(tokens)} token ids leave nothing to score from position {start} on")
        engine = self._engine
        with self._naming_errors():
            engine.refuse_unknown_ids(tokens)
            rows = []
            for row in engine.score(Scoring(tokens, start, _count("top_k", top_k, 0), reuse_cache)):
                rows.append(row)
                if progress is not None:
                    progress(len(rows), len(targets))
            if len(rows) != len(targets):
                raise InputError(f"the reply scores {len(rows)} of {len(targets)} tokens")
            top = self._top_logprobs(rows, top_k, targets)
            if engine.takes_ids and not top.known.all():
                raise InputError(
                    f"the reply has no logprobs for position {start + int((~top.known).nonzero()[0])}"
                )
            return top

    def generate(
        self, token_ids: Any, max_tokens: int = 64, top_k: int = 20, *, reuse_cache: bool = True
    ) -> TopLogprobs:
        """Let the server continue a sequence greedily.

        Args:
            token_ids: One sequence of token ids.
            max_tokens: The most tokens to generate.
            top_k: How many of each position's likeliest tokens to ask for.
            reuse_cache: False keeps vLLM, SGLang and llama.cpp from reading their prefix cache.

        Returns:
            A row for each new token, which is that row's target.
        """
        tokens, engine = token_list(token_ids), self._engine
        with self._naming_errors():
            counts = _count("max_tokens", max_tokens, 1), _count("top_k", top_k, 0)
            engine.refuse_unknown_ids(tokens)
            reply = engine.generate(tokens, *counts, reuse_cache)
            return self._top_logprobs(reply.rows("generated"), top_k, None)

    def encode(self, text: str) -> list[int]:
        """Turn a text into token ids, with the given tokenizer or else with the server's own.

        Args:
            text: Any text. It gets the special tokens that the model adds, such as BOS.
        """
        if self.tokenizer is not None:
            return list(self.tokenizer.encode(text))
        engine = self._engine
        with self._naming_errors():
            return [operator.index(token) for token in engine.tokenize(text)]

    def check_tokenizer(self, token_ids: Any, text: str) -> None:
        """Refuse a server that reads `token_ids` as quite another text. Only some servers can tell."""
        tokens, engine = token_list(token_ids)[:_DETOKENIZED], self._engine
        with self._naming_errors():
            engine.refuse_unknown_ids(tokens)
            read = None
            try:
                read = engine.detokenize(tokens)
            except Refusal:
                with suppress(Refusal):  # unless it reads no ids at all, it lacks one of these
                    engine.detokenize([0])
                    raise InputError(
                        f"the server has another tokenizer: it lacks an id of {text[:40]!r}"
                    ) from None
            # Special tokens or a chat template may surround either text, so look for the shorter one.
            fewer, more = sorted((_ngrams(text), _ngrams(text if read is None else read)), key=len)
            if len(fewer & more) < len(fewer) / 2:
                raise InputError(
                    f"the server has another tokenizer: it reads the ids of {text[:40]!r} "
                    f"as {self._connection.without_key(str(read))[:40]!r}"
                )

    def read_text(self, text: str) -> Reading | None:
        """The server's own ids for `text`. Ollama tells only their number, and some servers nothing."""
        return self._if_offered(lambda engine: engine.read_text(text))

    def read_chat(self, messages: Messages) -> Reading | None:
        """The same for a conversation in the server's chat template, up to the start of the answer."""
        return self._if_offered(lambda engine: engine.read_chat(messages))

    def context_length(self) -> int | None:
        """The most tokens that a request may have, if the server tells."""
        return self._if_offered(lambda engine: engine.context_length())

    @property
    def can_bypass_cache(self) -> bool:
        """Whether `reuse_cache=False` has any effect."""
        return self._engine.can_bypass_cache

    @property
    def takes_ids(self) -> bool:
        """If not, ids are sent as text, which the server cuts into tokens again."""
        return self._engine.takes_ids

    def with_tokenizer(self, tokenizer: Any) -> "Server":
        """The same server, spoken to through another tokenizer."""
        engine, other = self._engine, copy.copy(self)
        other.tokenizer, other._engine = tokenizer, replace(engine, tokenizer=tokenizer)
        return other

    def _if_offered(self, question: Callable[[Engine], _Answer]) -> _Answer | None:
        engine = self._engine
        with self._naming_errors(), suppress(Refusal):
            return question(engine)
        return None

    @cached_property
    def _engine(self) -> Engine:
        if self.api is None or (self.model is None and ENGINES[self.api].needs_model):
            self.identify()
        assert self.api is not None
        return ENGINES[self.api](self._connection, self.model, self.tokenizer, self.concurrency)

    def _top_logprobs(self, rows: list[ReplyRow], top_k: int, targets: list[int] | None) -> TopLogprobs:
        # Ties and the chosen token lengthen some engines' lists.
        cut = [row._replace(top=heapq.nlargest(top_k, row.top, key=_likelihood)) for row in rows]
        top = TopLogprobs.from_table(tabulate(cut, self.tokenizer, targets), self.dtype)
        if not top.known.any():
            raise InputError(f"the server {top.notes[0]}" if top.notes else "the replies have no logprobs")
        if top.top_k < top_k and (top.logprobs.exp().sum(-1) < _NEARLY_ALL_MASS).any():
            raise InputError(f"the server lists {top.top_k} tokens a position, not {top_k}; ask for fewer")
        return top

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """Errors name the server, and neither they nor their causes show the key."""
        try:
            yield
        except InputError as error:
            raise InputError(printable(self._connection.without_key(f"{self.url}: {error}"))) from None
        except (KeyError, TypeError) as error:
            message = f"{self.url}: the reply is not that of {self.api} ({reason(error)})"
            raise InputError(printable(self._connection.without_key(message))) from None


def _likelihood(entry: ListedToken) -> float:
    return -math.inf if entry.logprob is None else entry.logprob


def _count(name: str, value: int, least: int) -> int:
    if operator.index(value) < least:
        raise InputError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def _ngrams(text: str) -> set[str]:
    letters = "".join(text.casefold().split())
    return {letters[at : at + _NGRAM] for at in range(len(letters) - _NGRAM + 1)}
