"""What a comparison keeps so that a page can show its text. Nothing is decoded until a page is asked for."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from logitcheck.formats.arrays import as_tensor
from logitcheck.logits.layout import RowLayout
from logitcheck.logits.rows import Rows
from logitcheck.logits.top_tokens import Decode, token_text, top_tokens
from logitcheck.report.blocks import Word

_WINDOW = 128
_MOST_SHOWN, _MOST_SEQUENCES = 8192, 64
# Up to here, keeping every row's top tokens (150 bytes) is cheaper than choosing among them.
_MOST_STORED = 32768
_PROMPT_TOKENS = 64  # shown before the first row
_ONSET = 100  # the error sets in where it first comes within this factor of its peak


class Window(NamedTuple):
    sequence: int
    rows: range  # flat
    first_position: int


class Excerpt:
    """Both sides' top tokens in the worst windows of rows, and the ids of the text there, if known."""

    def __init__(self, rows: Rows, layout: RowLayout, decode: Decode | None, input_ids: Any) -> None:
        self._layout, self._decode = layout, decode
        self._ids = dict(enumerate(_checked_ids(input_ids, layout)))
        self._kl, self._counted, self._sides = rows.errors.kl, rows.counted, (rows.expected, rows.actual)
        self._stored_rows: np.ndarray | None = None
        if len(rows.counted) > _MOST_STORED:
            windows = self._windows()
            self._stored_rows = np.sort(
                np.concatenate([np.arange(w.rows.start, w.rows.stop) for w in windows])
            )
            stored = torch.from_numpy(self._stored_rows)
            self._sides = rows.expected[stored], rows.actual[stored]
            self._ids = {s: self._ids[s].copy() for s in {w.sequence for w in windows} & set(self._ids)}

    @property
    def has_inputs(self) -> bool:
        return bool(self._ids)

    def sequences(self) -> Iterator[tuple[int, list[Word]]]:
        """The worst first, each with its words in order."""
        windows, decode = self._windows(), None if self._decode is None else cache(self._decode)
        for sequence in dict.fromkeys(window.sequence for window in windows):
            own = sorted((w for w in windows if w.sequence == sequence), key=lambda w: w.rows.start)
            words = [word for window in own for word in self._words(window, decode)]
            yield sequence, _without_padding(self._in_context(sequence, words, decode))

    def __getstate__(self) -> dict[str, Any]:
        """`decode` is often a lambda, which cannot be pickled, so its answers take its place."""
        if self._decode is None:
            return vars(self)
        words = [word for _, words in self.sequences() for word in words]
        texts = {w.id: w.text for w in words} | {token.id: token.text for w in words for token in w.tokens}
        return vars(self) | {"_decode": texts.get}

    def _windows(self) -> list[Window]:
        """The worst first, with the one in which the worst sequence's error sets in."""
        lengths = np.array(self._layout.lengths)
        counts, ends = -(-lengths // _WINDOW), lengths.cumsum()
        sequence = np.repeat(np.arange(len(lengths)), counts)
        offset = (np.arange(len(sequence)) - (counts.cumsum() - counts)[sequence]) * _WINDOW
        start = (ends - lengths)[sequence] + offset
        kl = np.where(self._counted.numpy(), np.maximum(self._kl.numpy(), 0), -1)
        peak = np.nan_to_num(np.maximum.reduceat(kl, start), nan=np.inf, posinf=np.inf)
        order = np.argsort(-peak, kind="stable")[: min(int((peak >= 0).sum()), _MOST_SHOWN)].tolist()
        onset = int(((sequence == sequence[order[0]]) & (peak >= peak[order[0]] / _ONSET)).argmax())
        windows, sequences, room = [], set(), _MOST_SHOWN
        for index in dict.fromkeys([order[0], onset, *order]):
            own = int(sequence[index])
            rows = range(start[index], min(start[index] + _WINDOW, ends[own]))
            sequences.add(own)
            if (room := room - len(rows)) < 0 or len(sequences) > _MOST_SEQUENCES:
                break
            windows.append(Window(own, rows, self._layout.positions_of(own).start + int(offset[index])))
        return windows

    def _words(self, window: Window, decode: Decode | None) -> Iterator[Word]:
        rows = np.arange(window.rows.start, window.rows.stop)
        places = rows if self._stored_rows is None else self._stored_rows.searchsorted(rows)
        firsts = (side.top_ids[places, 0].tolist() for side in self._sides)
        columns = self._kl.numpy()[rows].tolist(), self._counted.numpy()[rows], *firsts
        found = zip(top_tokens(*self._sides, places, decode), *columns, strict=True)
        for position, (tokens, kl, counts, expected, actual) in enumerate(found, window.first_position):
            token = int(self._ids[window.sequence][position]) if self._ids else expected
            word = Word(position, token, token_text(decode, token) if token >= 0 else None)
            if counts and math.isnan(kl):
                yield word._replace(error=kl)
            elif counts:
                yield word._replace(
                    error=kl, tokens=tokens, changes_top=expected != actual and min(expected, actual) >= 0
                )
            elif self._ids and token >= 0:
                yield word

    def _in_context(self, sequence: int, words: list[Word], decode: Decode | None) -> list[Word]:
        """With the end of the prompt before the first row, and the token after the last."""
        if not self._ids:
            return words
        ids, positions = self._ids[sequence], self._layout.positions_of(sequence)
        before = range(positions.start)[-_PROMPT_TOKENS:] if words[0].position == positions.start else ()
        after = range(positions.stop, len(ids))[:1] if words[-1].position == positions[-1] else ()
        prompt, following = (
            [Word(at, int(ids[at]), token_text(decode, int(ids[at]))) for at in part]
            for part in (before, after)
        )
        return [*prompt, *words, *following]


def _checked_ids(input_ids: Any, layout: RowLayout) -> list[np.ndarray]:
    """A copy of each sequence's ids, from its position 0. There may be one more than there are rows."""
    if input_ids is None:
        return []
    if isinstance(input_ids, list | tuple) and input_ids and np.ndim(_on_host(input_ids[0])):
        sequences = [_on_host(ids) for ids in input_ids]
    else:
        whole = np.atleast_1d(_on_host(input_ids))
        sequences = list(whole.reshape(math.prod(whole.shape[:-1]), whole.shape[-1]))
    if len(sequences) != len(layout.lengths):
        raise ValueError(
            f"input_ids has {len(sequences)} sequences, but the logits have {len(layout.lengths)}"
        )
    for index, ids in enumerate(sequences):
        positions = layout.positions_of(index)
        if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
            raise TypeError("input_ids must be integer token ids, in a sequence for each of the logits'")
        if positions and len(ids) - positions.stop not in (0, 1):
            raise ValueError(f"input_ids has {len(ids)} ids where the logits have {positions.stop} positions")
    return sequences


def _on_host(ids: Any) -> np.ndarray:
    ids = as_tensor(ids)
    return np.array(ids.detach().cpu().numpy() if isinstance(ids, torch.Tensor) else ids)


def _without_padding(words: list[Word]) -> list[Word]:
    """A run of one token that was not compared says nothing."""
    runs = (list(run) for _, run in groupby(words, lambda word: (word.error is None, word.id)))
    return [word for run in runs if run[0].error is not None or len(run) == 1 for word in run]
