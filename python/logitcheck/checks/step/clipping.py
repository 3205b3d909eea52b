"""The clip phase: the gradients were right before it, and are wrong after."""

import math
from collections import defaultdict

from logitcheck.checks.step.fault import StepFault, error_words, is_about
from logitcheck.checks.step.gradients import GradientJudge
from logitcheck.replay.ranks.deviation import Deviation, squared_norm
from logitcheck.replay.tensors.matching import RADIUS
from logitcheck.report.text import number, printable
from logitcheck.traces.step import RankStep, WeightHistory


def clip_factor(history: WeightHistory) -> float | None:
    """What the gradient was multiplied by. None if it was changed otherwise."""
    if (
        history.unclipped is None
        or history.gradient is None
        or history.unclipped.shape != history.gradient.shape
    ):
        return 1.0 if history.unclipped is None else None
    before, after = (one.load().reshape(1, -1) for one in (history.unclipped, history.gradient))
    if not before.numel() or not (slope := Deviation.of(after, before, is_gradient=True).slope):
        return None if before.numel() else 1.0
    return (
        slope
        if Deviation.of(after.float() / slope, before, is_gradient=False).errors[0] < RADIUS / 8
        else None
    )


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
    factors = defaultdict(list)
    for one in after.pieces:
        if one.is_informative:
            factors[one.placement.rank].append(clip_factor(one.placement.history))
    factor = clip_factor(first.placement.history)
    if not (factor and wanted and all(one and is_about(one, factor) for one in factors[rank])):
        name = printable(first.placement.name)
        finding = (
            f"the gradient of {name} is {'not clipped' if factor == 1 else 'clipped otherwise than expected'}"
        )
        return first.fault("clip", finding, [error_words(first.score, rank)])
    details = [f"Rank {rank} multiplies them by {factor:.4g}, and the one-device step by {wanted:.4g}."]
    if factor == 1 or wanted == 1:
        finding = (
            "the gradients are not clipped"
            if factor == 1
            else "the gradients are clipped, and expected's are not"
        )
        return first.common_fault("clip", finding, details)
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
