"""What a response says about one sequence, in no engine's own terms."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from logitcheck.errors import InputError

PARTS = ("prompt", "generated")
OTHER_FORMATS = "logprobs in another format can be given to logitcheck.TopLogprobs(ids, logprobs)"


class MissingTokensError(InputError):
    """A response has logprobs for only some of its tokens, and does not say for which."""


class ListedToken(NamedTuple):
    """A token, by id or by spelling or both, and its logprob. Whatever the server left out is None."""

    token: int | None = None
    spelling: bytes | None = None
    logprob: float | None = None
    is_doubtful: bool = False  # the server may have reported another token under this id
    fragment: bytes | None = None  # another reading of its text, as a piece of a character


class ReplyRow(NamedTuple):
    """One token of the sequence, and the likeliest tokens in its place."""

    chosen: ListedToken
    top: list[ListedToken]
    why_blank: str | None = None  # completes the sentence "The server has no logprobs for ..."


@dataclass(frozen=True)
class Reply:
    prompt: list[ReplyRow] = field(default_factory=list)  # with the first token, which has no logprobs
    generated: list[ReplyRow] = field(default_factory=list)
    prompt_length: int | None = None  # as the server counted; more than `prompt` holds if that starts late

    @property
    def default_part(self) -> str:
        is_scored = any(row.top or row.chosen.logprob is not None for row in self.prompt[1:])
        return "prompt" if is_scored else "generated"

    def rows(self, part: str | None) -> list[ReplyRow]:
        """The rows of the prompt or of the generated text, which line up with rows of logits."""
        if part not in (None, *PARTS):
            raise InputError(f'part must be "prompt" or "generated", not {part!r}')
        if (part or self.default_part) == "generated":
            if not self.generated:
                raise InputError(f"the response has no logprobs{' of generated tokens' if part else ''}")
            return self.generated
        if self.default_part != "prompt":
            raise InputError("the response has no logprobs of the prompt")
        return self.prompt[1:]


def whole_number(value: Any) -> int:
    """An id, a count or a byte. JSON keys are strings, and tables save 7 as 7.0."""
    number = float(value)
    if isinstance(value, bool) or not (0 <= number < 2**31 and number.is_integer()):
        raise ValueError(f"{value!r} is not an id or a count")
    return int(number)


def logprob(value: Any) -> float | None:
    """Strict JSON spells NaN and the infinities as strings."""
    if isinstance(value, bool):
        raise ValueError(f"{value!r} is not a logprob")
    return None if value is None else float(value)
