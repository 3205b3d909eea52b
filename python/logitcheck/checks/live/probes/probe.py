"""A probe: a batch of sequences, and the calls in which a model gets to see it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a model."""

    ids: Tensor  # [batch, length]
    places: Tensor  # each id's flat index in the probe's batch; -1 for one whose output is not judged
    mask: Tensor | None = None  # [batch, past + length]
    positions: Tensor | None = None
    past: int = 0  # how many tokens the cache holds
    use_cache: bool = False

    @cached_property
    def judged(self) -> Tensor | None:
        """The flat indices of the ids that count, or None if all do."""
        counts = self.places.flatten() >= 0
        return None if counts.all() else counts.nonzero()[:, 0]

    @cached_property
    def tokens(self) -> np.ndarray:
        """The places of the ids that count."""
        return self.places[self.places >= 0].numpy()


@dataclass(frozen=True, eq=False)
class Probe:
    name: str
    title: str
    steps: list[Step]
    counted: Tensor  # [sequences, length]: the tokens that are judged
    # For a model checked against itself: the plainer calls that must give the same.
    plain_steps: list[Step] | None = None
    backward: bool = False
    is_optional: bool = False  # more than a model promises, so a crash is no fault

    @property
    def reference_steps(self) -> list[Step]:
        return self.plain_steps or self.steps

    @cached_property
    def ids(self) -> np.ndarray:
        """The batch, with -1 where a token is not judged."""
        ids = np.full(self.counted.numel(), -1)
        for step in self.steps:
            ids[step.tokens] = step.ids[step.places >= 0].numpy()
        return ids.reshape(self.counted.shape)

    @cached_property
    def positions(self) -> np.ndarray:
        """Each place's position in its sequence, not counting padding."""
        return (self.counted.cumsum(-1) - 1).clamp(min=0).flatten().numpy()


class Batch:
    """Sequences of one length, of which `mask` marks the real tokens. It makes the steps of a probe."""

    def __init__(self, ids: Tensor, mask: Tensor | None = None) -> None:
        self.ids, self.mask = ids, None if mask is None or mask.all() else mask.long()
        self.counted = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        self._places = torch.arange(ids.numel()).view(ids.shape).where(self.counted, -1)
        self._positions = None if self.mask is None else (self.mask.cumsum(-1) - 1).clamp(min=0)

    def whole(self) -> list[Step]:
        return [Step(self.ids, self._places, self.mask, self._positions)]

    def in_pieces(self, ends: list[int]) -> list[Step]:
        """A call for each stretch, each continuing from the cache of the one before."""
        return [
            Step(
                self.ids[:, start:end].contiguous(),
                self._places[:, start:end],
                None if self.mask is None else self.mask[:, :end],
                None if self._positions is None else self._positions[:, start:end],
                past=start,
                use_cache=True,
            )
            for start, end in zip([0, *ends], ends, strict=False)
        ]

    def alone(self) -> list[Step]:
        """A call for each sequence, without its padding."""
        return [
            Step(
                self.ids[row, kept][None],
                self._places[row, kept][None],
                positions=None if self._positions is None else self._positions[row, kept][None],
            )
            for row, kept in enumerate(self.counted)
        ]
