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

KEY_VARIABLE = "LOGITCHECK_API_KEY"

_NEARLY_ALL_MASS = 0.999
_PROBED_TOKENS = 256
_GRAM = 4  # characters

_Answer = TypeVar("_Answer")


class Server:
    """vLLM, SGLang, llama.cpp, TGI, Ollama or any server of OpenAI's legacy completions.

    >>> top = lc.Server(url).score(token_ids)  # a url such as "http://localhost:8000"
    >>> lc.compare(top, reference(token_ids)[:-1]).passed
    True

    Args:
        api: "vllm", "sglang", "llama.cpp", "tgi", "ollama" or "openai". None asks the server.
        model: the name that the server knows it by. None asks the server, which must have only one.
        api_key: by default, the variable LOGITCHECK_API_KEY.
        tokenizer: needed for TGI, Ollama and OpenAI, which speak text. The others are checked against it.
        dtype: the precision that the server computes in, which a baseline and the default limits follow.
        timeout: seconds to wait for a reply, and as many again to read it.
        retries: how often a request is repeated while the server is busy or away.
        concurrency: the most requests at a time.
        max_reply_bytes: a larger reply is refused.

    Whatever goes wrong is an `InputError` of one sentence.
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
        with self._speaking():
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
        """The rows `logits[start:-1]` of one sequence, each with the next token as its target.

        `top_k=0` gives only the targets' logprobs. `reuse_cache=False` keeps vLLM, SGLang and llama.cpp
        from reading their prefix cache. `progress` is called with the rows done and their total.
        """
        tokens = _sequence(token_ids)
        targets = tokens[start + 1 :]
        if start < 0 or not targets:
            raise InputError(f"{len(tokens)} token ids leave nothing to score from position {start} on")
        engine = self._engine
        with self._speaking():
            engine.refuse_unknown_ids(tokens)
            rows = []
            for row in engine.score(Scoring(tokens, start, _count("top_k", top_k, 0), reuse_cache)):
                rows.append(row)
                if progress is not None:
                    progress(len(rows), len(targets))
            if len(rows) != len(targets):
                raise InputError(f"the reply scores {len(rows)} of {len(targets)} tokens")
            side = self._side(rows, top_k, targets)
            if engine.takes_ids and not side.known.all():
                raise InputError(
                    f"the reply has no logprobs for position {start + int((~side.known).nonzero()[0])}"
                )
            return side

    def generate(
        self, token_ids: Any, max_tokens: int = 64, top_k: int = 20, *, reuse_cache: bool = True
    ) -> TopLogprobs:
        """Continue a sequence greedily. There is a row for each new token, which is that row's target."""
        tokens, engine = _sequence(token_ids), self._engine
        with self._speaking():
            counts = _count("max_tokens", max_tokens, 1), _count("top_k", top_k, 0)
            engine.refuse_unknown_ids(tokens)
            reply = engine.generate(tokens, *counts, reuse_cache)
            return self._side(reply.rows("generated"), top_k, None)

    def encode(self, text: str) -> list[int]:
        """By the given tokenizer, or else by the server's own."""
        if self.tokenizer is not None:
            return list(self.tokenizer.encode(text))
        engine = self._engine
        with self._speaking():
            return [operator.index(token) for token in engine.tokenize(text)]

    def check_tokenizer(self, token_ids: Any, text: str) -> None:
        """Refuse a server that reads `token_ids` as quite another text. Only some servers can tell."""
        tokens, engine = _sequence(token_ids)[:_PROBED_TOKENS], self._engine
        with self._speaking():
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
            # Special tokens and chat templates surround a prompt, so only one need hold the other.
            fewer, more = sorted((_grams(text), _grams(text if read is None else read)), key=len)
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
        with self._speaking(), suppress(Refusal):
            return question(engine)
        return None

    @cached_property
    def _engine(self) -> Engine:
        if self.api is None or (self.model is None and ENGINES[self.api].needs_model):
            self.identify()
        assert self.api is not None
        return ENGINES[self.api](self._connection, self.model, self.tokenizer, self.concurrency)

    def _side(self, rows: list[ReplyRow], top_k: int, targets: list[int] | None) -> TopLogprobs:
        # Ties and the chosen token lengthen some engines' lists.
        cut = [row._replace(top=heapq.nlargest(top_k, row.top, key=_likelihood)) for row in rows]
        side = TopLogprobs.from_table(tabulate(cut, self.tokenizer, targets), self.dtype)
        if not side.known.any():
            raise InputError(f"the server {side.notes[0]}" if side.notes else "the replies have no logprobs")
        if side.top_k < top_k and (side.logprobs.exp().sum(-1) < _NEARLY_ALL_MASS).any():
            raise InputError(f"the server lists {side.top_k} tokens a position, not {top_k}; ask for fewer")
        return side

    @contextmanager
    def _speaking(self) -> Iterator[None]:
        """Errors name the server, and neither they nor their causes show the key."""
        try:
            yield
        except InputError as error:
            raise InputError(printable(self._connection.without_key(f"{self.url}: {error}"))) from None
        except (KeyError, TypeError) as error:
            message = f"{self.url}: the reply is not that of {self.api} ({reason(error)})"
            raise InputError(printable(self._connection.without_key(message))) from None


def _sequence(token_ids: Any) -> list[int]:
    if isinstance(token_ids, str):
        raise InputError("give token ids, not text; Server.encode makes them")
    ids = torch.as_tensor(token_ids)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1 or not len(ids) or ids.is_floating_point() or ids.dtype == torch.bool or ids.min() < 0:
        raise InputError("token_ids must be one sequence of whole numbers, none of them negative")
    return ids.tolist()


def _likelihood(entry: ListedToken) -> float:
    return -math.inf if entry.logprob is None else entry.logprob


def _count(name: str, value: int, least: int) -> int:
    if operator.index(value) < least:
        raise InputError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def _grams(text: str) -> set[str]:
    letters = "".join(text.casefold().split())
    return {letters[at : at + _GRAM] for at in range(len(letters) - _GRAM + 1)}
