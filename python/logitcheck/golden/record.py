"""Recording a model's logits as a golden file."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from logitcheck.checks.fingerprint import fingerprint
from logitcheck.errors import InputError, prefixed
from logitcheck.formats.golden_fingerprints import write_fingerprint_records
from logitcheck.formats.golden_jsonl import write_jsonl_records
from logitcheck.formats.golden_record import one_sequence
from logitcheck.formats.prompts import JSON_SUFFIXES, is_unicode
from logitcheck.models.calling import Implementation, call_for_logits, context_length
from logitcheck.models.prompts import LONG_PROMPT, SHORT_PROMPTS


def writes_fingerprints(path: str | os.PathLike[str]) -> bool:
    """Whether the name asks for fingerprints, and not for JSON Lines."""
    name = os.fspath(path).lower()
    if not name.endswith(".safetensors") and not name.removesuffix(".gz").endswith(JSON_SUFFIXES):
        raise InputError(f"{path}: end the name in .safetensors for fingerprints, or .jsonl for all logits")
    return name.endswith(".safetensors")


def record_golden(
    path: str | os.PathLike[str],
    model: Implementation,
    tokenizer: Any,
    prompts: Sequence[str] | None = None,
    *,
    top_k: int = 20,
    progress: Callable[[int, int], None] | None = None,
) -> list[int]:
    """Store `model`'s logits for `prompts`, and return the number of tokens in each.

    A name ending in .safetensors gets fingerprints; .jsonl or .jsonl.gz gets all logits in MaxText's
    layout. `model` is a module or a function, as in `check_golden`. `tokenizer` needs only `encode`
    and `decode`. `progress` is called with the tokens done and their total.
    """
    as_fingerprints = writes_fingerprints(path)
    encoded = _default_prompts(model, tokenizer) if prompts is None else _encode(prompts, tokenizer)
    lengths = [len(tokens) for _, tokens in encoded]

    def records() -> Iterator[tuple[str, list[int], torch.Tensor]]:
        done = 0
        for index, (prompt, tokens) in enumerate(encoded):
            with prefixed(f"prompt {index}"):
                logits = one_sequence(call_for_logits(model, tokens), len(tokens))
            yield prompt, tokens, logits
            done += len(tokens)
            if progress is not None:
                progress(done, sum(lengths))

    if as_fingerprints:
        fingerprints = (
            (prompt, tokens, fingerprint(logits, top_k=top_k)) for prompt, tokens, logits in records()
        )
        write_fingerprint_records(path, fingerprints)
    else:
        write_jsonl_records(path, records())
    return lengths


def _encode(prompts: Sequence[str], tokenizer: Any) -> list[tuple[str, list[int]]]:
    if isinstance(prompts, str) or not prompts:
        raise InputError("prompts must be a list of one or more strings")
    encoded = []
    for index, prompt in enumerate(prompts):
        if not is_unicode(prompt):
            raise InputError(f"prompt {index} is not valid Unicode")
        if not (tokens := list(tokenizer.encode(prompt))):
            raise InputError(f"prompt {index} has no tokens")
        encoded.append((prompt, tokens))
    return encoded


def _default_prompts(model: Implementation, tokenizer: Any) -> list[tuple[str, list[int]]]:
    limit = context_length(model)
    return [
        (prompt, tokens)
        if limit is None or len(tokens) <= limit
        else (tokenizer.decode(tokens[:limit]), tokens[:limit])
        for prompt, tokens in _encode([*SHORT_PROMPTS, LONG_PROMPT], tokenizer)
    ]
