"""The probes, cut to fit the models' configs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from logitcheck.checks.model.probes.landmarks import Landmark
from logitcheck.checks.model.probes.probe import Batch, Probe
from logitcheck.checks.model.probes.tokens import Tokens
from logitcheck.errors import InputError
from logitcheck.traces.recording import Step

PROBES = ("short", "inputs", "causal", "batched", "padded", "decode", "chunked", "long", "backward")
_ONLY_ALONE = ("causal",)
_ONLY_PAIRED = ("short", "backward")

# Primes, so that no tile is filled exactly and the token axis can be told from the others by its size.
_SEQUENCES, _SHORT, _MEDIUM, _BEYOND = 3, 37, 23, 43
_PADDING = (0, 5, 14)
_CHUNKS = (13, 11, 13)
_DECODE_STEPS = 6
_LONGEST_OVERRUN = 1024
_EXACT_IN_BFLOAT16 = 256  # the last position that a 16-bit float holds exactly


def chosen_probes(names: Sequence[str] | str | None, *, is_alone: bool, has_inputs: bool) -> list[str]:
    usable = [name for name in PROBES if name not in (_ONLY_PAIRED if is_alone else _ONLY_ALONE)]
    names = usable if names is None else [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in usable:
            check = "a model against itself" if is_alone else "two models"
            raise InputError(f"{name!r} is not a probe of {check}; those are {', '.join(usable)}")
    chosen = [name for name in usable if (has_inputs if name == "inputs" else name in names)]
    if not chosen:
        raise InputError("no probe is chosen and no inputs are given, so nothing would be compared")
    return chosen


class Catalogue:
    """Makes the probes for a pair of models or, with `is_alone`, for a model against itself.

    `suspects` are ids that the short probe must hold. `may_overrun` allows a run past the stated length.
    """

    def __init__(
        self,
        tokens: Tokens,
        landmarks: Sequence[Landmark],
        *,
        suspects: Sequence[int],
        max_tokens: int,
        is_alone: bool,
        may_overrun: bool,
    ) -> None:
        self._tokens, self._suspects, self._is_alone = tokens, suspects, is_alone
        self._end = min([max_tokens, *(mark.position for mark in landmarks if mark.kind == "end")])
        self._overruns = may_overrun and self._end <= min(_LONGEST_OVERRUN, max_tokens - _BEYOND)
        marks = [mark for mark in landmarks if mark.kind != "end"]
        # Rotary scaling may depend on the length by design, so past it a model need not agree with itself.
        if is_alone:
            self._end = min([self._end, *(mark.position for mark in marks if mark.kind == "rotary")])
            marks = [mark for mark in marks if mark.kind == "window"]
        self._crossed = sorted(
            {mark.position for mark in marks if mark.position + _DECODE_STEPS <= self._end}
        )
        self.out_of_reach = [mark for mark in marks if max_tokens - _DECODE_STEPS < mark.position]

    def probes(self, name: str) -> list[Probe]:
        makers: dict[str, Callable[[], Iterator[Probe]]] = {
            "short": self._short,
            "causal": self._causal,
            "batched": self._batched,
            "padded": self._padded,
            "decode": self._decode,
            "chunked": self._chunked,
            "long": self._long,
            "backward": self._backward,
        }
        return [replace(probe, landmarks=self._crossed) for probe in makers[name]()]

    def _short(self) -> Iterator[Probe]:
        batch = self._batch(1, _SHORT)
        suspects = self._suspects[: batch.ids.shape[1] // 2]
        batch.ids[0, batch.ids.shape[1] - len(suspects) :] = torch.tensor(suspects, dtype=torch.long)
        yield Probe("short", "short sequence", batch.whole(), batch.counted)

    def _causal(self) -> Iterator[Probe]:
        batch = self._batch(1, _SHORT)
        yield _blind_to_future("causal", "no token sees the future", batch, batch.ids.shape[1] // 2 + 1)

    def _batched(self) -> Iterator[Probe]:
        batch = self._batch(_SEQUENCES, _MEDIUM)
        yield self._probe("batched", "batch", batch, batch.whole(), batch.alone())

    def _padded(self) -> Iterator[Probe]:
        batch = self._left_padded(_MEDIUM)
        yield self._probe("padded", "left-padded batch", batch, batch.whole(), batch.alone())

    def _decode(self) -> Iterator[Probe]:
        batch = self._batch(_SEQUENCES, 11 + _DECODE_STEPS)
        yield self._decoding("cached decoding", batch, _DECODE_STEPS)
        padded = self._decoding("cached decoding of a padded batch", self._left_padded(_MEDIUM + 2), 2)
        yield replace(padded, is_optional=self._is_alone)
        lengths = {position: position + _DECODE_STEPS // 2 + 1 for position in self._crossed}
        # A cache may have a size that no config names, and a prefill of whole tiles a path of its own.
        if max([0, *self._crossed]) < _EXACT_IN_BFLOAT16 <= self._end - _DECODE_STEPS:
            lengths[_EXACT_IN_BFLOAT16] = _EXACT_IN_BFLOAT16 + _DECODE_STEPS
        for position, length in lengths.items():
            title = f"cached decoding across position {position}"
            yield self._decoding(title, self._batch(1, length), _DECODE_STEPS)

    def _chunked(self) -> Iterator[Probe]:
        batch = self._batch(1, _SHORT)
        ends = [batch.ids.shape[1] * sum(_CHUNKS[: count + 1]) // _SHORT for count in range(len(_CHUNKS))]
        probe = self._probe("chunked", "chunked prefill", batch, batch.in_pieces(ends), batch.whole())
        yield replace(probe, is_optional=self._is_alone)

    def _long(self) -> Iterator[Probe]:
        batch = self._batch(1, max([_EXACT_IN_BFLOAT16, *self._crossed]) + _BEYOND)
        length = batch.ids.shape[1]
        if self._is_alone:
            pieces = batch.in_pieces([length * 3 // 7, length - length // 16, length])
            yield Probe(
                "long", "long sequence, in chunks", pieces, batch.counted, batch.whole(), is_optional=True
            )
        else:
            yield Probe("long", "long sequence", batch.whole(), batch.counted)
        if self._overruns and not self._is_alone:
            batch = Batch(self._tokens.batch(1, max(_EXACT_IN_BFLOAT16, self._end) + _BEYOND))
            yield Probe("long", "past the stated length", batch.whole(), batch.counted, is_optional=True)

    def _backward(self) -> Iterator[Probe]:
        batch = self._batch(2, 19)
        yield Probe("backward", "backward", batch.whole(), batch.counted, backward=True)

    def _batch(self, sequences: int, length: int) -> Batch:
        return Batch(self._tokens.batch(sequences, min(length, self._end)))

    def _left_padded(self, length: int) -> Batch:
        ids = self._batch(_SEQUENCES, length).ids
        padding = torch.tensor(_PADDING)[:, None] * ids.shape[1] // length
        return Batch(ids, torch.arange(ids.shape[1]) >= padding)

    def _decoding(self, title: str, batch: Batch, steps: int) -> Probe:
        length = batch.ids.shape[1]
        pieces = batch.in_pieces(list(range(max(length - steps, 1), length + 1)))
        return self._probe("decode", title, batch, pieces, batch.whole())

    def _probe(self, name: str, title: str, batch: Batch, steps: list[Step], plain: list[Step]) -> Probe:
        return Probe(name, title, steps, batch.counted, plain if self._is_alone else None)


def probe_of_tokens(batch: Batch, *, is_alone: bool) -> Probe:
    """For the user's own ids or text."""
    if is_alone and len(batch.ids) == 1 and batch.mask is None:
        return _blind_to_future("inputs", "your inputs", batch, (batch.ids.shape[1] + 1) // 2)
    return Probe("inputs", "your inputs", batch.whole(), batch.counted, batch.alone() if is_alone else None)


def _blind_to_future(name: str, title: str, batch: Batch, cut: int) -> Probe:
    start = Batch(batch.ids, (torch.arange(batch.ids.shape[1]) < cut)[None])
    whole, alone = (
        replace(step, arguments={"input_ids": step.arguments["input_ids"]})
        for step in (*start.whole(), *start.alone())
    )
    return Probe(name, title, [whole], start.counted, [alone])
