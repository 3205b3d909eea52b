"""Letting a server write, and judging each of its tokens by the reference."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from logitcheck import ops
from logitcheck.checks.generation.baseline import own_baseline
from logitcheck.checks.generation.experiments import find_causes
from logitcheck.checks.generation.long_prompt import long_text
from logitcheck.checks.generation.prompts import (
    Continuation,
    blank_row_reasons,
    continuation,
    encoded,
    limits_for,
)
from logitcheck.checks.generation.result import Divergence, GenerationResult
from logitcheck.checks.generation.tokenizing import compare_tokenizers, with_reference_tokenizer
from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.formats.arrays import dtype_name
from logitcheck.formats.side import look_up
from logitcheck.logits.blind_spots import SKIPS
from logitcheck.logits.comparison import ComparisonStream
from logitcheck.logits.result import Comparison
from logitcheck.runners.models.calling import Implementation, context_length
from logitcheck.runners.models.loading import token_decoder
from logitcheck.runners.models.prompts import attention_window
from logitcheck.runners.models.scoring import score_positions
from logitcheck.runners.servers.server import Server
from logitcheck.traces.facts import text_config
from logitcheck.verdict.limits import LOGIT_LIMITS, PROFILES, STATISTICS, Limits
from logitcheck.verdict.skip import Skip, checked_skip

# Noise of mean KL x moves the gap between two likely tokens by about sqrt(2x), and hardly ever this far.
_DEVIATIONS = 5
_NEAR_CHOICES = 2  # the end of a text may be the reference's second choice, in a near tie
_LOGPROB_ACCURACY = 1e-5  # of a float32 logprob as a server prints it
_SKIPS = (*SKIPS, "length", "window", "tokenizer", "chat_template")


def check_generation(
    server: Server,
    reference: Implementation,
    prompts: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    max_tokens: int = 64,
    top_k: int = 20,
    baseline: Implementation | None = None,
    tie_margin: float | None = None,
    skip: Skip = None,
    decode: Callable[[int], str] | None = None,
    limits: Limits | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> GenerationResult:
    """Let a server continue each prompt greedily, and score its text with a reference model.

    The reference reads the server's own tokens, so the check goes on where the two would choose differently.
    Before that, the server's tokenizer and chat template are compared with `server.tokenizer`, or else with
    the tokenizer that was saved with the reference.

    Args:
        server: The server under test.
        reference: A torch module, or a function from a list of token ids to logits.
        prompts: Texts, lists of token ids without padding, or a tokenizer's output, of which what its
            `attention_mask` hides is left out. By default, a few short texts and one of up to 512 tokens. If
            the model has a sliding window that no prompt passes, a prompt that does is added.
        max_tokens: How many tokens to generate after each prompt.
        top_k: How many of each position's likeliest tokens to ask the server for.
        baseline: A trusted module or function at the server's precision, whose error sets the limits. With
            neither this nor `limits`, a `reference` that is a module is run in `server.dtype` for that, or
            in float32 if it has that dtype already. A function gets the profile of `server.dtype`.
        tie_margin: A token that the reference puts at most so many nats below its own choice is a near tie,
            and one further down is an error. By default, 5 times the root of twice the limit on the mean KL.
        skip: What to leave out on purpose: "tokenizer", "chat_template", "window", "length" (for a server
            that stops before `max_tokens`), or any name that `compare` takes.
        decode: A function from a token id to its text, for the report. By default, the tokenizer's.
        limits: Limits on the logprobs. A profile or a limit on a statistic replaces the default baseline.
        progress: Called with the work done and its total.

    Returns:
        The verdict, with the generated tokens and those that the reference would not have chosen.

    Raises:
        InputError: The server cannot be reached, refuses a prompt, or has another vocabulary.

    Examples:
        >>> result = lc.check_generation(lc.Server(url), reference, [token_ids], max_tokens=16)
        >>> result.passed, len(result.generated[0]), result.errors
        (True, 16, [])
    """
    if tie_margin is not None and not 0 <= tie_margin < math.inf:
        raise InputError(f"tie_margin must be a finite number of 0 or more, not {tie_margin}")
    skip, limits = checked_skip(skip, _SKIPS), Limits.given(LOGIT_LIMITS, limits)
    server = with_reference_tokenizer(server, reference)
    if decode is None and server.tokenizer is not None:
        decode = token_decoder(server.tokenizer)
    given = encoded(server, prompts, reference)
    seen = compare_tokenizers(server, given, prompts is not None, skip)
    if not server.takes_ids and any(cause.kind == "tokenizer" for cause in seen.causes):
        return GenerationResult(None, [], 0.0, [], seen)  # its logprobs would be those of other tokens
    if baseline is None and not any(name in limits for name in ("profile", *STATISTICS)):
        baseline = own_baseline(reference, server.dtype)
        skip |= {"baseline"}  # a server that runs the same code may equal this baseline exactly

    texts, names = [], [prompt.text for prompt in given if prompt.text is not None]
    for index, prompt in enumerate(given):
        with prefixed(f"prompt {index}"):
            texts.append(continuation(server, prompt, max_tokens, top_k))
        if progress is not None:
            progress(index + 1, 2 * len(given))
    window = None if "window" in skip else attention_window(reference)
    if long := long_text(server, reference, texts, prompts is None, window, max_tokens, top_k, seen):
        texts, names = [*texts, long], [*names, "a long text"]
    longest = max(text.positions.stop for text in texts)
    seen.resolution.append(f"The longest text has {longest:,} tokens. A fault that needs more may not show.")
    seen.gaps += blank_row_reasons(texts, limits)

    judge = _Judge(reference, baseline, top_k, limits_for(server, limits, texts), skip.intersection(SKIPS))
    stream, divergences = judge.stream(), list[Divergence]()
    for index, text in enumerate(texts):
        with prefixed(f"prompt {index}"), as_input_error():
            divergences += _divergences(index, text, judge.add(stream, text), decode)
            is_short = len(text.top) < max_tokens and "length" not in skip
            if is_short and (text.is_cut or not _has_ended(text, server, reference)):
                seen.gaps.append(_early_stop(index, text, max_tokens))
        if progress is not None:
            progress(len(texts) + index + 1, 2 * len(texts))
    with as_input_error():
        comparison = stream.finish(
            lengths=[len(text.top) for text in texts],
            first_positions=[text.positions.start for text in texts],
            sequence_names=names if len(names) == len(texts) else None,
            input_ids=[text.tokens for text in texts],
            decode=decode,
        )
    if comparison.failures:
        causes, seen.hints = find_causes(server, texts, comparison, judge.one)
        seen.causes += causes
    if tie_margin is None:
        mean_kl = comparison.limits.get("mean_kl", PROFILES[dtype_name(server.dtype)]["mean_kl"])
        tie_margin = _DEVIATIONS * math.sqrt(2 * mean_kl)
    tokens = [text.tokens[text.positions.start + 1 :] for text in texts]
    return GenerationResult(comparison, divergences, tie_margin, tokens, seen)


class _Judge:
    """Sets a server's logprobs beside the reference's and the baseline's."""

    def __init__(
        self,
        reference: Implementation,
        baseline: Implementation | None,
        top_k: int,
        limits: Limits,
        skip: Skip,
    ) -> None:
        self.stream = partial(ComparisonStream, top_k=max(top_k, 1), limits=limits, skip=skip)

        @lru_cache(1)  # the experiments ask for the same text twice
        def scored(tokens: tuple[int, ...], positions: range) -> list[Any]:
            models = reference, baseline
            return [
                None if model is None else score_positions(model, [*tokens], positions) for model in models
            ]

        self._scored = scored

    def add(self, stream: ComparisonStream, text: Continuation) -> Any:
        """Returns the reference's logits."""
        expected, baseline = self._scored(tuple(text.tokens), text.positions)
        stream.add(text.top, expected, baseline=baseline)
        return expected

    def one(self, text: Continuation) -> Comparison:
        self.add(stream := self.stream(), text)
        return stream.finish()


def _has_ended(text: Continuation, server: Server, reference: Implementation) -> bool:
    """Whether the context is full, or the last or next token ends a text: some servers leave that out."""
    if len(text.tokens) >= (context_length(reference) or math.inf):
        return True
    ends = set(getattr(server.tokenizer, "all_special_ids", ()))
    for source in (server.tokenizer, text_config(reference), getattr(reference, "generation_config", None)):
        ids = getattr(source, "eos_token_id", None)
        ends.update([ids] if isinstance(ids, int) else ids or ())
    if not ends or text.tokens[-1] in ends:
        return bool(ends)
    after: Any = score_positions(reference, text.tokens, range(len(text.tokens) - 1, len(text.tokens)))
    return not ends.isdisjoint(ops.topk_logprobs(after, _NEAR_CHOICES).indices[0].tolist())


def _early_stop(prompt: int, text: Continuation, max_tokens: int) -> str:
    if text.is_cut:
        reason = "then comes one whose id cannot be told from its text. Use other prompts"
    else:
        reason = "the server stopped where no known token ends a text. Give the tokenizer, a lower max_tokens"
    return f'Prompt {prompt} has only {len(text.top)} of {max_tokens} tokens: {reason}, or skip="length".'


def _divergences(
    prompt: int, text: Continuation, expected: Any, decode: Callable[[int], str] | None
) -> Iterator[Divergence]:
    chosen = torch.tensor(text.tokens[text.positions.start + 1 :])
    best, preferred = (values[:, 0].cpu() for values in ops.topk_logprobs(expected, 1))
    gaps = best - ops.logprobs(expected, chosen.to(expected.device)).cpu()
    sketch = text.top.sketch(1, None)
    own = look_up(chosen[:, None], sketch.top_ids, sketch.top_logprobs)[:, 0]
    for row in (preferred != chosen).nonzero()[:, 0].tolist():
        token, other = int(chosen[row]), int(preferred[row])
        word, other_word = (None, None) if decode is None else (decode(token), decode(other))
        is_overruled = bool(sketch.top_logprobs[row].max() > own[row] + _LOGPROB_ACCURACY)
        yield Divergence(
            prompt, text.positions[row], token, other, word, other_word, float(gaps[row]), is_overruled
        )
