"""Finding the logprobs in each engine's response. The keys that are present decide, not a name."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from logitcheck.errors import InputError, reason
from logitcheck.formats.responses.chunks import looks_like_events, streamed_responses
from logitcheck.formats.responses.reply import (
    OTHER_FORMATS,
    ListedToken,
    MissingTokensError,
    Reply,
    ReplyRow,
    logprob,
    whole_number,
)

_ID_AS_TEXT = re.compile(r"token_id:(\d+)")
_BYTES_AS_TEXT = re.compile(r"bytes: ?(.*\\x[0-9a-f]{2}.*)", re.DOTALL)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_DRAFTED = "the tokens that speculative decoding drafted"
_KEYS = (
    *("choices", "outputs", "meta_info", "completion_probabilities", "tokens_predicted"),
    *("details", "logprobs", "done", "response", "error"),
)


def looks_like_response(fields: Mapping[str, Any]) -> bool:
    return any(fields.get(key) is not None for key in _KEYS)


def read_replies(response: Any) -> list[Reply]:
    """Every sequence in parsed JSON, an engine's object, a list of those, or the text of a stream."""
    if isinstance(response, str) and looks_like_events(response):
        response = [*streamed_responses(response.split("\n"))]
    if isinstance(response, str | bytes):
        raise InputError("the response is text; parse it with json.loads first")
    try:
        responses = response if isinstance(response, list | tuple) else [response]
        replies = [reply for one in responses for reply in _replies(one)]
    except InputError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"the logprobs in the response are malformed ({reason(error)})") from error
    if not replies:
        raise InputError("the response holds no sequence")
    return replies


def error_message(response: Any) -> str | None:
    """What a server says went wrong."""
    error = _get(response, "error") or _get(response, "detail") or _get(response, "message")
    message = _get(error, "message") or error
    return None if message is None else plain_line(str(message))


def plain_line(text: str) -> str:
    """A server's words without colours, line breaks or anything else that a terminal would act on."""
    return " ".join("".join(x if x.isprintable() else " " for x in _COLOUR_CODE.sub("", text)).split())


def _replies(response: Any) -> list[Reply]:
    # A line of OpenAI's or vLLM's batch output wraps the response.
    response = _get(_get(response, "response"), "body") or response
    if _get(response, "error") or _get(response, "object") == "error":
        raise InputError(f"the response is an error: {error_message(response)}")
    if (choices := _get(response, "choices")) is not None:
        return [_openai(response, choice, is_only=len(choices) == 1) for choice in choices]
    if (outputs := _get(response, "outputs")) is not None:
        return [_vllm_offline(response, output) for output in outputs or [None]]
    if (meta_info := _get(response, "meta_info")) is not None:
        return [_sglang(meta_info)]
    if (details := _get(response, "details")) is not None:
        return [_tgi(details)]
    if _get(response, "completion_probabilities") is not None or _count(response, "tokens_predicted"):
        return [_llama_cpp(response)]
    if (content := _get(response, "logprobs")) is not None or _get(response, "done"):
        return [_ollama(response, content or ())]
    raise _unknown_shape()


def _unknown_shape() -> InputError:
    return InputError(
        f"the response has no logprobs in a known shape; a server must be asked for them, and {OTHER_FORMATS}"
    )


def _get(value: Any, name: str) -> Any:
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _count(value: Any, name: str) -> int | None:
    return None if (found := _get(value, name)) is None else whole_number(found)


def _from_text(text: str | None, value: Any) -> ListedToken:
    if text is None:
        return ListedToken(logprob=logprob(value))
    if match := _ID_AS_TEXT.fullmatch(text):
        return ListedToken(whole_number(match[1]), None, logprob(value))
    if match := _BYTES_AS_TEXT.fullmatch(text):
        return ListedToken(None, match[1].encode().decode("unicode_escape").encode("latin-1"), logprob(value))
    # A piece of a character decodes to the replacement character, or to nothing.
    return ListedToken(
        None, None if "\ufffd" in text else text.encode(errors="replace") or None, logprob(value)
    )


def _from_latin_1(text: str | None, value: Any) -> ListedToken:
    """SGLang's completions spell a piece of a character with one letter for each byte."""
    entry = _from_text(text, value)
    with suppress(UnicodeEncodeError):
        data = (text or "").encode("latin-1")
        if "\ufffd" in data.decode(errors="replace"):
            return entry._replace(fragment=data)
    return entry


def _entry(item: Any) -> ListedToken:
    """An object with some of `id`, `token` or `text`, `bytes`, and `logprob` or `prob`."""
    text = _get(item, "token") or _get(item, "text")
    if isinstance(item, str | float | int | list) or not isinstance(text, str | None):
        raise _unknown_shape()
    value = _get(item, "logprob")
    if value is None and (probability := _get(item, "prob")):
        value = math.log(float(probability))
    entry = _from_text(text, value)
    data = bytes(map(whole_number, _get(item, "bytes") or ()))
    # Ollama's bytes for a piece of a character are those of the replacement character.
    if data and "\ufffd".encode() not in data and entry.token is None:
        entry = entry._replace(spelling=data)
    return entry if _get(item, "id") is None else entry._replace(token=whole_number(_get(item, "id")))


def _chat_rows(items: Iterable[Any]) -> list[ReplyRow]:
    """OpenAI's chat shape, which llama.cpp and Ollama share."""
    return [
        ReplyRow(
            _entry(item), [_entry(top) for top in _get(item, "top_logprobs") or _get(item, "top_probs") or ()]
        )
        for item in items
    ]


def _without_joined_pieces(rows: list[ReplyRow]) -> list[ReplyRow]:
    """vLLM spells the last piece of a character as the whole character, which may be another token's text.

    So after a token without a text, only ASCII spellings are trusted.
    """

    def alone(entry: ListedToken) -> ListedToken:
        is_sure = entry.token is not None or (entry.spelling or b"").isascii()
        return entry if is_sure else entry._replace(spelling=None)

    return rows[:1] + [
        ReplyRow(alone(row.chosen), [*map(alone, row.top)]) if before.chosen[:2] == (None, None) else row
        for before, row in pairwise(rows)
    ]


def _without_drafts(rows: list[ReplyRow]) -> list[ReplyRow]:
    """llama.cpp gives a drafted token no list, and a logprob of 0 that it never computed."""
    if not any(row.top for row in rows):
        return rows
    return [
        ReplyRow(row.chosen._replace(logprob=None), [], _DRAFTED)
        if not row.top and row.chosen.logprob == 0
        else row
        for row in rows
    ]


def _with_tokens(rows: list[ReplyRow], tokens: Sequence[Any] | None) -> list[ReplyRow]:
    """The rows with the ids that the response lists apart from them."""
    if not tokens:
        return rows
    if rows and len(rows) != len(tokens):
        raise InputError(f"the response has {len(tokens)} tokens but logprobs for {len(rows)}")
    return [
        row._replace(chosen=row.chosen._replace(token=whole_number(token)))
        for row, token in zip(rows or [ReplyRow(ListedToken(), [])] * len(tokens), tokens, strict=True)
    ]


def _openai(response: Any, choice: Any, is_only: bool) -> Reply:
    """Chat and legacy completions, with the fields that vLLM adds."""
    logprobs, usage = _get(choice, "logprobs"), _get(response, "usage")
    prompt_ids = _get(choice, "prompt_token_ids") or _get(response, "prompt_token_ids")
    length = len(prompt_ids) if prompt_ids else _count(usage, "prompt_tokens") if is_only else None
    generated_count = _count(usage, "completion_tokens") or 0
    prompt: list[ReplyRow] = []
    if (content := _get(logprobs, "content")) is not None:
        rows = _chat_rows(content)
        is_llama_cpp = any(_get(item, "id") is not None for item in content)
        if is_llama_cpp and is_only and generated_count > len(rows):
            raise _missing_tokens(generated_count, len(rows))
        rows = _without_drafts(rows) if is_llama_cpp else _without_joined_pieces(rows)
    else:
        rows = _without_joined_pieces(_completion_rows(logprobs)) if _get(logprobs, "tokens") else []
        starts_unscored = bool(rows) and rows[0].chosen.logprob is None and not rows[0].top
        if len(rows) != generated_count and (starts_unscored or length == len(rows) - generated_count):
            if length is None and generated_count:
                raise InputError("the choices echo their prompts without saying where those end")
            prompt, rows = rows[:length], rows[length or len(rows) :]
    if ranked := _get(choice, "prompt_logprobs") or _get(response, "prompt_logprobs"):
        prompt = _vllm_rows(ranked, prompt_ids)
    generated = _with_tokens(rows, _get(choice, "token_ids")) if rows else []
    return Reply(_with_tokens(prompt, prompt_ids), generated, length)


def _completion_rows(logprobs: Any) -> list[ReplyRow]:
    texts, values = _get(logprobs, "tokens"), _get(logprobs, "token_logprobs")
    lists = _get(logprobs, "top_logprobs") or [None] * len(texts)
    top_k = min((len(top) for top in lists if top), default=0)
    is_sglang = set(_get(logprobs, "text_offset") or ()) == {-1}
    entry, rows = _from_latin_1 if is_sglang else _from_text, []
    for text, value, listed in zip(texts, values, lists, strict=True):
        top = dict(listed or {})
        if len(top) > top_k and top.get(text) == min(top.values()):  # the chosen token, added to the top k
            del top[text]
        rows.append(ReplyRow(entry(text, value), [entry(*item) for item in top.items()]))
    return rows


def _vllm_offline(response: Any, output: Any) -> Reply:
    prompt_ids = _get(response, "prompt_token_ids")
    prompt = _vllm_rows(_get(response, "prompt_logprobs") or [], prompt_ids)
    generated = _vllm_rows(_get(output, "logprobs") or [], _get(output, "token_ids"))
    return Reply(_with_tokens(prompt, prompt_ids), generated, len(prompt_ids) if prompt_ids else None)


def _vllm_rows(positions: Iterable[Any], tokens: Sequence[Any] | None) -> list[ReplyRow]:
    """vLLM's `{id: Logprob}`: the chosen token, and then the top k, among which it may be."""
    lists = [{whole_number(key): item for key, item in (listed or {}).items()} for listed in positions]
    if lists and tokens and len(lists) != len(tokens):
        raise InputError(f"the response has {len(tokens)} tokens but logprobs for {len(lists)}")
    top_k = min((len(listed) for listed in lists if listed), default=0)
    rows = []
    for index, listed in enumerate(lists):
        entries = {
            token: _from_text(_get(item, "decoded_token"), _get(item, "logprob"))._replace(token=token)
            for token, item in listed.items()
        }
        top = [token for token, item in listed.items() if (_count(item, "rank") or 0) <= top_k]
        chosen = whole_number(tokens[index]) if tokens else next(iter(listed.keys() - top or listed), None)
        known = ListedToken() if chosen is None else entries.get(chosen, ListedToken(chosen))
        rows.append(ReplyRow(known, [entries[token] for token in top]))
    return rows


def _sglang(meta_info: Any) -> Reply:
    def entry(triple: Sequence[Any]) -> ListedToken:
        text = triple[2] if len(triple) > 2 else None
        return _from_text(text, triple[0])._replace(token=whole_number(triple[1]))

    def rows(prefix: str) -> list[ReplyRow]:
        chosen = _get(meta_info, f"{prefix}_token_logprobs") or []
        if not chosen:  # asked for no new tokens, it lists the likeliest next ones all the same
            return []
        lists = _get(meta_info, f"{prefix}_top_logprobs") or [None] * len(chosen)
        return [
            ReplyRow(entry(triple), [entry(item) for item in top or ()])
            for triple, top in zip(chosen, lists, strict=True)
        ]

    def confirmed(row: ReplyRow) -> ReplyRow:
        """SGLang echoes the vocabulary's last id as 0, so only the top list can confirm a 0."""
        if row.chosen.token != 0:
            return row
        equals = [top for top in row.top if top.logprob == row.chosen.logprob]
        return ReplyRow(equals[0] if len(equals) == 1 else row.chosen._replace(is_doubtful=True), row.top)

    return Reply([*map(confirmed, rows("input"))], rows("output"), _count(meta_info, "prompt_tokens"))


def _tgi(details: Any) -> Reply:
    tokens = _get(details, "tokens") or []
    lists = _get(details, "top_tokens") or [()] * len(tokens)
    prompt = [ReplyRow(_entry(item), []) for item in _get(details, "prefill") or ()]
    generated = [ReplyRow(_entry(item), [*map(_entry, top)]) for item, top in zip(tokens, lists, strict=True)]
    return Reply(prompt, generated, len(prompt) or None)


def _ollama(response: Any, content: Iterable[Any]) -> Reply:
    """It counts the token that ends a text but does not list it. Some releases drop tokens with no text."""
    rows = _chat_rows(content)
    generated = (_count(response, "eval_count") or 0) - (_get(response, "done_reason") == "stop")
    if generated > max(len(rows), 1):
        raise _missing_tokens(generated, len(rows), "ask for logprobs, and for fewer tokens at a time")
    return Reply([], rows, _count(response, "prompt_eval_count"))


def _llama_cpp(response: Any) -> Reply:
    rows = _without_drafts(_chat_rows(_get(response, "completion_probabilities") or []))
    tokens = [whole_number(token) for token in _get(response, "tokens") or ()]
    if tokens and len(tokens) != len(rows):
        rows = _aligned_with(rows, tokens)
    elif (generated := _count(response, "tokens_predicted") or 0) > len(rows) > 0:
        raise _missing_tokens(generated, len(rows))
    return Reply([], rows, _count(response, "tokens_evaluated"))


def _aligned_with(rows: list[ReplyRow], tokens: list[int]) -> list[ReplyRow]:
    """One row for each token, although llama.cpp lists none for a token that ends inside a character.

    A row that could belong to either of two tokens is left out.
    """

    def first_fits(ordered: Iterable[ReplyRow], places: Iterable[int]) -> list[int | None]:
        remaining = iter(places)
        return [next((at for at in remaining if tokens[at] == row.chosen.token), None) for row in ordered]

    earliest = first_fits(rows, range(len(tokens)))
    latest = first_fits(reversed(rows), reversed(range(len(tokens))))[::-1]
    if None in earliest:
        raise InputError("the response's logprobs are not those of its tokens")
    found = {first: row for row, first, last in zip(rows, earliest, latest, strict=True) if first == last}
    return [found.get(at, ReplyRow(ListedToken(token), [])) for at, token in enumerate(tokens)]


def _missing_tokens(
    generated: int, listed: int, advice: str = "ask llama.cpp's /completion with return_tokens"
) -> InputError:
    return MissingTokensError(
        f"the response has logprobs for {listed} of its {generated} tokens and does not say for which; "
        f"{advice}"
    )
