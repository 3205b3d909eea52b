"""Golden records of logprobs: saved responses, MaxText's per-token files, and recordings of a server."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from logitcheck.errors import InputError, reason
from logitcheck.formats.arrays import LOGIT_DTYPES, dtype_name
from logitcheck.formats.golden_record import GoldenRecord, parse_numbers, parse_tokens
from logitcheck.formats.list_file import load_lists, save_lists, stored_columns
from logitcheck.formats.responses.reply import Reply
from logitcheck.formats.responses.shapes import read_replies
from logitcheck.formats.responses.table import chosen_tokens, tabulate
from logitcheck.formats.top_logprobs import TopLogprobs

_SFT_KEY, _GRPO_KEY = "token_log_probs", "maxtext_per_token_logps_no_ckpt_loading"
# Those whose values may be arrays of arrays.
LIST_KEYS = (_SFT_KEY, _GRPO_KEY, "top_ids", "top_logprobs", "input_ids", "attention_mask")


def has_token_logprobs(fields: Mapping[str, Any]) -> bool:
    return _SFT_KEY in fields or _GRPO_KEY in fields


def token_logprob_record(fields: Mapping[str, Any]) -> GoldenRecord:
    """Entry j of the logprobs scores token j + 1. Our own files add the top tokens to MaxText's keys."""
    tokens = fields.get("tokens") or parse_tokens(fields.get("input_ids", []))
    key = _SFT_KEY if _SFT_KEY in fields else _GRPO_KEY
    values = torch.from_numpy(parse_numbers(fields[key], f'"{key}"'))
    if len(tokens) < 2 or len(values) != len(tokens) - 1:
        raise InputError(
            f'"{key}" needs a value for each token but the first: {len(values)} for {len(tokens)}'
        )
    attended = torch.tensor(parse_tokens(fields.get("attention_mask", [1] * len(tokens)))) != 0
    if len(attended) != len(tokens):
        raise InputError(f'"attention_mask" has {len(attended)} values for {len(tokens)} tokens')
    # MaxText multiplies by its mask, which leaves -0.0, or 0 once another program has saved it.
    mask = attended[1:] & attended[:-1] & ((values != 0) | (key != _GRPO_KEY))
    try:
        lists: list[Any] = [fields.get("top_ids"), fields.get("top_logprobs")]
        if None not in lists:
            lists[0] = [parse_tokens(row) for row in lists[0]]
            lists[1] = [parse_numbers(row, '"top_logprobs"').tolist() for row in lists[1]]
        dtype = LOGIT_DTYPES.get(str(fields.get("dtype")), torch.float32)
        side = TopLogprobs(*lists, targets=tokens[1:], target_logprobs=values, dtype=dtype)
    except InputError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f'"top_ids" and "top_logprobs" are not tables of numbers ({reason(error)})'
        ) from error
    prompt = fields.get("prompt")
    return GoldenRecord(prompt if isinstance(prompt, str) else "", tokens, side, mask=mask)


def response_records(response: Any, tokenizer: Any, part: str | None) -> list[GoldenRecord]:
    """A record for each sequence. `part` is as in `TopLogprobs.from_response`, or "all"."""
    return [_reply_record(reply, tokenizer, part) for reply in read_replies(response)]


def _reply_record(reply: Reply, tokenizer: Any, part: str | None) -> GoldenRecord:
    rows = reply.rows(None if part == "all" else part)
    from_prompt = part != "generated" and reply.default_part == "prompt"
    if from_prompt and part == "all":
        rows = [*rows, *reply.generated]
    before = reply.prompt[:1] if from_prompt else reply.prompt
    is_whole = bool(reply.prompt) and reply.prompt_length in (None, len(reply.prompt))
    tokens = chosen_tokens([*before, *rows], tokenizer) if is_whole else None
    side = TopLogprobs.from_table(tabulate(rows, tokenizer))
    is_unread = from_prompt and part is None and bool(reply.generated)
    note = "only the prompts' logprobs were read; FILE:generated has the others" if is_unread else None
    length = reply.prompt_length or len(reply.prompt)
    first = length - len(reply.prompt) if from_prompt else max(length - 1, 0)
    return GoldenRecord("", tokens, side, first=first, note=note)


def token_logprob_fields(side: TopLogprobs) -> dict[str, Any]:
    """A scored prompt under the keys of `token_logprob_record`. What is not known gets the sentinel."""
    columns = {name: column.tolist() for name, column in stored_columns(side).items()}
    lists = {"top_ids": columns["ids"], "top_logprobs": columns["logprobs"]}
    return {"dtype": dtype_name(side.dtype), _SFT_KEY: columns["target_logprobs"], **lists}


def write_list_records(
    path: str | os.PathLike[str], records: Iterable[tuple[str, list[int], TopLogprobs]]
) -> None:
    """Save (prompt, tokens, side) triples as one safetensors file, with their rows end to end."""
    prompts, tokens, sides = zip(*records, strict=True)
    contents = [{"prompt": prompt, "tokens": ids} for prompt, ids in zip(prompts, tokens, strict=True)]
    save_lists(path, TopLogprobs.concat(sides), json.dumps(contents))


def read_list_records(path: str) -> list[GoldenRecord]:
    """If the file has no table of contents, each sequence is a record without tokens."""
    side, contents = load_lists(path)
    flat = side.flatten()
    if not contents:
        length = side.leading[-1] if side.leading else 1
        return [GoldenRecord("", None, flat[at : at + length]) for at in range(0, len(flat), length)]
    records, start = [], 0
    for item in json.loads(contents):
        rows = slice(start, start := start + len(item["tokens"]) - 1)
        records.append(GoldenRecord(item["prompt"], item["tokens"], flat[rows]))
    return records
