"""Letting a server write, and judging each of its tokens by the reference."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from logitcheck import ops
from logitcheck.checks.generation.prompts import Continuation, continuation, encoded, limits_for
from logitcheck.checks.generation.result import Divergence, GenerationResult
from logitcheck.errors import InputError, as_input_error, prefixed
from logitcheck.formats.arrays import dtype_name
from logitcheck.formats.side import look_up
from logitcheck.logits.blind_spots import SKIPS
from logitcheck.logits.comparison import ComparisonStream
from logitcheck.runners.models.calling import Implementation, context_length
from logitcheck.runners.models.scoring import score_positions
from logitcheck.runners.servers.server import Server
from logitcheck.traces.facts import text_config
from logitcheck.verdict.limits import PROFILES, Limits
from logitcheck.verdict.skip import Skip, checked_skip

# Noise of mean KL x moves the gap between two likely tokens by about sqrt(2x), and hardly ever this far.
_DEVIATIONS = 5
_NEAR_CHOICES = 2  # a near tie may have ended the text


def check_generation(
    server: Server,
    reference: Implementation,
    prompts: Sequence[Any] | None = None,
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
    """Let `server` continue each prompt greedily, and score its text with `reference`.

    The reference follows the server's tokens, so the check goes on past a divergence. `reference` and
    `baseline`, a trusted run at the server's precision, are modules or functions of a list of ids. A prompt
    is a text or a list of ids. A token that the reference puts up to `tie_margin` nats below its own choice
    is a near tie, and one further down an error. By default the margin follows from the limit on the mean KL.
    `skip` is as in `compare`, and may also be "length", for a server that stops before `max_tokens`.

    >>> result = lc.check_generation(lc.Server(url), reference, [token_ids], max_tokens=16)
    >>> result.passed, len(result.generated[0]), result.errors
    (True, 16, [])
    """
    if tie_margin is not None and not 0 <= tie_margin < math.inf:
        raise InputError(f"tie_margin must be a finite number of 0 or more, not {tie_margin}")
    skip, early_stops = checked_skip(skip, (*SKIPS, "length")), []
    given, texts, limits = encoded(server, prompts), [], limits_for(server, limits)
    stream = ComparisonStream(top_k=max(top_k, 1), limits=limits, skip=skip.intersection(SKIPS))
    divergences: list[Divergence] = []
    for index, prompt in enumerate(given):
        with prefixed(f"prompt {index}"), as_input_error():
            texts.append(text := continuation(server, prompt, max_tokens, top_k))
            expected = score_positions(reference, text.tokens, text.positions)
            floor = None if baseline is None else score_positions(baseline, text.tokens, text.positions)
            stream.add(text.top, expected, baseline=floor)
            is_short = len(text.top) < max_tokens and "length" not in skip
            if is_short and (text.is_cut or not _has_ended(text, server, reference)):
                early_stops.append(_early_stop(index, text, max_tokens))
        divergences += _divergences(index, text, expected, decode)
        if progress is not None:
            progress(index + 1, len(given))
    names = [prompt.text for prompt in given if prompt.text is not None]
    with as_input_error():
        comparison = stream.finish(
            lengths=[len(text.top) for text in texts],
            first_positions=[text.positions.start for text in texts],
            sequence_names=names if len(names) == len(given) else None,
            input_ids=[text.tokens for text in texts],
            decode=decode,
        )
    if tie_margin is None:
        mean_kl = comparison.limits.get("mean_kl", PROFILES[dtype_name(server.dtype)]["mean_kl"])
        tie_margin = _DEVIATIONS * math.sqrt(2 * mean_kl)
    tokens = [text.tokens[text.positions.start + 1 :] for text in texts]
    return GenerationResult(comparison, divergences, tie_margin, tokens, early_stops)


def _has_ended(text: Continuation, server: Server, reference: Implementation) -> bool:
    """At the end of the context, or on a token that ends a text. Some servers leave that token out."""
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
    own = look_up(torch.stack([preferred, chosen], -1), sketch.top_ids, sketch.top_logprobs)
    for row in (preferred != chosen).nonzero()[:, 0].tolist():
        token, other = int(chosen[row]), int(preferred[row])
        word, other_word = (None, None) if decode is None else (decode(token), decode(other))
        is_overruled = bool(own[row, 0] > own[row, 1])
        yield Divergence(
            prompt, text.positions[row], token, other, word, other_word, float(gaps[row]), is_overruled
        )
