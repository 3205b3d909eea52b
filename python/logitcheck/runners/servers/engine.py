"""What the engines have in common: scoring a sequence whole, or by one request a prefix."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

from logitcheck.errors import InputError
from logitcheck.formats.responses.reply import ListedToken, Reply, ReplyRow
from logitcheck.formats.responses.shapes import read_replies
from logitcheck.runners.servers.connection import Connection

NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0}  # a server may have defaults of its own

Messages = list[dict[str, str]]
Reading = list[int] | int  # the ids that a server makes of a text, or their number if it tells no more


class MiscountError(InputError):
    """The server read another number of tokens than was sent."""


@dataclass(frozen=True)
class Scoring:
    """A request for the rows from `start` on. Row i predicts `tokens[i + 1]`."""

    tokens: list[int]
    start: int
    top_k: int
    reuse_cache: bool


@dataclass(frozen=True)
class Engine(ABC):
    connection: Connection
    model: str | None
    tokenizer: Any
    concurrency: int

    owner: ClassVar[str | None] = None  # its `owned_by` in /v1/models
    needs_model: ClassVar[bool] = False
    takes_ids: ClassVar[bool] = True
    can_bypass_cache: ClassVar[bool] = False
    signatures: ClassVar[dict[str, str]] = {}  # paths that only it serves, with a key of each reply

    @abstractmethod
    def score(self, job: Scoring) -> Iterator[ReplyRow]:
        """The rows that `job` asks for, in order."""

    @abstractmethod
    def generate(self, prompt: list[int], max_tokens: int, top_k: int, reuse_cache: bool = True) -> Reply:
        """Generate greedily, and without the penalties that a server may apply by default."""

    def tokenize(self, text: str) -> list[int]:
        """The ids of `text`, with the special tokens that the model adds."""
        raise InputError("this kind of server does not tokenize; give a tokenizer")

    def detokenize(self, tokens: list[int]) -> str | None:
        """The text of `tokens`, or None if this kind of server does not tell."""
        return None

    def read_text(self, text: str) -> Reading | None:
        """How the server tokenizes `text`, or None if it does not tell."""
        return None

    def read_chat(self, messages: Messages) -> Reading | None:
        """The same for a conversation in its chat template, up to the start of the answer."""
        return None

    def context_length(self) -> int | None:
        # An adapter has no length of its own, but its base model is listed too.
        ordered = sorted(model_cards(self.connection), key=lambda card: card.get("id") != self.model)
        return next((card["max_model_len"] for card in ordered if card.get("max_model_len")), None)

    def refuse_unknown_ids(self, tokens: list[int]) -> None:
        """Raise on an id outside the vocabulary, for a server that would crash on it."""
        return

    def _reply(self, path: str, body: dict[str, Any], prompt_length: int, may_fail: bool = False) -> Reply:
        replies = read_replies(self.connection.ask(path, body, may_fail=may_fail))
        if len(replies) > 1:
            raise InputError(f"the reply has {len(replies)} sequences where one was sent")
        if replies[0].prompt_length not in (None, prompt_length):
            raise MiscountError(
                f"the server read {replies[0].prompt_length} tokens where {prompt_length} were sent: "
                "it cuts the prompt, or has another tokenizer"
            )
        return replies[0]

    def _by_prefix(self, job: Scoring, row_at: Callable[[int], ReplyRow]) -> Iterator[ReplyRow]:
        """Score by one request for each prefix, whose length `row_at` takes. A failure cancels the rest."""
        with ThreadPoolExecutor(self.concurrency) as pool:
            yield from pool.map(row_at, range(job.start + 1, len(job.tokens)))


def model_cards(connection: Connection) -> list[dict[str, Any]]:
    listed = connection.ask_if_served("/v1/models").get("data")
    return [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []


def listed_only(reply: Reply, target: int) -> ReplyRow:
    """The first generated row, as a score of `target`, which the server may not have chosen."""
    if not reply.generated:  # it ended the text, or chose a piece of a character
        return ReplyRow(ListedToken(target), [])
    return ReplyRow(ListedToken(target), reply.generated[0].top)
