"""The engines that take token ids."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

from logitcheck.errors import InputError
from logitcheck.formats.responses.reply import ListedToken, Reply, ReplyRow
from logitcheck.runners.servers.connection import Connection, Refusal
from logitcheck.runners.servers.engine import (
    NO_PENALTIES,
    Engine,
    Messages,
    Scoring,
    listed_only,
    model_cards,
)

_FORCING_BIAS = 1000
_WIDENING = 32  # by this factor a list grows until it holds the target


def _salt(reuse_cache: bool) -> dict[str, str]:
    """Requests share a prefix cache only if their salts are equal."""
    return {} if reuse_cache else {"cache_salt": secrets.token_hex(16)}


def _refuse_ids_that_crash_sglang(
    connection: Connection, tokens: list[int], ignored: type[InputError]
) -> None:
    """An id outside its vocabulary crashes SGLang, except in /detokenize, so that is asked first."""
    try:
        connection.ask("/detokenize", {"tokens": [max(tokens)]}, may_fail=True)
    except ignored as refusal:
        if "out of vocabulary" in str(refusal):
            raise InputError(
                f"the server has another tokenizer: the id {max(tokens)} is outside its vocabulary"
            ) from refusal


class OpenAi(Engine):
    """Any server of the legacy completions."""

    needs_model = True

    def score(self, job: Scoring) -> Iterator[ReplyRow]:
        reply = self._complete(job.tokens, max_tokens=1, echo=True, logprobs=job.top_k)  # SGLang refuses 0
        if reply.default_part == "prompt":
            return iter(reply.rows("prompt")[job.start :])

        def row_at(length: int) -> ReplyRow:
            return listed_only(self.generate(job.tokens[:length], 1, job.top_k), job.tokens[length])

        return self._by_prefix(job, row_at)

    def generate(self, prompt: list[int], max_tokens: int, top_k: int, reuse_cache: bool = True) -> Reply:
        return self._complete(prompt, max_tokens=max_tokens, logprobs=top_k)

    def refuse_unknown_ids(self, tokens: list[int]) -> None:
        # It may be SGLang. Any other server may answer anything at a path that it does not know.
        _refuse_ids_that_crash_sglang(self.connection, tokens, InputError)

    def _complete(self, prompt: list[int], **options: Any) -> Reply:
        body = {"model": self.model, "prompt": prompt, "temperature": 0, **NO_PENALTIES, **options}
        return self._reply("/v1/completions", body, len(prompt))


class Vllm(OpenAi):
    owner = "vllm"
    signatures: ClassVar = {"/version": "version"}
    can_bypass_cache = True

    def score(self, job: Scoring) -> Iterator[ReplyRow]:
        options = {"prompt_logprobs": job.top_k, "return_token_ids": True, **_salt(job.reuse_cache)}
        return iter(self._complete(job.tokens, max_tokens=1, **options).rows("prompt")[job.start :])

    def generate(self, prompt: list[int], max_tokens: int, top_k: int, reuse_cache: bool = True) -> Reply:
        return self._complete(
            prompt,
            max_tokens=max_tokens,
            logprobs=top_k,
            return_tokens_as_token_ids=True,
            repetition_penalty=1,
            **_salt(reuse_cache),
        )

    def tokenize(self, text: str) -> list[int]:
        return self.connection.ask("/tokenize", {"model": self.model, "prompt": text})["tokens"]

    def detokenize(self, tokens: list[int]) -> str:
        return self.connection.ask("/detokenize", {"model": self.model, "tokens": tokens})["prompt"]

    read_text = tokenize

    def read_chat(self, messages: Messages) -> list[int]:
        return self.connection.ask("/tokenize", {"model": self.model, "messages": messages})["tokens"]

    def refuse_unknown_ids(self, tokens: list[int]) -> None:
        """vLLM does that itself."""


class SgLang(Engine):
    owner = "sglang"
    signatures: ClassVar = {"/model_info": "model_path", "/get_model_info": "model_path"}
    can_bypass_cache = True

    def score(self, job: Scoring) -> Iterator[ReplyRow]:
        return iter(self._run(job.tokens, 0, job.top_k, job.start, job.reuse_cache).rows("prompt"))

    def generate(self, prompt: list[int], max_tokens: int, top_k: int, reuse_cache: bool = True) -> Reply:
        return self._run(prompt, max_tokens, top_k, -1, reuse_cache)

    def tokenize(self, text: str) -> list[int]:
        return self.connection.ask("/tokenize", {"prompt": text})["tokens"]

    def detokenize(self, tokens: list[int]) -> str:
        return self.connection.ask("/detokenize", {"tokens": tokens, "skip_special_tokens": False})["text"]

    read_text = tokenize

    def read_chat(self, messages: Messages) -> list[int]:
        return self.connection.ask("/tokenize", {"messages": messages})["tokens"]

    def refuse_unknown_ids(self, tokens: list[int]) -> None:
        _refuse_ids_that_crash_sglang(self.connection, tokens, Refusal)

    @cached_property
    def _adapter(self) -> dict[str, Any]:
        """/generate takes no model's name, and would answer for an adapter with its base model."""
        cards = model_cards(self.connection) if self.model else []
        is_adapter = any(card.get("id") == self.model and card.get("parent") for card in cards)
        return {"lora_path": self.model} if is_adapter else {}

    def _run(self, prompt: list[int], max_tokens: int, top_k: int, start: int, reuse_cache: bool) -> Reply:
        sampling = {"max_new_tokens": max_tokens, "temperature": 0, "repetition_penalty": 1, **NO_PENALTIES}
        body = {
            "input_ids": prompt,
            "sampling_params": sampling,
            "return_logprob": True,
            "logprob_start_len": start,
            "top_logprobs_num": top_k,
            **self._adapter,
            **_salt(reuse_cache),
        }
        return self._reply("/generate", body, len(prompt))


class LlamaCpp(Engine):
    owner = "llamacpp"
    signatures: ClassVar = {"/props": "default_generation_settings"}
    can_bypass_cache = True

    def score(self, job: Scoring) -> Iterator[ReplyRow]:
        # One at a time: each prefix then costs one token, where parallel slots would each compute them all.
        return (self._row(job, length) for length in range(job.start + 1, len(job.tokens)))

    def generate(self, prompt: list[int], max_tokens: int, top_k: int, reuse_cache: bool = True) -> Reply:
        options = {"repeat_penalty": 1, "dry_multiplier": 0, **NO_PENALTIES}
        options |= {} if reuse_cache else {"cache_prompt": False}
        return self._complete(prompt, False, n_predict=max_tokens, n_probs=max(top_k, 1), **options)

    def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "content": text, "add_special": True}
        return self.connection.ask("/tokenize", body)["tokens"]

    def detokenize(self, tokens: list[int]) -> str:
        return self.connection.ask("/detokenize", {"model": self.model, "tokens": tokens}, may_fail=True)[
            "content"
        ]

    read_text = tokenize

    def read_chat(self, messages: Messages) -> list[int]:
        body = {"model": self.model, "messages": messages}
        return self.tokenize(self.connection.ask("/apply-template", body)["prompt"])

    def context_length(self) -> int:
        return self.connection.ask("/props")["default_generation_settings"]["n_ctx"]

    def _row(self, job: Scoring, length: int) -> ReplyRow:
        """A forced token is reported with its logprob from before the bias, however unlikely it is."""
        target, top_k = job.tokens[length], max(job.top_k, 1)

        def forcing(token: int | str, count: int) -> ReplyRow | None:
            options = {"logit_bias": [[token, _FORCING_BIAS]], "cache_prompt": job.reuse_cache}
            rows = self._complete(
                job.tokens[:length], token == target, n_predict=1, n_probs=count, **options
            ).generated
            return rows[0] if rows and rows[0].top else None

        with suppress(Refusal):
            if (row := forcing(target, top_k)) and row.chosen.token == target:
                return row
        # A token that holds part of a UTF-8 character cannot be forced: llama.cpp lists nothing, or gives
        # status 500. So force a letter, and look for the target in ever longer lists.
        count = top_k
        while row := forcing("a", count):
            found = next((entry for entry in row.top if entry.token == target), None)
            if found or len(row.top) < count:
                return ReplyRow(found or ListedToken(target), row.top[:top_k])
            count *= _WIDENING
        raise InputError(f"the reply for position {length - 1} has no logprobs")

    def _complete(self, prompt: list[int], may_fail: bool, **options: Any) -> Reply:
        body = {"model": self.model, "prompt": prompt, "temperature": 0, "return_tokens": True, **options}
        return self._reply("/completion", body, len(prompt), may_fail)
