"""Where each rank's weights lie in expected's.

A DTensor says so itself, and any other matrix is looked up by value. A vector, or a fresh matrix of zeros,
could be any of many. It goes by the module that holds it, or else by the order in which the weights are used.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.replay.precision import coarsest
from logitcheck.replay.ranks.lines import LineIndex
from logitcheck.replay.ranks.modules import counterparts_of
from logitcheck.replay.ranks.reference import Survey
from logitcheck.replay.ranks.regions import Overlap, Region, matrix_of
from logitcheck.replay.renaming import Renaming
from logitcheck.traces.names import is_within, outwards, owner_of
from logitcheck.traces.ranks import Cut
from logitcheck.traces.step import RankStep, WeightHistory


class AxisMap(NamedTuple):
    """For each index along an axis of a piece, that along an axis of expected's of `size`; or -1."""

    places: Tensor
    size: int
    owner: str  # expected's module


@dataclass(eq=False)
class Placement:
    """One rank's piece of one weight. It has no overlaps if it was not found."""

    rank: int
    name: str
    history: WeightHistory
    overlaps: list[Overlap] = field(default_factory=list)
    is_equal: bool = True  # else only its name or most of its lines place it
    is_guessed: bool = False  # from the order of use

    def overlaps_after(self, cuts: tuple[Cut, ...], weights: Mapping[str, Tensor]) -> list[Overlap]:
        """For the same DTensor, or its gradient, where that is cut otherwise."""
        if cuts == self.history.before.cuts:
            return self.overlaps
        names = {one.name for one in self.overlaps}
        fitting = [name for name in names if len(names) == 1 and weights[name].shape == self.history.shape]
        return [Overlap(name, Region(), Region.after(cuts, self.history.shape)) for name in fitting]


class RankWeights:
    """`counterparts` maps the rank's modules to expected's."""

    def __init__(self, step: RankStep, survey: Survey, index: LineIndex) -> None:
        self.step, self._survey, self._expected = step, survey, survey.weights
        used = list(dict.fromkeys(call.module for one in step.recordings for call in one.calls))
        self.placements = {
            name: Placement(step.rank, name, step.weights[name])
            for name in in_order_of_use(step.weights, used)
            if all(step.weights[name].before.shape)
        }
        self._order = {name: at for at, name in enumerate(in_order_of_use(self._expected, survey.order))}
        self._renaming, self._claimed = Renaming(step.facts.modules, survey.modules), set[str]()
        self.axis_maps: dict[str, list[AxisMap]] = defaultdict(list)  # by the rank's module
        for placement in self.placements.values():
            self._place_by_value(placement, index)
        self.counterparts = self._counterparts()
        for place in (self._place_by_module, self._place_by_order, self._place_by_name):
            for placement in self.placements.values():
                if not placement.overlaps:
                    place(placement)
        self.counterparts = self._counterparts()
        # A weight beside one that expected lacks may be a factor of expected's, as under weight norm.
        lost = {
            owner_of(name)
            for name, one in self.placements.items()
            if not one.overlaps and not name.endswith("bias")
        }
        for name, placement in self.placements.items():
            if owner_of(name) in lost and not name.endswith("bias"):
                placement.overlaps = []

    @cached_property
    def distinct_axis_maps(self) -> list[AxisMap]:
        """The one that leaves all in place comes first."""
        maps = {
            (one.size, one.places.numpy().tobytes()): one for own in self.axis_maps.values() for one in own
        }
        return sorted(maps.values(), key=lambda one: not torch.equal(one.places, torch.arange(one.size)))

    def is_fused(self, module: str) -> bool:
        """Whether it stands for several of expected's, side by side."""
        theirs = self.counterparts.get(module, [])
        return sum(not any(is_within(inner, one) for inner in theirs if inner != one) for one in theirs) > 1

    def _place_by_value(self, placement: Placement, index: LineIndex) -> None:
        piece, namesake = placement.history.before.load(), self._namesake(placement)
        if piece.ndim < 2 or (piece == piece.flatten()[0]).all():
            return
        named = self._by_own_shape(placement, namesake)
        if self._holds(piece, named):
            self._take(placement, named)
            return
        dtype = coarsest([piece.dtype, self._survey.dtype])
        found = index.find(
            piece, dtype, lambda one: (one != namesake, one in self._claimed, self._order[one])
        )
        if named and [one.name for one in found] == [namesake] and found[0].own.lines is not None:
            placement.is_equal, found = False, named  # some of its lines have other values
        self._take(placement, found)

    def _place_by_module(self, placement: Placement) -> None:
        piece, (module, _, last) = placement.history.before.load(), placement.name.rpartition(".")
        names = [
            self._survey.first_names.get(f"{owner}.{last}".lstrip("."))
            for owner in self.counterparts.get(module, ())
        ]
        parts = [self._equal_part(placement, piece, name) for name in dict.fromkeys(names) if name]
        self._take(placement, [one for part in parts for one in part])

    def _place_by_order(self, placement: Placement) -> None:
        piece, names = placement.history.before.load(), list(self.placements)
        at = names.index(placement.name)
        earlier, later = (
            next(filter(None, (self.placements[name].overlaps for name in side)), [])
            for side in (reversed(names[:at]), names[at + 1 :])
        )
        start = min((self._order[one.name] for one in earlier), default=-1)
        end = max((self._order[one.name] for one in later), default=len(self._order))
        is_flat = bool((piece == piece.flatten()[0]).all())
        between = list(self._order)[start + 1 : end if end > start else None][:: 1 if earlier else -1]
        for name in between if is_flat else dict.fromkeys([*between, *self._order]):
            if name not in self._claimed and (found := self._equal_part(placement, piece, name)):
                placement.is_guessed = is_flat
                self._take(placement, found)
                return

    def _place_by_name(self, placement: Placement) -> None:
        """For a weight whose values were found nowhere."""
        module, _, last = placement.name.rpartition(".")
        names = [f"{owner}.{last}".lstrip(".") for owner in self.counterparts.get(module, ())]
        name = self._survey.first_names.get(names[0]) if len(names) == 1 else self._namesake(placement)
        if found := self._by_own_shape(placement, name):
            placement.is_equal = False
            self._take(placement, found)

    def _equal_part(self, placement: Placement, piece: Tensor, name: str) -> list[Overlap]:
        return next((one for one in self._ways(placement, name) if self._holds(piece, one)), [])

    def _ways(self, placement: Placement, name: str) -> Iterator[list[Overlap]]:
        """A vector is cut as its module's matrix is, or else as one before it."""
        history, weight = placement.history, self._expected[name]

        def along(maps: list[AxisMap]) -> Iterator[list[Overlap]]:
            for places, size, _ in maps if not history.before.cuts and weight.ndim else ():
                is_proper = not torch.equal(places, torch.arange(size))
                if (len(places), size) == (history.shape[0], len(weight)) and is_proper:
                    own = (places >= 0).nonzero()[:, 0]
                    yield [Overlap(name, Region(lines=own), Region(lines=places[own]))]

        is_alike = len(history.shape) == weight.ndim > 0 and history.shape[1:] == weight.shape[1:]
        siblings = [one for one in self.axis_maps[owner_of(placement.name)] if one.owner == owner_of(name)]
        yield from along(siblings * is_alike)
        yield self._by_own_shape(placement, name)
        if is_alike and history.shape != weight.shape:
            yield from along([one for maps in self.axis_maps.values() for one in maps])

    def _by_own_shape(self, placement: Placement, name: str | None) -> list[Overlap]:
        """The whole of expected's weight, or the part of it that a DTensor says it holds."""
        history = placement.history
        if name is None or self._expected[name].shape != history.shape:
            return []
        return [Overlap(name, Region(), Region.after(history.before.cuts, history.shape))]

    def _holds(self, piece: Tensor, overlaps: list[Overlap]) -> bool:
        for name, own, theirs in overlaps:
            weight = self._expected[name].detach()
            dtype = coarsest([piece.dtype, weight.dtype])
            if not torch.equal(own.of(piece).to(dtype), theirs.of(weight).to("cpu", dtype)):
                return False
        return bool(overlaps)

    def _namesake(self, placement: Placement) -> str | None:
        return self._survey.first_names.get(self._renaming.weight_in_expected(placement.name) or "")

    def _take(self, placement: Placement, overlaps: list[Overlap]) -> None:
        placement.overlaps = overlaps
        self._claimed.update(one.name for one in overlaps)
        history = placement.history
        is_gathered = history.cuts_in_use != history.before.cuts
        for name, own, theirs in overlaps if len(history.shape) == 2 and not is_gathered else ():
            local = history.before.shape[:: -1 if own.is_transposed else 1]
            sizes = matrix_of(self._expected[name].detach(), theirs.is_transposed).shape
            for length, size, ours, places in zip(local, sizes, own[1:], theirs[1:], strict=True):
                mapped = torch.full((length,), -1)
                mapped[slice(None) if ours is None else ours] = (
                    torch.arange(size) if places is None else places
                )
                for module, owner in self._owners(placement, name):
                    self.axis_maps[module].append(AxisMap(mapped, size, owner))

    def _owners(self, placement: Placement, name: str) -> Iterator[tuple[str, str]]:
        """Of a tied weight's modules, an embedding goes with an embedding."""
        ours, theirs = (
            [owner_of(one) for one in side] for side in (placement.history.names, self._survey.names[name])
        )
        if len(ours) == len(theirs):
            yield from zip(ours, theirs, strict=True)
            return
        for module in ours:
            is_table = "Embed" in self.step.facts.classes.get(module, "")
            named = self._renaming.to_expected.get(module)
            preferences = {
                one: (one != named, is_table != ("Embed" in self._survey.modules[one])) for one in theirs
            }
            yield module, min(theirs, key=preferences.__getitem__)

    def _counterparts(self) -> dict[str, list[str]]:
        owners: dict[str, dict[str, None]] = defaultdict(dict)
        for placement in self.placements.values():
            for overlap in placement.overlaps:
                for module, owner in self._owners(placement, overlap.name):
                    owners[module][owner] = None
        return counterparts_of(self.step.facts.modules, owners, self._survey.modules)


def in_order_of_use(weights: Mapping[str, object], modules: Mapping[str, int] | list[str]) -> list[str]:
    """A weight whose module is never called comes right after the one that was registered before it."""
    order, keys, last = {name: at for at, name in enumerate(modules)}, {}, 0
    for name in weights:
        called = next((outer for outer in outwards(owner_of(name)) if outer in order), "")
        keys[name] = last = order[called] if called == owner_of(name) and called in order else last
    return sorted(weights, key=keys.__getitem__)
