"""The loss phase: its value, and the weight that it gives each micro-batch."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from logitcheck.checks.step.fault import StepFault, at_weight, factor_words, is_about
from logitcheck.checks.step.gradients import GradientJudge
from logitcheck.replay.noise import Score
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.ranks.deviation import Deviation
from logitcheck.replay.ranks.outcome import StepReplay
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.replay.ranks.tokens import divisors
from logitcheck.report.text import counted, number, printable, some_of


class LossComparison(NamedTuple):
    score: Score
    losses: dict[int, float]  # by rank
    joined: float  # the sum or mean of those that comes nearest to `expected`
    expected: float
    is_returned: bool  # or else it is what `backward` was called on, which may be scaled
    differs_in_a_group: bool  # ranks that hold the same tokens have different losses

    @property
    def is_exact(self) -> bool:
        return self.score.error <= 4 * LEAST_FLOORS[torch.float32]

    @property
    def factor(self) -> float:
        return self.joined / self.expected if self.expected else math.inf

    def fault(self, sharding: Sharding) -> StepFault:
        rank = max(self.losses, key=lambda one: not math.isfinite(self.losses[one]))
        values = some_of([f"{value:.7g} on rank {rank}" for rank, value in self.losses.items()], 4)
        size = factor_words(self.factor, sharding) if math.isfinite(self.factor) else "wrong"
        details = [f"It is {values}. No sum or mean of that is the one-device step's {self.expected:.7g}."]
        return StepFault("loss", f"the loss is {size}", details, None, rank, ratio=self.score.ratio)


def compare_loss(sharding: Sharding, replay: StepReplay) -> LossComparison | None:
    """What the steps return, or else the scalars that their backward passes began at."""
    steps, scales = sharding.steps, replay.run.scales
    losses = {step.rank: step.loss for step in steps if step.loss is not None}
    wanted, baseline = replay.reference.loss, replay.baseline.loss
    is_one_of_several = any(
        len(step.differentiated) > 1 and step.loss == step.differentiated[-1] != sum(step.differentiated)
        for step in [*steps, replay.reference]
    )
    is_returned = bool(losses) and not is_one_of_several and wanted is not None
    if not is_returned or wanted is None or baseline is None:
        last = {batch.rank: batch.key for batch in sharding.batches if batch.span[1] == math.inf}
        losses = {
            step.rank: sum(step.differentiated) / scales[last[step.rank]]
            for step in steps
            if step.differentiated and last.get(step.rank) in scales
        }
        wanted, baseline = sum(replay.reference.differentiated), sum(replay.baseline.differentiated)
        if not losses or not replay.reference.differentiated:
            return None
    groups = _by_tokens(losses, sharding)
    joined = min(_combinations(groups, replay), key=lambda one: _distance(one, wanted))
    errors = np.array([_distance(joined, wanted)])
    score = Deviation(errors, 1).score(np.array([_distance(baseline, wanted)]), replay.least, replay.factor)
    return LossComparison(
        score, losses, joined, wanted, is_returned, any(len(own) > 1 for own in groups.values())
    )


def weighting_fault(sharding: Sharding, replay: StepReplay) -> StepFault | None:
    """A token's gradient has to be the same multiple of the one-device step's in every micro-batch."""
    scales, counts = replay.run.scales, replay.run.counts
    if len(scales) < 2 or max(scales.values()) / min(scales.values()) - 1 <= 2 * replay.factor * replay.least:
        return None
    heavy, light = max(scales, key=scales.__getitem__), min(scales, key=scales.__getitem__)
    ranks = {batch.key: batch.rank for batch in reversed(sharding.batches)}
    sizes = [f"{counted(counts[key], 'token')} on rank {ranks[key]}" for key in (heavy, light)]
    details = [
        f"A token weighs {number(scales[heavy] / scales[light])} times as much in a micro-batch of "
        f"{sizes[0]} as in one of {sizes[1]}."
    ]
    by_rank = defaultdict(list)
    for key in scales:
        by_rank[ranks[key]].append(key)
    for groups in ([[key] for key in scales], by_rank.values()):
        weights = [scales[key] * sum(counts[one] for one in group) for group in groups for key in group]
        if all(is_about(one, weights[0]) for one in weights):
            details.append("Each divides by its own number of tokens. Divide all by that of the whole batch.")
            return StepFault("loss", "the loss is a mean of means", details, "mean_of_means", ranks[heavy])
    return StepFault(
        "loss", "the loss weighs its micro-batches unevenly", details, "uneven_weights", ranks[heavy]
    )


def padding_fault(judge: GradientJudge) -> StepFault | None:
    for placement, share in judge.padding_shares():
        if share > judge.replay.least and not judge.uncovered():
            finding = f"the padding of {printable(placement.name)} enters the loss"
            details = ["Its rows that expected lacks get a gradient. Leave their columns out of the softmax."]
            return at_weight(StepFault("loss", finding, details, "padding"), placement)
    return None


def _by_tokens(losses: dict[int, float], sharding: Sharding) -> dict[frozenset[bytes], list[float]]:
    """The different losses of the ranks that hold the same tokens. A stage that has none may return 0."""
    keys: dict[int, set[bytes]] = defaultdict(set)
    for batch in sharding.batches:
        keys[batch.rank].add(batch.key)
    groups: dict[frozenset[bytes], list[float]] = defaultdict(list)
    for rank, loss in [one for one in losses.items() if one[1]] or losses.items():
        own = groups[frozenset(keys[rank])]
        own += [] if any(_distance(loss, one) <= LEAST_FLOORS[torch.float32] for one in own) else [loss]
    return groups


def _combinations(groups: dict[frozenset[bytes], list[float]], replay: StepReplay) -> Iterator[float]:
    """The sums and means that the ranks' losses may stand for.

    Equal losses count once, as replicas, unless they have only 16 bits and may be equal by chance.
    """
    shares = [loss for own in groups.values() for loss in own]
    is_narrow = any(
        float(torch.tensor(shares[0], dtype=dtype)) == shares[0] for dtype in (torch.bfloat16, torch.float16)
    )
    shares = shares if is_narrow else list(set(shares))
    yield from (sum(shares) / count for count in divisors(len(shares)))
    counts = [sum(replay.run.counts.get(key, 0) for key in own) for own in groups]
    if sum(counts):  # each rank's own mean
        yield float(np.average([np.mean(own) for own in groups.values()], weights=counts))


def _distance(one: float, other: float) -> float:
    gap = abs(one - other) / (max(abs(one), abs(other)) or 1)
    return gap if math.isfinite(gap) else math.inf
