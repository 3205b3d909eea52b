"""The update phase. The one-device step was given the ranks' gradients, so its update must be theirs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.step.fault import StepFault, at_weight, capitalised, factor_words, is_about, rank_words
from logitcheck.checks.step.gradients import final
from logitcheck.replay.matching import RADIUS, row_errors
from logitcheck.replay.noise import GRADIENT_HEADROOM
from logitcheck.replay.precision import LEAST_FLOORS, coarsest
from logitcheck.replay.ranks.deviation import Deviation, slope_between
from logitcheck.replay.ranks.outcome import StepReplay
from logitcheck.replay.ranks.placement import Placement
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.replay.ranks.substitutes import pieces_of
from logitcheck.report.text import counted, number, printable
from logitcheck.traces.layout import plain_layout
from logitcheck.traces.ranks import Held
from logitcheck.traces.step import WeightHistory
from logitcheck.traces.store import same_bits
from logitcheck.verdict.noise import against_floor

_ROUNDING = 0.3  # of the distance between neighbouring values: the typical error of rounding once
_ENOUGH_CHANGES = 16  # of elements, for the size of a step that rounding mostly swallows to show


class UpdatedPiece(NamedTuple):
    name: str
    placement: Placement
    ratio: float
    error: float  # relative to the right change
    factor: float | None  # if the change is the right one times this
    replica: int | None  # a rank that had the same piece and gradient, and has another piece now
    is_informative: bool  # the right change is not lost in rounding


def updated(history: WeightHistory) -> Held:
    return history.after or history.before


def compare_updates(
    sharding: Sharding, replay: StepReplay, names: Sequence[str], *, is_patched: bool
) -> Iterator[UpdatedPiece]:
    for name in names:
        theirs, baseline = replay.reference.weights[name], replay.baseline.weights[name]
        runs = [one.load().cpu() for one in (theirs.before, updated(theirs), updated(baseline))]
        gradients = {
            (one, overlap.theirs.key): values for one, overlap, values in pieces_of(sharding, name, final)
        }
        firsts: dict[object, tuple[int, Tensor, Tensor | None]] = {}
        for placement, overlap, values in pieces_of(sharding, name, updated):
            assert values is not None
            gradient = gradients.get((placement, overlap.theirs.key))
            rank, first, given = firsts.setdefault(overlap.theirs.key, (placement.rank, values, gradient))
            is_alike = gradient is given or (
                gradient is not None and given is not None and same_bits(gradient, given)
            )
            before, wanted, floor = (overlap.theirs.of(one) for one in runs)
            if is_patched and gradient is not None and given is not None and not is_alike:
                # Adam turns the rounding of a gradient near 0 into a whole step.
                is_known = torch.isclose(gradient, given, replay.least, 0)
                values = values.where(is_known, wanted.to(values.dtype))
            floor = floor if floor.dtype == values.dtype else wanted
            ratio, error, factor = _compare(values, before, wanted, floor, replay.factor)
            is_comparable = (is_alike or not is_patched) and first.dtype == values.dtype
            replica = rank if is_comparable and not same_bits(first, values) else None
            if replica is not None and ratio <= replay.factor:
                ratio = math.inf
            is_informative = bool((before != wanted.to(values.dtype)).any())
            yield UpdatedPiece(name, placement, ratio, error, factor, replica, is_informative)


def update_fault(
    failures: Sequence[UpdatedPiece], pieces: Sequence[UpdatedPiece], sharding: Sharding
) -> StepFault:
    first = failures[0]
    name, rank = printable(first.placement.name), first.placement.rank

    def fault(finding: str, details: list[str], cause: str | None = None) -> StepFault:
        return at_weight(
            StepFault("update", finding, details, cause, ratio=first.ratio), first.placement, first.name
        )

    others = len({one.name for one in failures}) - 1
    also = [f"The updates of {counted(others, 'other weight')} fail too."] if others else []
    drifted = [one for one in pieces if one.name == first.name and one.replica is not None]
    if not any(step.has_updated for step in sharding.steps):
        details = ['The one-device step changes them. skip="update" accepts a step that stops before that.']
        return StepFault(
            "update", "the step changes no weight", details, "not_updated", rank, ratio=first.ratio
        )
    if first.factor == 0:
        piece = "its copy" if drifted else "its shard" if len(sharding.holders[first.name]) > 1 else "any"
        details = ["Its gradient agrees." + " So the ranks' replicas drift apart." * bool(drifted), *also]
        return fault(f"rank {rank} does not update {piece} of {name}", details, "not_updated")
    off = (
        f"the update is {factor_words(first.factor, sharding)}"
        if first.factor and not is_about(first.factor, 1)
        else f"the update has a relative error of {number(first.error)}"
    )
    if drifted:
        ranks = capitalised(rank_words([drifted[0].replica or 0, drifted[0].placement.rank]))
        details = [f"{ranks} had the same weight and gradient, and now differ. On rank {rank} {off}.", *also]
        return fault(f"the replicas of {name} drift apart", details, "drift")
    details = [f"Its gradient agrees, but on rank {rank} {off}.", *also]
    return fault(f"{name} is updated wrongly", details)


def _compare(
    values: Tensor, before: Tensor, wanted: Tensor, baseline: Tensor, factor: float
) -> tuple[float, float, float | None]:
    """An `UpdatedPiece`'s ratio, error and factor."""
    dtype = coarsest([values.dtype])
    values, before, wanted, baseline = (
        plain_layout(one.shape).rows(one) for one in (values, before, wanted, baseline)
    )
    least = np.hypot(
        _ROUNDING * torch.finfo(dtype).eps,
        GRADIENT_HEADROOM * LEAST_FLOORS[dtype] * row_errors(before, wanted),
    )
    errors = row_errors(values, wanted)
    floors = np.nan_to_num(row_errors(baseline, wanted), posinf=0)
    ratio = against_floor(errors / least, floors / least, factor, least=1, values=values.numel()).ratio
    ratio = ratio if np.isfinite(errors).all() else math.inf
    change, exact, rounded, usual = (
        one.float().reshape(1, -1) - before.reshape(1, -1)
        for one in (values, wanted, wanted.to(dtype), baseline)
    )
    if dtype != torch.float32 and rounded.count_nonzero() >= _ENOUGH_CHANGES:
        # An optimizer may round to the nearest, or at random and so without bias.
        off = min(abs(slope_between(change, one) - 1) for one in (rounded, exact, usual))
        ratio = max(ratio, off / RADIUS)
    if ratio <= factor:
        return ratio, 0.0, 1.0
    slope = slope_between(change, exact) if change.any() else 0.0
    error = float(Deviation.of(change, exact, is_gradient=False).errors[0])
    is_multiple = not slope or Deviation.of(change / slope, exact, is_gradient=False).errors[0] < error / 4
    return ratio, error, slope if is_multiple else None
