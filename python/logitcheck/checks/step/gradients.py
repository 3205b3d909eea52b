"""Comparing each rank's piece of a weight's gradient with the one-device step's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.step.fault import Phase, StepFault, at_weight
from logitcheck.replay.matching import RADIUS, row_errors
from logitcheck.replay.noise import Score
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.ranks.deviation import Deviation, slope_between, squared_norm
from logitcheck.replay.ranks.outcome import StepReplay
from logitcheck.replay.ranks.placement import Placement, in_order_of_use
from logitcheck.replay.ranks.regions import Overlap, Region
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.replay.ranks.substitutes import Pick, pieces_of
from logitcheck.traces.layout import plain_layout
from logitcheck.traces.ranks import Held
from logitcheck.traces.sketches import sketch
from logitcheck.traces.step import WeightHistory

_STRETCHES, _NARROWEST_STRETCH = 6, 8
_SUMMANDS_IN_THE_FLOOR = 4  # a sum of more 16-bit gradients is rounded more often than a floor allows for
_ROUNDINGS_OF_A_CLIP = 3  # the norm, its reciprocal, and that times the limit


def unclipped(history: WeightHistory) -> Held | None:
    return history.unclipped or history.gradient


def final(history: WeightHistory) -> Held | None:
    return history.gradient


@dataclass(frozen=True, eq=False)
class GradientPiece:
    """One rank's piece of the gradient of expected's weight `name`."""

    name: str
    placement: Placement
    overlap: Overlap
    score: Score
    factor: float | None  # if it is the right gradient times this
    is_missing: bool
    is_informative: bool  # it fails, or the right gradient is more than noise
    squares: tuple[float, ...]  # if clipped, the squared norms of it, the reference's and the baseline's

    def fault(
        self, phase: Phase, finding: str, details: Sequence[str] = (), cause: str | None = None
    ) -> StepFault:
        """A fault of this weight."""
        return at_weight(self.common_fault(phase, finding, details, cause), self.placement, self.name)

    def common_fault(
        self, phase: Phase, finding: str, details: Sequence[str] = (), cause: str | None = None
    ) -> StepFault:
        """A fault of the whole step, which first shows here."""
        return StepFault(phase, finding, details, cause, self.placement.rank, ratio=self.score.ratio)


@dataclass(frozen=True)
class GradientJudge:
    """`ours` picks a state of actual's gradients, and `theirs` one of the one-device step's."""

    sharding: Sharding
    replay: StepReplay
    skips: Skips
    ours: Pick
    theirs: Pick
    is_clipped: bool = False  # then all share a factor that is itself rounded, and is judged once for all

    @cached_property
    def names(self) -> list[str]:
        """In the order in which the backward pass reaches them."""
        ordered = in_order_of_use(self.sharding.survey.weights, self.sharding.survey.order)[::-1]
        holders = self.sharding.holders
        return [name for name in ordered if not self.skips.cover(name, *(one.name for one in holders[name]))]

    @cached_property
    def pieces(self) -> list[GradientPiece]:
        pieces = [piece for name in self.names for piece in self._compare(name)]
        if not self.is_clipped or not pieces or any(one.score.ratio > self.replay.factor for one in pieces):
            return pieces
        ratio = self._clipped_norm_ratio(pieces)
        return [
            replace(one, score=one.score._replace(ratio=ratio))
            if one.is_informative and ratio > one.score.ratio
            else one
            for one in pieces
        ]

    @cached_property
    def failures(self) -> list[GradientPiece]:
        return [one for one in self.pieces if one.score.ratio > self.replay.factor]

    @cached_property
    def norm(self) -> float:
        """Of all the one-device step's gradients."""
        held = filter(None, map(self.theirs, self.replay.reference.weights.values()))
        return math.sqrt(sum(squared_norm(one.load()) for one in held))

    def uncovered(self) -> list[str]:
        """The weights that have a gradient, and elements that no rank was found to hold."""
        regions: dict[str, list[Region]] = {name: [] for name in self.names}
        for one in self.pieces:
            regions[one.name].append(one.overlap.theirs)
        found = []
        for name, own in regions.items():
            if self.theirs(self.replay.reference.weights[name]) and not any(one.is_whole for one in own):
                is_held = torch.zeros(self.sharding.survey.weights[name].shape, dtype=torch.bool)
                for region in own:
                    region.write(is_held, torch.ones_like(region.of(is_held)))
                found += [] if is_held.all() else [name]
        return found

    def both_runs(self, name: str) -> tuple[Tensor, Tensor]:
        """The reference's gradient, and the baseline's."""
        held = [self.theirs(run.weights[name]) for run in (self.replay.reference, self.replay.baseline)]
        shape = self.sharding.survey.weights[name].shape
        first, second = (one.load().cpu() if one else torch.zeros(shape) for one in held)
        return first, second

    def factor_of_sum(self, name: str) -> float | None:
        """If the sum of all ranks' pieces is a multiple of the right gradient, that multiple."""
        wanted, baseline = self.both_runs(name)
        total = torch.zeros_like(wanted, dtype=torch.float32)
        for _, overlap, values in pieces_of(self.sharding, name, self.ours):
            if values is not None:
                overlap.theirs.write(total, values, adds=True)
        return self._factor(*(Region().of(one) for one in (total, wanted, baseline)))

    def is_computed_rightly(self, placement: Placement) -> bool:
        """Whether this piece's gradients before any reduction add up to a multiple of the right one."""
        history, alike = placement.history, self._used_alike(placement)
        overlaps = placement.overlaps_after(history.cuts_in_use, self.sharding.survey.weights)
        if not overlaps or not (sketches := [one.computed.load() for one in alike if one.computed]):
            return False
        empty = torch.zeros(()).expand(history.shape)
        for cut in history.cuts_in_use:
            empty = cut.of(empty)
        pieces = [torch.zeros(empty.shape), torch.zeros(empty.shape)]
        for name, own, theirs in overlaps:
            for piece, gradient in zip(pieces, self.both_runs(name), strict=True):
                own.write(piece, theirs.of(gradient))
        found = [torch.stack(sketches).sum(0), *(sketch(one, False) for one in pieces)]
        return (
            found[0].shape == found[1].shape and self._factor(*(one.view(1, -1) for one in found)) is not None
        )

    def padding_shares(self) -> Iterator[tuple[Placement, float]]:
        """For each piece, the size of the gradient in its padding over that in its other lines."""
        for one in self.sharding.placements:
            held = self.ours(one.history)
            if held and one.overlaps and all(own.lines is not None for _, own, _ in one.overlaps):
                real, rest = 0.0, held.load().clone()
                for _, own, _ in one.overlaps:
                    real += squared_norm(values := own.of(rest))
                    own.write(rest, torch.zeros_like(values))
                if not self.skips.cover(one.name):
                    yield one, math.sqrt(squared_norm(rest) / real) if real else 0.0

    def _compare(self, name: str) -> Iterator[GradientPiece]:
        runs = self.both_runs(name)
        for placement, overlap, values in pieces_of(self.sharding, name, self.ours):
            wanted, baseline = (overlap.theirs.of(one) for one in runs)
            own = torch.zeros_like(wanted) if values is None else values
            least = self._least * self._cancellation(placement)
            score = max(self._scores(own, wanted, baseline, least), key=lambda one: one.ratio)
            fails, factor = score.ratio > self.replay.factor, None
            is_over_noise = not self._is_nothing(wanted) and least < RADIUS / self.replay.factor
            if is_over_noise:
                factor = self._factor(own, wanted, baseline) if fails else 1.0
            squares = tuple(map(squared_norm, (own, wanted, baseline))) if self.is_clipped else ()
            yield GradientPiece(
                name, placement, overlap, score, factor, values is None, is_over_noise or fails, squares
            )

    def _clipped_norm_ratio(self, pieces: Sequence[GradientPiece]) -> float:
        """The error in the norm of all gradients together, over what rounding the clipping factor gives."""
        own, wanted, baseline = np.sqrt(np.sum([one.squares for one in pieces], 0)).tolist()
        if not (wanted and math.isfinite(own + wanted + baseline)):
            return 0.0  # the pieces show that by themselves
        floor = max(abs(baseline / wanted - 1), math.sqrt(_ROUNDINGS_OF_A_CLIP) * self.replay.least)
        return abs(own / wanted - 1) / floor

    def _scores(self, values: Tensor, wanted: Tensor, baseline: Tensor, least: float) -> Iterator[Score]:
        """Of the whole, and of each stretch that is too small to show in it, as a fused q is beside v."""
        yield self._score(values, wanted, baseline, least)
        size = _typical(wanted)
        for axis in (0, 1) if min(wanted.shape) >= _NARROWEST_STRETCH else ():
            count = min(_STRETCHES, wanted.shape[axis] // _NARROWEST_STRETCH)
            parts = (one.tensor_split(count, axis) for one in (values, wanted, baseline))
            for ours, theirs, trusted in zip(*parts, strict=True):
                if _typical(theirs) < size / 2:
                    yield self._score(ours, theirs, trusted, least)

    def _cancellation(self, placement: Placement) -> float:
        """How much larger than their sum the parts of a gradient are. Each is rounded at its own size."""
        alike = self._used_alike(placement)
        sketches = [one.computed.load() for one in alike if one.computed]
        total = squared_norm(torch.stack(sketches).sum(0)) if sketches else 0
        ratio = math.sqrt(sum(one.computed_squares for one in alike) / total) if total else 1
        return max(ratio, 1) if math.isfinite(ratio) else 1

    def _used_alike(self, placement: Placement) -> list[WeightHistory]:
        """The pieces of all ranks that compute with the same elements."""

        def keys(one: Placement) -> list[object]:
            overlaps = one.overlaps_after(one.history.cuts_in_use, self.sharding.survey.weights)
            return [one.history.shape, *((name, own.key, theirs.key) for name, own, theirs in overlaps)]

        wanted = keys(placement)
        return [
            one.history for one in self.sharding.holders[placement.overlaps[0].name] if keys(one) == wanted
        ]

    def _factor(self, values: Tensor, wanted: Tensor, baseline: Tensor) -> float | None:
        slope = slope_between(values, wanted)
        scores = self._scores(values.float() / slope, wanted, baseline, self._least) if slope else ()
        is_multiple = slope and all(one.ratio <= self.replay.factor for one in scores)
        return slope if is_multiple else None

    def _score(self, values: Tensor, wanted: Tensor, baseline: Tensor, least: float) -> Score:
        if self._is_nothing(wanted):  # as for the keys' bias, where any run has only noise
            size, floor = _typical(values), max(_typical(baseline), self._least * self._typical_element)
            ratio = (size / floor if floor else math.inf) if size else 0.0
            return Score(
                ratio if math.isfinite(size) else math.inf,
                math.sqrt(2) * bool(size),
                math.inf,
                np.zeros(0, bool),
            )
        rows = [plain_layout(one.shape).rows(one) for one in (values, wanted, baseline)]
        if not (is_used := rows[0].any(1) | rows[1].any(1)).all():  # most rows of an embedding are not
            rows = [one[is_used] for one in rows]
        deviation = Deviation.of(rows[0], rows[1], is_gradient=True)
        deviation = deviation._replace(slope=1.0) if self.is_clipped else deviation
        return deviation.score(row_errors(rows[2], rows[1], pooled=True), least, self.replay.factor)

    def _is_nothing(self, gradient: Tensor) -> bool:
        return _typical(gradient) <= LEAST_FLOORS[torch.float32] * self._typical_element

    @cached_property
    def _typical_element(self) -> float:
        size = sum(one.numel() for one in self.sharding.survey.weights.values())
        return self.norm / math.sqrt(size) if math.isfinite(self.norm) else 0.0

    @cached_property
    def _least(self) -> float:
        summands = len(self.sharding.token_sets)
        return self.replay.least * math.sqrt(max(summands / _SUMMANDS_IN_THE_FLOOR, 1))


def _typical(tensor: Tensor) -> float:
    """The root mean square."""
    size = math.sqrt(squared_norm(tensor) / max(tensor.numel(), 1))
    is_finite = not tensor.numel() or all(map(math.isfinite, tensor.aminmax()))
    return size if is_finite else math.inf
