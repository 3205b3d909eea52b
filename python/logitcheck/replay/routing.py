"""Choices among scores, as a router makes them.

Rounding may tip a near tie, and the token then differs grossly although nothing is wrong. No token is excused
for that. The reference goes on with actual's choice, and the choice is judged apart: by how far its scores
fall short of the best.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from logitcheck.replay.matching import middle
from logitcheck.traces.layout import Layout


@dataclass(frozen=True)
class Selection:
    scores: Tensor  # [..., candidates]
    own: Tensor  # [..., how many]: what the reference picks by itself
    layout: Layout  # of `own`
    is_sorted: bool

    @cached_property
    def rows(self) -> Tensor:
        return self.layout.rows(self.own)

    def with_rows(self, rows: Tensor) -> Tensor:
        chosen = self.own.clone()
        self.layout.write(chosen, rows)
        return chosen

    def judged(self, rows: Tensor) -> tuple[Tensor, np.ndarray] | None:
        """Another choice in the reference's order, and each row's shortfall. None if it is no choice."""
        if rows.min() < 0 or rows.max() >= self.scores.shape[-1]:
            return None
        chosen = self.with_rows(rows)
        if torch.equal(chosen, self.own):
            return rows, np.zeros(len(rows))
        if (chosen.sort().values.diff() == 0).any():
            return None
        ours, theirs = (self.scores.float().gather(-1, one) for one in (self.own, chosen))
        if self.is_sorted and middle(errors := self._relative((ours - theirs).abs())) == 0:
            return rows, errors
        # Actual lists its choice in another order, so only the sets are compared.
        (ours, ranks), (theirs, order) = ours.sort(), theirs.sort()
        in_order = chosen.scatter(-1, ranks, chosen.gather(-1, order)) if self.is_sorted else chosen
        return self.layout.rows(in_order), self._relative((ours - theirs).abs())

    def deviation(self, scores: Tensor) -> np.ndarray:
        """How far another run's scores lie from these, on the scale of the shortfalls."""
        gaps = (self.scores.float() - scores.to(self.scores.device)).abs().nan_to_num(0, 0, 0)
        return self._relative(gaps.amax(-1, keepdim=True).expand_as(self.own))

    def runners_up(self) -> list[tuple[Tensor, np.ndarray]]:
        """The next best choices, each with one index exchanged, for where actual does not show its own."""
        count, scores = self.own.shape[-1], self.scores.float()
        picked = scores.gather(-1, self.own)
        if self.layout.grid is None or self.rows.shape[1] != count or count == scores.shape[-1]:
            return []
        others = scores.scatter(-1, self.own, -torch.inf).topk(min(2, scores.shape[-1] - count)).indices
        weakest = picked.argsort(-1)
        exchanges = [
            (out, new) for out, new in ((0, 0), (0, 1), (1, 0)) if out < count and new < others.shape[-1]
        ]
        choices = (
            self.own.scatter(-1, weakest[..., out, None], others[..., new, None]) for out, new in exchanges
        )
        return [found for choice in choices if (found := self.judged(self.layout.rows(choice)))]

    def _relative(self, gaps: Tensor) -> np.ndarray:
        size = self.scores.float().nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True).clamp(min=1e-30)
        return self.layout.rows(gaps.nan_to_num(0, torch.inf) / size).amax(1).cpu().double().numpy()
