"""Recording a model's logits as a golden file."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from logitcheck.errors import InputError, prefixed
from logitcheck.formats.golden_fingerprints import write_fingerprint_records
from logitcheck.formats.golden_jsonl import write_jsonl_records
from logitcheck.formats.golden_lists import write_list_records
from logitcheck.formats.golden_record import one_sequence
from logitcheck.formats.prompts import JSON_SUFFIXES
from logitcheck.logits.comparison import WeakCheckWarning
from logitcheck.logits.fingerprint import fingerprint
from logitcheck.runners.models.calling import call_for_logits, context_length
from logitcheck.runners.models.prompts import LONG_PROMPT, SHORT_PROMPTS, attention_window, unreached_window
from logitcheck.runners.models.scoring import Scorer
from logitcheck.runners.servers.server import Server
from logitcheck.traces.facts import text_config

_SURROGATE = re.compile("[\ud800-\udfff]")  # half of a character, which a JSON escape can spell
_PAST_THE_WINDOW = 64
# The longest default prompt takes 4 GB of memory as float32, or a file of 3 GB as text.
_MOST_LOGITS_TO_REDUCE, _MOST_LOGITS_AS_TEXT = 2**30, 2**28


def writes_fingerprints(path: str | os.PathLike[str]) -> bool:
    """Whether the name asks for fingerprints, and not for JSON Lines."""
    name = os.fspath(path).lower()
    if not name.endswith(".safetensors") and not name.removesuffix(".gz").endswith(JSON_SUFFIXES):
        raise InputError(f"{path}: end the name in .safetensors for fingerprints, or .jsonl for all logits")
    return name.endswith(".safetensors")


def record_golden(
    path: str | os.PathLike[str],
    model: Scorer,
    tokenizer: Any,
    prompts: Sequence[str] | None = None,
    *,
    top_k: int = 20,
    progress: Callable[[int, int], None] | None = None,
) -> list[int]:
    """Run a model on some prompts, and store its logits as a golden file for `check_golden`.

    If no prompt is longer than the sliding window in the model's config, a `WeakCheckWarning` says so.

    Args:
        path: The file to write. A name that ends in `.safetensors` gets fingerprints, and one that ends in
            `.jsonl` or `.jsonl.gz` gets every logit in MaxText's layout. Of a server, either gets logprobs.
        model: A module that takes ids of shape `[1, positions]`, a function from a list of ids to their
            logits, or a `Server`.
        tokenizer: Anything with `encode` and `decode`. For a server, None means the server's own.
        prompts: The texts to run. The default is three short ones and one of about 500 tokens. That one is
            cut to the model's context, or repeated until it is 64 tokens longer than the sliding window, if
            that takes at most 2^30 logits (2^28 for JSON).
        top_k: How many of the likeliest tokens a fingerprint keeps, or a server is asked for.
        progress: Called with the number of tokens done, and their total.

    Returns:
        The number of tokens in each prompt.

    Examples:
        >>> from types import SimpleNamespace
        >>> model, tokenizer = torch.nn.Embedding(256, 256), SimpleNamespace(encode=str.encode)
        >>> lc.record_golden("golden.safetensors", model, tokenizer, ["Hello, world", "Bye"])
        [12, 3]
    """
    as_fingerprints = writes_fingerprints(path)
    tokenizer = model if tokenizer is None and isinstance(model, Server) else tokenizer
    most_logits = _MOST_LOGITS_TO_REDUCE if as_fingerprints else _MOST_LOGITS_AS_TEXT
    encoded = (
        _default_prompts(model, tokenizer, most_logits) if prompts is None else _encode(prompts, tokenizer)
    )
    lengths = [len(tokens) for _, tokens in encoded]

    def records() -> Iterator[tuple[str, list[int], Any]]:
        done = 0

        def report(rows: int, _: int = 0) -> None:
            if progress is not None:
                progress(done + rows, sum(lengths))

        for index, (prompt, tokens) in enumerate(encoded):
            with prefixed(f"prompt {index}"):
                if isinstance(model, Server):
                    rows: Any = model.score(tokens, top_k, progress=report)
                else:
                    rows = one_sequence(call_for_logits(model, tokens), len(tokens))
            yield prompt, tokens, rows
            report(len(tokens))
            done += len(tokens)

    if as_fingerprints and isinstance(model, Server):
        write_list_records(path, records())
    elif as_fingerprints:
        fingerprints = (
            (prompt, tokens, fingerprint(logits, top_k=top_k)) for prompt, tokens, logits in records()
        )
        write_fingerprint_records(path, fingerprints)
    else:
        write_jsonl_records(path, records())
    for message in unreached_window(model, max(lengths)):
        warnings.warn(f"{message} Record a longer prompt.", WeakCheckWarning, stacklevel=2)
    return lengths


def _encode(prompts: Sequence[str], tokenizer: Any) -> list[tuple[str, list[int]]]:
    is_list = not isinstance(prompts, str | Mapping)  # a tokenizer's output would give its keys
    if not (is_list and len(prompts) and all(isinstance(prompt, str) for prompt in prompts)):
        raise InputError(
            "prompts must be a list of one or more strings, not token ids or a tokenizer's output"
        )
    encoded = []
    for index, prompt in enumerate(prompts):
        if _SURROGATE.search(prompt):
            raise InputError(f"prompt {index} is not valid Unicode")
        if not (tokens := list(tokenizer.encode(prompt))):
            raise InputError(f"prompt {index} has no tokens")
        encoded.append((prompt, tokens))
    return encoded


def _default_prompts(model: Scorer, tokenizer: Any, most_logits: int) -> list[tuple[str, list[int]]]:
    """The long one is repeated until it crosses the model's attention window, if its logits would fit."""
    limit, window = context_length(model), attention_window(model)
    *encoded, (prompt, tokens) = _encode([*SHORT_PROMPTS, LONG_PROMPT], tokenizer)
    wanted = (window or 0) + _PAST_THE_WINDOW
    if window and len(tokens) < wanted <= most_logits // getattr(text_config(model), "vocab_size", 1):
        ((prompt, tokens),) = _encode(["\n\n".join([LONG_PROMPT] * (wanted // len(tokens) + 2))], tokenizer)
        limit = min(limit or wanted, wanted)
    return [
        (text, ids) if limit is None or len(ids) <= limit else (tokenizer.decode(ids[:limit]), ids[:limit])
        for text, ids in [*encoded, (prompt, tokens)]
    ]
