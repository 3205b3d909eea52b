"""Passages as spans to shade, and the data from which the page's script fills in a token's card."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from logitcheck.report.blocks import Passage, Passages, Token, Word
from logitcheck.report.page.scale import power_of_ten
from logitcheck.report.text import counted, number, printable

_SHADES = 4
_LONGEST_TOKEN = 24
_SIGNS = str.maketrans({"\n": "↵", "\t": "⇥"})


class Span(NamedTuple):
    lines: list[str]
    classes: str
    is_compared: bool = False
    is_worst: bool = False


class Shading:
    def __init__(self, block: Passages, most_words: int) -> None:
        self.block, self.passages = block, list(_within(block.passages, most_words))
        self._words = [word for one in self.passages for word in one.words if word.error is not None]
        errors = [word.error for word in self._words if word.error is not None]
        self._powers = _powers(errors, block.level)
        self._edges = [10.0**power for power in self._powers]
        self.has_broken = not all(map(math.isfinite, errors))

    @property
    def legend(self) -> list[str]:
        names = [*map(power_of_ten, self._powers)]
        return [f"< {names[0]}", *(f"≥ {name}" for name in names)]

    @property
    def scope(self) -> str:
        """What is left out, if anything is."""
        block, shown = self.block, len(self._words)
        if shown == block.tokens:
            return ""
        sequences = f", in {len(self.passages):,} of {block.sequences:,} sequences" * (block.sequences > 1)
        return f"Only the worst are shown: {shown:,} of {block.tokens:,} tokens{sequences}."

    @property
    def data(self) -> dict[str, Any]:
        """For each compared word, in the page's order: its position, id and error, then its tokens."""
        named: list[Word | Token] = [*self._words, *(token for word in self._words for token in word.tokens)]
        return {
            "name": self.block.name,
            "texts": {one.id: _shown(one.text) for one in named if one.text},
            "words": [[w.position, w.id, self._error(w), *map(_figures, w.tokens)] for w in self._words],
        }

    def spans(self, passage: Passage) -> Iterator[Span]:
        worst, position = max(passage.words, key=_badness), passage.positions.start
        for word in passage.words:
            yield from _gap(word.position - position)
            position = word.position + 1
            classes = [self._shade(word.error), "id" * (not word.text), "top" * word.changes_top]
            yield Span(
                _shown(word.text).replace("↵", "↵\n").split("\n") if word.text else [str(word.id)],
                " ".join(filter(None, classes)),
                word.error is not None,
                word is worst,
            )
        yield from _gap(passage.positions.stop - position)

    def _shade(self, error: float | None) -> str:
        if error is None:
            return "unjudged"
        return f"s{bisect_right(self._edges, error)}" if math.isfinite(error) else "broken"

    def _error(self, word: Word) -> str:
        error, limit = word.error or 0.0, self.block.limit
        if limit and limit < error < math.inf:
            return f"{number(error)}, {number(error / limit)}x the limit"
        return number(error)


def _powers(errors: Sequence[float], level: float | None) -> list[int]:
    """Where each shade starts. The scale reaches `level`, so that harmless errors stay pale."""
    top = max([error for error in errors if math.isfinite(error)] + [level or 0.0]) or 1.0
    highest = math.floor(math.log10(top))
    return list(range(highest - _SHADES + 1, highest + 1))


def _badness(word: Word) -> float:
    return -math.inf if word.error is None else math.inf if math.isnan(word.error) else word.error


def _within(passages: Sequence[Passage], room: int) -> Iterator[Passage]:
    """The first passages. The last may be cut to the stretch around its worst word."""
    for passage in passages:
        words = passage.words
        if len(words) > room:
            worst = max(range(len(words)), key=lambda index: _badness(words[index]))
            start = min(max(worst - room // 2, 0), len(words) - room)
            passage = passage._replace(words=words[start : start + room])
        yield passage
        if (room := room - len(words)) <= 0:
            return


def _gap(tokens: int) -> list[Span]:
    return [Span([f"… {counted(tokens, 'token')} …"], "gap")] if tokens > 0 else []


def _shown(text: str) -> str:
    return printable(text[: _LONGEST_TOKEN + 1].translate(_SIGNS), _LONGEST_TOKEN)


def _figures(token: Token) -> list[Any]:
    """The id, both logprobs, and their gap or else the side that is only a ceiling."""
    logprobs = [round(value, 4) if math.isfinite(value) else None for value in (token.expected, token.actual)]
    return [token.id, *logprobs, token.at_most or number(token.actual - token.expected)]
