"""A probe: some inputs, and the calls in which a model gets to see them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from logitcheck.traces.layout import Grid
from logitcheck.traces.nested import tensors_in
from logitcheck.traces.recording import Step

FEWEST_TOKENS = 16

_AT_THE_END, _PAST_A_KEY_POSITION = 24, 6


@dataclass(frozen=True, eq=False)
class Probe:
    name: str
    title: str
    steps: list[Step]  # the calls of the model
    counted: Tensor | None = None  # [sequences, length]: the judged tokens, if the steps see one batch
    # For a model checked against itself: the plainer calls that must give the same.
    plain_steps: list[Step] | None = None
    backward: bool = False
    is_training: bool = False
    is_optional: bool = False  # it asks more than a model promises, so a crash is no fault
    key_positions: Sequence[int] = ()  # the ends of windows and the like, which are always judged
    fallback: "Probe | None" = None  # for a model that does not offer this one
    # The same calls without their position ids. They tell whether a model that takes none counts its padding.
    without_positions: "Probe | None" = None
    obstacle: str = ""  # why the check's own limits keep it from running

    @property
    def reference_steps(self) -> list[Step]:
        return self.plain_steps or self.steps

    @property
    def is_thinned(self) -> bool:
        return any(step.grid and step.grid.is_thinned for step in self.steps)

    @cached_property
    def size(self) -> int:
        """How many tokens are judged; for other inputs, how many examples."""
        return sum(step.grid.count if step.grid else _examples(step) for step in self.steps)

    @cached_property
    def ids(self) -> Tensor:
        """The batch, with -1 where a token is not judged."""
        assert self.counted is not None
        ids = torch.full((self.counted.numel(),), -1)
        for step in self.steps:
            assert step.grid is not None
            given = step.arguments.get("input_ids", next(iter(step.arguments.values())))
            ids[step.grid.of_judged(step.grid.places)] = step.grid.of_judged(given.cpu().long())
        return ids.view(self.counted.shape)

    def thinned(self, share: float) -> "Probe | None":
        """The same calls, judged at fewer tokens: the last, those at key positions, and some in between."""
        if self.counted is None or share * self.size < FEWEST_TOKENS:
            return None
        count = max(int(share * self.size) // len(self.counted), 1)
        length = self.counted.shape[1]
        marked = [
            position + offset for position in self.key_positions for offset in range(-2, _PAST_A_KEY_POSITION)
        ]
        wanted = [*range(length - 1, length - 1 - _AT_THE_END, -1), *marked][: 2 * count // 3]
        spread = torch.linspace(0, length - 1, count - len(wanted)).long().tolist()
        kept = torch.zeros_like(self.counted)
        kept[:, [column for column in (*wanted, *spread) if 0 <= column < length]] = True
        for grid in (step.grid for step in (*self.steps, *self.reference_steps) if step.grid):
            kept.view(-1)[grid.places.amax(1).clamp(min=0)] = True  # so that every call is judged
        kept &= self.counted
        plain_steps = self.plain_steps and [_thinned(step, kept) for step in self.plain_steps]
        return replace(
            self, steps=[_thinned(step, kept) for step in self.steps], counted=kept, plain_steps=plain_steps
        )


class TokenBatch:
    """Sequences of one length, of which `mask` marks the real tokens. It makes the steps of a probe."""

    def __init__(self, ids: Tensor, mask: Tensor | None = None, dtype: torch.dtype = torch.long) -> None:
        self.ids, self.mask = ids, None if mask is None or mask.all() else mask.to(dtype)
        self.counted = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        self._grid = Grid.of(self.counted)

    def whole(self) -> list[Step]:
        return [replace(self.in_pieces([self.ids.shape[1]])[0], use_cache=False)]

    def plain(self) -> Step:
        """One call without position ids, as a batch that is padded on the right needs none."""
        return _without_positions(self.whole()[0])

    def at(self, positions: Tensor, *, has_mask: bool) -> Step:
        """One call with these position ids. Without a mask, a jump in them starts a document."""
        arguments: dict[str | int, Any] = {"input_ids": self.ids, "position_ids": positions}
        if has_mask:
            arguments["attention_mask"] = torch.ones_like(self.ids)
        return Step(arguments, Grid(self._grid.places, positions), needs_positions=True)

    def in_pieces(self, ends: list[int]) -> list[Step]:
        """A call for the tokens up to each end, which continues from the cache of the call before."""
        steps = []
        for start, end in zip([0, *ends], ends, strict=False):
            grid = Grid(self._grid.places[:, start:end], self._grid.positions[:, start:end], start)
            arguments: dict[str | int, Tensor] = {"input_ids": self.ids[:, start:end].contiguous()}
            if self.mask is not None:
                arguments |= {"attention_mask": self.mask[:, :end], "position_ids": grid.positions}
            steps.append(Step(arguments, grid, use_cache=True, is_continued=start > 0))
        return steps

    def alone(self, *, has_positions: bool = True) -> list[Step]:
        """A call for each sequence, without its padding."""
        steps = []
        for row, kept in enumerate(self.counted):
            grid = Grid(self._grid.places[row, kept][None], self._grid.positions[row, kept][None])
            positions = {} if self.mask is None or not has_positions else {"position_ids": grid.positions}
            steps.append(Step({"input_ids": self.ids[row, kept][None], **positions}, grid))  # type: ignore[dict-item]
        return steps


def with_optional_positions(probe: Probe) -> Probe:
    """For a probe whose position ids, if it has any, only follow from its padding."""
    if probe.plain_steps or not any("position_ids" in step.arguments for step in probe.steps):
        return probe
    steps = [_without_positions(step) for step in probe.steps]
    return replace(
        probe, without_positions=replace(probe, steps=steps, title=f"{probe.title} without position ids")
    )


def _without_positions(step: Step) -> Step:
    return replace(step, arguments={key: one for key, one in step.arguments.items() if key != "position_ids"})


def probe_of_step(name: str, title: str, step: Step, **options: Any) -> Probe:
    return Probe(name, title, [step], step.grid.places >= 0 if step.grid else None, **options)


def for_encoder_decoder(probe: Probe) -> Probe:
    """The encoder sees the whole batch in every step, and the decoder sees it reversed, in pieces."""
    ids = torch.cat([step.arguments["input_ids"] for step in probe.steps], 1)
    mask = probe.steps[-1].arguments.get("attention_mask", torch.ones_like(ids))
    steps = []
    for step in probe.steps:
        assert step.grid is not None
        piece = ids.flip(1)[:, step.grid.past : step.grid.past + step.grid.places.shape[1]]
        arguments = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": piece.contiguous()}
        arguments |= {"labels": step.arguments["labels"]} if "labels" in step.arguments else {}
        steps.append(replace(step, arguments=arguments, grid=None, needs_loss=False))  # type: ignore[arg-type]
    return replace(probe, steps=steps, counted=None, fallback=None, without_positions=None)


def _thinned(step: Step, kept: Tensor) -> Step:
    assert step.grid is not None
    places = step.grid.places.where(kept.view(-1)[step.grid.places], -1)
    is_thinned = step.grid.is_thinned or not torch.equal(places, step.grid.places)
    return replace(step, grid=Grid(places, step.grid.positions, step.grid.past, is_thinned))


def _examples(step: Step) -> int:
    if isinstance(ids := step.arguments.get("decoder_input_ids"), Tensor):
        return ids.numel()
    return next((max(len(tensor), 1) for _, tensor in tensors_in(step.arguments) if tensor.ndim), 1)
