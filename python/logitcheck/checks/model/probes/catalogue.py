"""The probes, cut to fit the models' configs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from logitcheck.checks.model.probes.lengths import LengthSetting
from logitcheck.checks.model.probes.probe import Probe, TokenBatch, with_optional_positions
from logitcheck.checks.model.probes.tokens import TokenSource
from logitcheck.checks.model.probes.training import Labels, training_probe
from logitcheck.errors import InputError
from logitcheck.traces.recording import Step

PROBES = (
    *("short", "inputs", "causal", "batched", "repeated", "special", "padded"),
    *("decode", "chunked", "reordered", "long", "positions", "packed", "backward", "training"),
)
_ONLY_SELF_CHECK = ("causal",)
_ONLY_PAIRED = ("short", "special", "positions", "backward", "training")
ONLY_DECODERS = ("reordered", "positions", "packed")

# Primes, so that no tile is filled exactly and the token axis can be told from the others by its size.
_SEQUENCES, _SHORT, _MEDIUM, _BEYOND = 3, 37, 23, 43
_TRAINED, _REPEATED, _SPREAD = 19, 17, 41
_OF_TOKENS = Labels()
_PADDING = (0, 5, 14)
_CHUNKS = (13, 11, 13)
_DECODE_STEPS = 6
_LONGEST_OVERRUN = 1024
_EXACT_IN_BFLOAT16 = 256  # the last position that a 16-bit float holds exactly


def chosen_probes(names: Sequence[str] | str | None, *, is_self_check: bool, has_inputs: bool) -> list[str]:
    usable = [name for name in PROBES if name not in (_ONLY_PAIRED if is_self_check else _ONLY_SELF_CHECK)]
    names = usable if names is None else [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in usable:
            check = "a model against itself" if is_self_check else "two models"
            raise InputError(f"{name!r} is not a probe of {check}; those are {', '.join(usable)}")
    chosen = [name for name in usable if (has_inputs if name == "inputs" else name in names)]
    if not chosen:
        raise InputError("no probe is chosen and no inputs are given, so nothing would be compared")
    return chosen


class Catalogue:
    """Makes the probes for a pair of models or, with `is_self_check`, for a model against itself.

    Args:
        suspects: Ids that the short probe must hold.
        longest_whole: The longest sequence that is worth its time only to reach a far position.
        longest_backward: The longest sequence whose backward pass fits in memory.
        may_overrun: Whether a sequence may be longer than the config states.
    """

    def __init__(
        self,
        tokens: TokenSource,
        lengths: Sequence[LengthSetting],
        *,
        suspects: Sequence[int] = (),
        max_tokens: int,
        longest_whole: float = math.inf,
        longest_backward: float = math.inf,
        is_self_check: bool = False,
        labels: Labels | None = _OF_TOKENS,
        may_overrun: bool = False,
    ) -> None:
        self._tokens, self._suspects, self._is_self_check = tokens, suspects, is_self_check
        self._longest_whole, self._longest_backward, self._labels = longest_whole, longest_backward, labels
        self._stated_end = min((one.position for one in lengths if one.kind == "end"), default=None)
        self._end = min(max_tokens, self._stated_end or max_tokens)
        self._overruns = may_overrun and self._end <= min(_LONGEST_OVERRUN, max_tokens - _BEYOND)
        limits = [one for one in lengths if one.kind != "end"]
        self._rotary_limits = [one.position for one in limits if one.kind == "rotary"]
        # Rotary scaling may depend on the length by design, so past it a model need not agree with itself.
        if is_self_check:
            self._end = min([self._end, *self._rotary_limits])
            limits = [one for one in limits if one.kind == "window"]
        self._crossed = sorted({one.position for one in limits if one.position + _DECODE_STEPS <= self._end})
        self._windows = {one.position: one for one in limits if one.kind == "window"}
        reachable = range(max_tokens - _DECODE_STEPS + 1, (self._stated_end or 1 << 62) - _DECODE_STEPS)
        self._out_of_reach = [one for position, one in self._windows.items() if position in reachable]

    def probes(self, name: str) -> list[Probe]:
        return [replace(probe, key_positions=self._crossed) for probe in getattr(self, f"_{name}")()]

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

    def _repeated(self) -> Iterator[Probe]:
        """Two calls of one shape, with no reset between them, so that left-over state spoils the second."""
        batch = self._batch(2, _REPEATED)
        first, second = batch.alone()
        counted = batch.counted & torch.tensor([[not self._is_self_check], [True]])
        yield Probe(
            "repeated", "second call", [first, second], counted, [second] if self._is_self_check else None
        )

    def _special(self) -> Iterator[Probe]:
        batch = TokenBatch(self._tokens.with_rare(self._batch(1, _SHORT).ids, 2))
        yield Probe("special", "special and last ids", batch.whole(), batch.counted)

    def _padded(self) -> Iterator[Probe]:
        batch = self._left_padded(_MEDIUM)
        yield self._probe("padded", "left-padded batch", batch, batch.whole(), batch.alone())
        batch = TokenBatch(batch.ids, batch.counted.flip(1))
        yield self._probe(
            "padded", "right-padded batch", batch, [batch.plain()], batch.alone(has_positions=False)
        )

    def _decode(self) -> Iterator[Probe]:
        batch = self._batch(_SEQUENCES, 11 + _DECODE_STEPS)
        yield self._decoding("cached decoding", batch, _DECODE_STEPS)
        padded = self._decoding("cached decoding of a padded batch", self._left_padded(_MEDIUM + 2), 2)
        yield replace(padded, is_optional=self._is_self_check)
        decodings = {
            position: (position + _DECODE_STEPS // 2 + 1, _DECODE_STEPS) for position in self._crossed
        }
        # A cache may have a size that no config names, and a prefill of whole tiles may take another kernel.
        if max([0, *self._crossed]) < _EXACT_IN_BFLOAT16 <= self._end - _DECODE_STEPS:
            decodings[_EXACT_IN_BFLOAT16] = _EXACT_IN_BFLOAT16 + 2, 2
        for position, (length, steps) in decodings.items():
            title = f"cached decoding across position {position}"
            yield self._decoding(title, self._batch(1, length), steps)

    def _chunked(self) -> Iterator[Probe]:
        batch = self._batch(1, _SHORT)
        pieces = batch.in_pieces(self._chunk_ends(batch))
        yield replace(
            self._probe("chunked", "chunked prefill", batch, pieces, batch.whole()),
            is_optional=self._is_self_check,
        )

    def _reordered(self) -> Iterator[Probe]:
        batch, order = self._batch(_SEQUENCES, 8), torch.arange(_SEQUENCES).roll(1)
        prefill, step = batch.in_pieces([batch.ids.shape[1] - 1, batch.ids.shape[1]])
        assert step.grid is not None
        grid = replace(step.grid, places=step.grid.places[order])
        step = replace(
            step, arguments={"input_ids": step.arguments["input_ids"][order]}, grid=grid, order=order
        )
        title = "decoding after reordering the cache"
        yield self._probe("reordered", title, batch, [prefill, step], batch.whole())

    def _long(self) -> Iterator[Probe]:
        batch = self._batch(1, max([_EXACT_IN_BFLOAT16, *self._crossed]) + _BEYOND)
        length = batch.ids.shape[1]
        if self._is_self_check:
            pieces = batch.in_pieces([length * 3 // 7, length - length // 16, length])
            yield Probe(
                "long", "long sequence in chunks", pieces, batch.counted, batch.whole(), is_optional=True
            )
        else:
            yield Probe("long", "long sequence", batch.whole(), batch.counted)
        if self._overruns and not self._is_self_check:
            batch = TokenBatch(self._tokens.batch(1, max(_EXACT_IN_BFLOAT16, self._end) + _BEYOND))
            yield Probe("long", "past the stated length", batch.whole(), batch.counted, is_optional=True)
        for one in self._out_of_reach:
            obstacle = f"{one.side}'s {one.setting} lies past max_tokens, which can be raised"
            yield Probe("long", f"across position {one.position}", [], obstacle=obstacle)

    def _positions(self) -> Iterator[Probe]:
        """Gaps reach the far end of a long context in a few tokens."""
        usual = min(self._end, _EXACT_IN_BFLOAT16 + _BEYOND)
        end = self._stated_end or max([usual, *(2 * limit for limit in self._rotary_limits)])
        count = min(_SPREAD, end // 2)
        ends, middle = count // 4, count - count // 4 * 2
        spread = torch.linspace(ends + 1, end - ends - 2, middle, dtype=torch.float64).long()
        positions = torch.cat([torch.arange(ends), spread, torch.arange(end - ends, end)])[None]
        batch, whole = self._batch(1, count), None
        if self._stated_end and self._end > max([_EXACT_IN_BFLOAT16, *self._crossed]) + _BEYOND:
            longest = self._batch(1, int(min(self._end, self._longest_whole)))
            whole = Probe("positions", "longest sequence", longest.whole(), longest.counted)
        step = batch.at(positions[:, : batch.ids.shape[1]], has_mask=True)
        yield Probe("positions", "position ids with gaps", [step], batch.counted, fallback=whole)

    def _packed(self) -> Iterator[Probe]:
        batch = self._batch(1, _SHORT)
        lengths = torch.tensor(self._chunk_ends(batch)).diff(prepend=torch.zeros(1, dtype=torch.long))
        positions = torch.cat([torch.arange(length) for length in lengths.tolist()])[None]
        starts = torch.arange(batch.ids.shape[1]) - positions
        documents = [TokenBatch(batch.ids, starts == start).alone()[0] for start in starts.unique()]
        yield self._probe(
            "packed", "packed documents", batch, [batch.at(positions, has_mask=False)], documents
        )

    def _backward(self) -> Iterator[Probe]:
        batch = self._batch(2, _TRAINED)
        step = replace(batch.plain(), is_second=True)
        yield Probe("backward", "backward", [step], batch.counted, backward=True)
        crossed = [position for position in self._crossed if position in self._windows]
        affordable = [position for position in crossed if position + _TRAINED <= self._longest_backward]
        for position in affordable[-1:]:
            batch, title = self._batch(1, position + _TRAINED), f"backward across position {position}"
            yield Probe("backward", title, batch.whole(), batch.counted, backward=True)
        for position in crossed[len(affordable) :]:
            obstacle = "its attention weights alone would pass activation_limit, which can be raised"
            yield Probe("backward", f"backward across position {position}", [], obstacle=obstacle)

    def _training(self) -> Iterator[Probe]:
        yield training_probe(self._tokens.with_rare(self._batch(_SEQUENCES, _TRAINED).ids, 4), self._labels)

    def _chunk_ends(self, batch: TokenBatch) -> list[int]:
        return [batch.ids.shape[1] * sum(_CHUNKS[: count + 1]) // _SHORT for count in range(len(_CHUNKS))]

    def _batch(self, sequences: int, length: int) -> TokenBatch:
        return TokenBatch(self._tokens.batch(sequences, min(length, self._end)))

    def _left_padded(self, length: int) -> TokenBatch:
        ids = self._batch(_SEQUENCES, length).ids
        padding = torch.tensor(_PADDING)[:, None] * ids.shape[1] // length
        return TokenBatch(ids, torch.arange(ids.shape[1]) >= padding)

    def _decoding(self, title: str, batch: TokenBatch, steps: int) -> Probe:
        length = batch.ids.shape[1]
        pieces = batch.in_pieces(list(range(max(length - steps, 1), length + 1)))
        return self._probe("decode", title, batch, pieces, batch.whole())

    def _probe(self, name: str, title: str, batch: TokenBatch, steps: list[Step], plain: list[Step]) -> Probe:
        probe = Probe(name, title, steps, batch.counted, plain if self._is_self_check else None)
        return probe if batch.mask is None else with_optional_positions(probe)


def probe_of_tokens(batch: TokenBatch, *, is_self_check: bool) -> Probe:
    """For the user's own ids or text."""
    if is_self_check and len(batch.ids) == 1 and batch.mask is None:
        return _blind_to_future("inputs", "your inputs", batch, (batch.ids.shape[1] + 1) // 2)
    plain = batch.alone() if is_self_check else None
    return with_optional_positions(Probe("inputs", "your inputs", batch.whole(), batch.counted, plain))


def _blind_to_future(name: str, title: str, batch: TokenBatch, cut: int) -> Probe:
    start = TokenBatch(batch.ids, (torch.arange(batch.ids.shape[1]) < cut)[None])
    whole, alone = (
        replace(step, arguments={"input_ids": step.arguments["input_ids"]})
        for step in (*start.whole(), *start.alone())
    )
    return Probe(name, title, [whole], start.counted, [alone])
