"""The engines that take only text. Tokens can be sent to them where their text gives the same ids again."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from logitcheck.errors import InputError
from logitcheck.formats.responses.reply import ListedToken, MissingTokensError, Reply, ReplyRow
from logitcheck.runners.servers.engine import (
    NO_PENALTIES,
    Engine,
    Messages,
    MiscountError,
    Scoring,
    listed_only,
)

_MISCOUNTED = "texts of which it makes another number of tokens, from another tokenizer or a short context"


class _TextEngine(Engine):
    takes_ids = False

    def _text(self, tokens: list[int]) -> str | None:
        """None if no text gives these ids, as when they end inside a character."""
        if self.tokenizer is None:
            raise InputError("this kind of server takes text, not token ids; give the model's tokenizer")
        added = len(self.tokenizer.encode(""))  # the server adds those itself
        texts = (self.tokenizer.decode(tokens[skipped:]) for skipped in range(min(added, 1) + 1))
        return next((text for text in texts if text and list(self.tokenizer.encode(text)) == tokens), None)

    def _prompt(self, tokens: list[int]) -> str:
        if (text := self._text(tokens)) is None:
            raise InputError("this kind of server takes text, and no text gives exactly these token ids")
        return text

    def _lists(self, job: Scoring) -> Iterator[ReplyRow]:
        """A prefix that cannot be sent gives a row with no values."""
        self._prompt(job.tokens)
        # Before the threads start: a tokenizer must not be shared among them.
        texts = {end: self._text(job.tokens[:end]) for end in range(job.start + 1, len(job.tokens))}

        def row_at(length: int) -> ReplyRow:
            if (text := texts[length]) is None:
                return ReplyRow(ListedToken(job.tokens[length]), [])
            try:
                return listed_only(self._run(text, job.tokens[:length], 1, job.top_k), job.tokens[length])
            except MiscountError:
                return ReplyRow(ListedToken(job.tokens[length]), [], _MISCOUNTED)

        return self._by_prefix(job, row_at)

    def generate(self, prompt: list[int], max_tokens: int, top_k: int, reuse_cache: bool = True) -> Reply:
        return self._run(self._prompt(prompt), prompt, max_tokens, top_k)

    @abstractmethod
    def _run(self, text: str, tokens: list[int], max_tokens: int, top_k: int) -> Reply:
        """Generate after `text`, which the server must read as `tokens`."""


class Tgi(_TextEngine):
    signatures: ClassVar = {"/info": "model_id"}

    def score(self, job: Scoring) -> Iterator[ReplyRow]:
        # Empty unless the server was started with --enable-prefill-logprobs.
        scored = self.generate(job.tokens, 1, 0).prompt[job.start + 1 :]
        if not job.top_k:
            return iter(scored)
        if not scored:
            return self._lists(job)
        return (
            ReplyRow(own.chosen, listed.top) for own, listed in zip(scored, self._lists(job), strict=True)
        )

    def read_text(self, text: str) -> list[int]:
        return [token["id"] for token in self.connection.ask("/tokenize", {"inputs": text})]

    def context_length(self) -> int | None:
        return self.connection.ask("/info").get("max_total_tokens")

    def _run(self, text: str, tokens: list[int], max_tokens: int, top_k: int) -> Reply:
        parameters = {"max_new_tokens": max_tokens, "details": True, "decoder_input_details": True}
        body = {"inputs": text, "parameters": parameters | ({"top_n_tokens": top_k} if top_k else {})}
        reply = self._reply("/generate", body, len(tokens))
        if reply.prompt and [row.chosen.token for row in reply.prompt] != tokens:
            raise InputError("the server reads the text as other token ids: the tokenizers differ")
        return reply


class Ollama(_TextEngine):
    needs_model = True
    signatures: ClassVar = {"/api/version": "version"}

    def score(self, job: Scoring) -> Iterator[ReplyRow]:
        return self._lists(job)

    def generate(self, prompt: list[int], max_tokens: int, top_k: int, reuse_cache: bool = True) -> Reply:
        """If it drops a token from its list, the text ends before that one, with a row of no known id."""
        try:
            return super().generate(prompt, max_tokens, top_k)
        except MissingTokensError:
            shorter = self.generate(prompt, max_tokens // 2, top_k)
            return replace(shorter, generated=[*shorter.generated, ReplyRow(ListedToken(), [])])

    def read_text(self, text: str) -> int:
        return self._count("/api/generate", prompt=text, raw=True)

    def read_chat(self, messages: Messages) -> int:
        return self._count("/api/chat", messages=messages)

    def context_length(self) -> int | None:
        """Of the model that has just run, which is still loaded."""
        loaded, names = self.connection.ask("/api/ps")["models"], (self.model, f"{self.model}:latest")
        return next((one.get("context_length") for one in loaded if one["name"] in names), None)

    def _count(self, path: str, **request: Any) -> int:
        body = {"model": self.model, "stream": False, "options": {"num_predict": 1}, **request}
        return self.connection.ask(path, body)["prompt_eval_count"]

    def _run(self, text: str, tokens: list[int], max_tokens: int, top_k: int) -> Reply:
        body = {
            "model": self.model,
            "prompt": text,
            "raw": True,
            "stream": False,
            "logprobs": True,
            "top_logprobs": top_k,
            "options": {"num_predict": max_tokens, "temperature": 0, "repeat_penalty": 1, **NO_PENALTIES},
        }
        return self._reply("/api/generate", body, len(tokens))
