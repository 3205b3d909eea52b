"""Whether a server makes the same ids of a text and of a conversation as the reference's tokenizer does.

The rest of the check sends ids, so it would never meet a fault here, while every user who sends text does.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from logitcheck.checks.generation.prompts import Prompt
from logitcheck.checks.generation.result import Observations
from logitcheck.errors import InputError
from logitcheck.runners.models.loading import load_tokenizer
from logitcheck.runners.models.prompts import LONG_PROMPT, SHORT_PROMPTS
from logitcheck.runners.servers.engine import Messages, Reading
from logitcheck.runners.servers.server import Server
from logitcheck.verdict.gate import Cause, Gate

# Where pre-tokenizers and normalisers differ. Each is short, since Ollama tells only a count.
_TEXTS = (
    *SHORT_PROMPTS,
    "Steps:\n\n1. Mix",
    " She'll pay $1,234,567.89, WON'T she?!",
    "if x:\r\n\treturn  {'a_b': camelCase}   \n\n\n",
    "Привет, नमस्ते, cafe\u0301 ﬁ ２ 🙂",  # noqa: RUF001
    *LONG_PROMPT.split("\n\n")[:3],
)
_QUESTION = {"role": "user", "content": "What is the capital of France?"}
_CHATS: tuple[Messages, ...] = (
    [_QUESTION],
    [{"role": "system", "content": "Be brief."}, _QUESTION],
    [_QUESTION, {"role": "assistant", "content": "Paris."}, {"role": "user", "content": "And of Peru?"}],
)
_SHOWN_TOKENS, _SHOWN_CHARS = 6, 40


def with_reference_tokenizer(server: Server, reference: object) -> Server:
    """If the server has no tokenizer, give it the one that was saved with the reference."""
    name = getattr(reference, "name_or_path", None)
    if server.tokenizer is None and name:
        with suppress(InputError):
            return server.with_tokenizer(load_tokenizer(str(name)))
    return server


def compare_tokenizers(
    server: Server, prompts: Sequence[Prompt], is_given: bool, skip: Collection[str]
) -> Observations:
    """`is_given` says that the prompts are the caller's. A server with another vocabulary is refused."""
    found, tokenizer = Observations(), server.tokenizer
    if tokenizer is None:
        found.resolution.append(
            "The reference has no tokenizer, so the server's and its chat template were not compared."
        )
        return found
    for prompt in prompts:
        server.check_tokenizer(prompt.tokens, prompt.text or tokenizer.decode(prompt.tokens))
    if "tokenizer" not in skip:
        own = [prompt.text for prompt in prompts if prompt.text is not None and is_given]
        _compare_texts(server, own, found)
    if "chat_template" not in skip and getattr(tokenizer, "chat_template", None):
        _compare_chats(server, found)
    return found


def _compare_texts(server: Server, own: list[str], found: Observations) -> None:
    tokenizer, compared, differences = server.tokenizer, 0, []
    for text, expected in _encodings(tokenizer, [*dict.fromkeys([*own, *_TEXTS])]):
        if (actual := server.read_text(text)) is None:
            continue
        compared += 1
        if _agree(actual, expected):
            continue
        sentence = _difference(tokenizer, repr(text[:_SHOWN_CHARS]), actual, expected)
        if not _agree(actual, _by_its_file(tokenizer, text)):
            differences.append(sentence)
        else:  # the server is not at fault, so this counts only in the caller's own prompts
            sentence += " The server follows the model's tokenizer.json there, and transformers does not."
            if text in own:
                differences.append(sentence)
            else:
                found.warnings.append(
                    f"The tokenizers differ on a text that is not among your prompts. {sentence}"
                )
    _conclude(found, "tokenizer", compared, differences)


def _compare_chats(server: Server, found: Observations) -> None:
    tokenizer, compared, differences = server.tokenizer, 0, []
    for messages in _CHATS:
        try:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception:  # a template may refuse a role, with an error of its own choice
            continue
        if (actual := server.read_chat(messages)) is None:
            continue
        compared += 1
        expected = tokenizer.encode(text, add_special_tokens=False)
        # The same text in other ids is the tokenizer's fault.
        is_same_text = isinstance(actual, list) and tokenizer.decode(actual) == tokenizer.decode(expected)
        if not (_agree(actual, expected) or (is_same_text and found.causes)):
            roles = ", ".join(message["role"] for message in messages)
            differences.append(_difference(tokenizer, f"a conversation ({roles})", actual, expected))
    _conclude(found, "chat_template", compared, differences)


def _conclude(found: Observations, kind: str, compared: int, differences: list[str]) -> None:
    what = kind.replace("_", " ")
    if not compared:
        found.resolution.append(f"The server does not show its {what}, so that was not compared.")
        return
    found.gates.append(Gate(f"{kind}_differences", len(differences), 0))
    if differences:
        message = (
            f"the server's {what} is not the reference's. {differences[0]} "
            f'If that is meant, give skip="{kind}".'
        )
        found.causes.append(Cause(kind, message, {"differences": len(differences), "compared": compared}))


def _encodings(tokenizer: Any, texts: list[str]) -> Iterator[tuple[str, list[int]]]:
    for text in texts:
        try:
            tokens = list(tokenizer.encode(text))
        except Exception:  # a tokenizer for a small alphabet may raise anything on other letters
            continue
        yield text, tokens


def _by_its_file(tokenizer: Any, text: str) -> list[int] | None:
    """transformers builds some tokenizers from their class's defaults, and ignores parts of their file."""
    with suppress(ImportError, AttributeError, OSError, ValueError):
        from tokenizers import Tokenizer
        from transformers.utils import cached_file

        if path := cached_file(tokenizer.name_or_path, "tokenizer.json", local_files_only=True):
            return Tokenizer.from_file(path).encode(text).ids
    return None


def _agree(actual: Reading, expected: list[int] | None) -> bool:
    return expected is not None and actual in (expected, len(expected))


def _difference(tokenizer: Any, what: str, actual: Reading, expected: list[int]) -> str:
    if isinstance(actual, int):
        return f"The server makes {actual} tokens of {what}, and the reference {len(expected)}."
    if actual == expected[:1] + expected:
        return f"The server doubles the first token of {what}: look for a BOS that is added twice."
    at = next(at for at, (one, other) in enumerate(zip_longest(actual, expected)) if one != other)

    def shown(tokens: list[int]) -> str:
        return " ".join(repr(tokenizer.decode([x])) for x in tokens[at : at + _SHOWN_TOKENS]) or "nothing"

    return (
        f"From token {at} of {what} on, the server has {shown(actual)} and the reference {shown(expected)}."
    )
