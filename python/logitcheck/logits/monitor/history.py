"""What a monitor keeps beside a step's sums: its worst sequences, and the gaps of the run's first steps."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.logits.monitor.totals import Totals

WORST_SEQUENCES, FIRST_STEPS = 4, 8
STEP_SUMS = ("tokens", "gap", "rollout", "rollout^2")

_STEPS_FOR_THE_FLOOR, TOKENS_FOR_A_FLOOR = 3, 64
FLOOR_RATIO = 2.5  # of mean gaps, which is about 6 times in KL
_LEAST_FLOOR = 1e-4  # above float32's rounding of a logprob


class WorstSequence(NamedTuple):
    rank: int
    sequence: int  # counted on that rank, since the last reset
    gap: float  # the mean over its tokens


def worst_of(held: Tensor | None, gaps: Tensor, first: int) -> Tensor:
    """Rows of a gap and a sequence's number. `first` is the number of the first of `gaps`."""
    rows = torch.stack(
        [gaps, torch.arange(first, first + len(gaps), device=gaps.device, dtype=gaps.dtype)], 1
    )
    rows = torch.cat([rows.new_zeros(WORST_SEQUENCES, 2) if held is None else held, rows])
    return rows[rows[:, 0].argsort(descending=True, stable=True)[:WORST_SEQUENCES]]


def worst_sequences(by_rank: Sequence[Sequence[Sequence[float]]]) -> list[WorstSequence]:
    found = (
        WorstSequence(rank, int(at), gap) for rank, rows in enumerate(by_rank) for gap, at in rows if gap
    )
    return sorted(found, key=lambda one: -one.gap)[:WORST_SEQUENCES]


def floor_of(steps: Sequence[Totals], now: Totals) -> float | None:
    """Rounding grows with the logits. So the floor does too, as far as the logprobs' spread shows that."""
    first = list[Totals]()
    for one in steps:
        # A step that has left the floor must not raise it.
        if one["tokens"] >= TOKENS_FOR_A_FLOOR and (
            not first or _mean_gap(one) <= FLOOR_RATIO * _floor(first, one)
        ):
            first.append(one)
    return _floor(first[:_STEPS_FOR_THE_FLOOR], now) if first and now["tokens"] else None


def _floor(first: Sequence[Totals], now: Totals) -> float:
    growth = _spread(now) / max(*map(_spread, first), _LEAST_FLOOR)
    return max(median_low(map(_mean_gap, first)) * (growth if growth > 1 else 1), _LEAST_FLOOR)


def _mean_gap(totals: Totals) -> float:
    return totals["gap"] / totals["tokens"]


def _spread(totals: Totals) -> float:
    mean = totals["rollout"] / totals["tokens"]
    return math.sqrt(max(totals["rollout^2"] / totals["tokens"] - mean * mean, 0))
