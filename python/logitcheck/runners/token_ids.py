"""Sequences of token ids as callers give them: lists, arrays, or a tokenizer's output with its padding."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress, islice, takewhile
from typing import Any

import torch

from logitcheck.errors import InputError
from logitcheck.traces.facts import text_config

# How often a token must repeat at one end to be taken for padding: a pad or end token, and any other.
_KNOWN_RUN, _UNKNOWN_RUN = 2, 4


def token_list(token_ids: Any) -> list[int]:
    """One sequence of ids, from a list, an array, or a batch of one."""
    if isinstance(token_ids, str):
        raise InputError("give token ids, not text; a tokenizer's encode or Server.encode makes them")
    with suppress(TypeError, ValueError, RuntimeError):
        ids = torch.as_tensor([*token_ids] if isinstance(token_ids, Iterator) else token_ids)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        is_whole = not ids.is_floating_point() and ids.dtype != torch.bool
        if ids.ndim == 1 and is_whole and min(tokens := ids.tolist(), default=-1) >= 0:
            return tokens
    raise InputError("a sequence of token ids must be one list of whole numbers, none of them negative")


def unpadded(sequences: Any, sides: Iterable[Any], most: int | None = None) -> list[list[int]]:
    """Each sequence without what its attention mask hides. Padding that has no mask is refused.

    `sequences` is a tokenizer's output, or holds such outputs or bare ids. `sides` are the models, servers
    and tokenizers that may know the pad token.
    """
    found, bare = [], {}
    given = [sequences] if isinstance(sequences, Mapping) else sequences
    for index, (ids, mask) in enumerate(islice((row for one in given for row in _rows(one)), most)):
        tokens = token_list(ids)
        if mask is None:
            bare[index] = tokens
        found.append(tokens if mask is None else _unmasked(tokens, mask))
    _refuse_padding(bare, {token for side in sides for token in _pad_tokens(side)})
    return found


def _rows(given: Any) -> Iterable[tuple[Any, Any]]:
    """The ids of each sequence, and its mask or None."""
    if not isinstance(given, Mapping):
        return [(given, None)]
    if "input_ids" not in given:
        raise InputError(f"a tokenizer's output must hold input_ids, but this holds {list(given)}")
    ids, masks = given["input_ids"], given.get("attention_mask")
    if not len(ids) or not getattr(ids[0], "ndim", isinstance(ids[0], Sequence)):
        return [(ids, masks)]
    if masks is not None and len(masks) != len(ids):
        raise InputError("attention_mask must have the shape of input_ids")
    return zip(ids, [None] * len(ids) if masks is None else masks, strict=True)


def _unmasked(tokens: list[int], mask: Any) -> list[int]:
    mask = torch.as_tensor(mask)
    if mask.shape != (len(tokens),):
        raise InputError("attention_mask must have the shape of input_ids")
    if not mask.any() or not set(kept := mask.tolist()) <= {0, 1}:
        raise InputError("attention_mask must hold only 0 and 1, with a 1 in every sequence")
    return list(compress(tokens, kept))


def _pad_tokens(side: Any) -> Iterator[int]:
    """The end token counts too, since a tokenizer that has no pad token is usually given that one."""
    for holder in (side, text_config(side), getattr(side, "tokenizer", None)):
        for name in ("pad_token_id", "eos_token_id"):
            ids = getattr(holder, name, None)
            yield from (one for one in (ids if isinstance(ids, list) else [ids]) if isinstance(one, int))


def _refuse_padding(sequences: Mapping[int, list[int]], pad_tokens: Collection[int]) -> None:
    """A text repeats tokens too, such as spaces, but it also has those elsewhere than at its ends."""
    runs, inner = [], set[int]()
    for index, tokens in sequences.items():
        first, last = (len([*takewhile(end[0].__eq__, end)]) for end in (tokens, tokens[::-1]))
        inner.update(tokens if first == len(tokens) else tokens[first:-last])
        runs += [(index, "starts", first, tokens[0]), (index, "ends", last, tokens[-1])]
    for index, verb, length, token in runs:
        if length >= _KNOWN_RUN if token in pad_tokens else length >= _UNKNOWN_RUN and token not in inner:
            raise InputError(
                f"sequence {index} {verb} with token {token} {length} times, which looks like padding; give "
                "the tokenizer's whole output, whose attention_mask says what to leave out. If those tokens "
                'are meant, give {"input_ids": ids, "attention_mask": mask} with a mask of ones'
            )
