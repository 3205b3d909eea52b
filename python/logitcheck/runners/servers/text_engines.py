"""The engines that take only text. Tokens can be sent to them where their text gives the same ids again."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from logitcheck.errors import InputError
from logitcheck.formats.responses.reply import Entry, Reply, Step
from logitcheck.runners.servers.engine import Engine, Scoring, listed_only


class _TextEngine(Engine):
    scores_every_row = False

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

    def _lists(self, job: Scoring) -> Iterator[Step]:
        """A prefix that cannot be sent gives a step with no values."""
        self._prompt(job.tokens)
        # Before the threads start: a tokenizer must not be shared among them.
        texts = {end: self._text(job.tokens[:end]) for end in range(job.start + 1, len(job.tokens))}

        def step_at(length: int) -> Step:
            if (text := texts[length]) is None:
                return Step(Entry(job.tokens[length]), [])
            return listed_only(self._run(text, job.tokens[:length], 1, job.top_k), job.tokens[length])

        return self._by_prefix(job, step_at)

    def generate(self, prompt: list[int], max_tokens: int, top_k: int) -> Reply:
        return self._run(self._prompt(prompt), prompt, max_tokens, top_k)

    @abstractmethod
    def _run(self, text: str, tokens: list[int], max_tokens: int, top_k: int) -> Reply:
        """Generate after `text`, which the server must read as `tokens`."""


class Tgi(_TextEngine):
    signatures: ClassVar = {"/info": "model_id"}

    def score(self, job: Scoring) -> Iterator[Step]:
        # Empty unless the server was started with --enable-prefill-logprobs.
        scored = self.generate(job.tokens, 1, 0).prompt[job.start + 1 :]
        if not job.top_k:
            return iter(scored)
        if not scored:
            return self._lists(job)
        return (Step(own.chosen, listed.top) for own, listed in zip(scored, self._lists(job), strict=True))

    def _run(self, text: str, tokens: list[int], max_tokens: int, top_k: int) -> Reply:
        parameters = {"max_new_tokens": max_tokens, "details": True, "decoder_input_details": True}
        body = {"inputs": text, "parameters": parameters | ({"top_n_tokens": top_k} if top_k else {})}
        reply = self._reply("/generate", body, len(tokens))
        if reply.prompt and [step.chosen.token for step in reply.prompt] != tokens:
            raise InputError("the server reads the text as other token ids: the tokenizers differ")
        return reply


class Ollama(_TextEngine):
    needs_model = True
    signatures: ClassVar = {"/api/version": "version"}

    def score(self, job: Scoring) -> Iterator[Step]:
        return self._lists(job)

    def _run(self, text: str, tokens: list[int], max_tokens: int, top_k: int) -> Reply:
        body = {
            "model": self.model,
            "prompt": text,
            "raw": True,
            "stream": False,
            "logprobs": True,
            "top_logprobs": top_k,
            "options": {"num_predict": max_tokens, "temperature": 0, "repeat_penalty": 1},
        }
        return self._reply("/api/generate", body, len(tokens))
