"""The clip phase: the gradients were right before it, and are wrong after."""

import math
from collections import defaultdict

from logitcheck.checks.step.fault import StepFault, error_words, is_about
from logitcheck.checks.step.gradients import GradientJudge
from logitcheck.replay.matching import RADIUS, row_errors
from logitcheck.replay.ranks.deviation import slope_between, squared_norm
from logitcheck.report.text import number, printable
from logitcheck.traces.step import RankStep, WeightHistory


def clip_factor(history: WeightHistory) -> float | None:
    """What the gradient was multiplied by. None if it was changed in another way."""
    if history.unclipped is None:
        return 1.0
    if history.gradient is None or history.unclipped.shape != history.gradient.shape:
        return None
    before, after = (one.load().reshape(1, -1) for one in (history.unclipped, history.gradient))
    if not before.numel():
        return 1.0
    slope = slope_between(after, before)
    return slope if slope and row_errors(after.float() / slope, before)[0] < RADIUS / 8 else None


def has_clipped(step: RankStep) -> bool:
    return any(one.unclipped and clip_factor(one) != 1 for one in step.weights.values())


def early_clip_fault(judge: GradientJudge) -> StepFault | None:
    """The gradients were parts when their norm was taken, and were reduced afterwards."""
    first = judge.failures[0]
    if clip_factor(first.placement.history) is not None or not judge.factor_of_sum(first.name):
        return None
    finding = "the gradients are clipped before they are reduced"
    return first.common_fault("clip", finding, (), "clipped_early")


def clip_fault(before: GradientJudge, after: GradientJudge) -> StepFault:
    first = after.failures[0]
    rank, wanted = first.placement.rank, clip_factor(after.replay.reference.weights[first.name])
    factor = clip_factor(first.placement.history)
    on_rank = (one.placement for one in after.pieces if one.is_informative and one.placement.rank == rank)
    if not (factor and wanted and all(is_about(clip_factor(one.history) or 0, factor) for one in on_rank)):
        how = "not clipped" if factor == 1 else "clipped differently from expected's"
        finding = f"the gradient of {printable(first.placement.name)} is {how}"
        return first.fault("clip", finding, [error_words(first.score, rank)])
    details = [f"Rank {rank} multiplies them by {factor:.4g}, and the one-device step by {wanted:.4g}."]
    if factor == 1:
        return first.common_fault("clip", "the gradients are not clipped", details)
    if wanted == 1:
        return first.common_fault("clip", "the gradients are clipped, and expected's are not", details)
    squares: dict[int, float] = defaultdict(float)
    for placement in before.sharding.placements:
        if held := before.ours(placement.history):
            squares[placement.rank] += squared_norm(held.load())
    used = before.norm * wanted / factor
    details.append(
        f"That is clipping by a norm of {number(used)}, where the whole model's is {number(before.norm)}."
    )
    candidates = {
        "local_norm": (squares[rank], "each rank clips by the norm of its own gradients"),
        "replicas_in_norm": (
            sum(squares.values()),
            "the norm counts a replicated gradient once for each rank",
        ),
    }
    cause, (square, finding) = min(candidates.items(), key=lambda one: abs(math.sqrt(one[1][0]) - used))
    if abs(math.sqrt(square) - used) < min(abs(before.norm - used) / 2, 8 * after.replay.least * used):
        return first.common_fault("clip", finding, details, cause)
    return first.common_fault("clip", "the gradients are clipped by another norm or limit", details)
