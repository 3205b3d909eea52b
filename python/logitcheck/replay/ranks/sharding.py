"""How a job's ranks share out one step: its weights, its tokens and its layers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from logitcheck.replay.precision import LEAST_FLOORS, coarsest
from logitcheck.replay.ranks.lines import LineIndex
from logitcheck.replay.ranks.placement import Placement, RankWeights
from logitcheck.replay.ranks.reference import Survey
from logitcheck.replay.ranks.tokens import CallInput, TokenIndex, input_of, main_input
from logitcheck.traces.names import is_within, outwards, owner_of
from logitcheck.traces.recording import Edge, Entry, Recording, Site
from logitcheck.traces.step import RankStep


@dataclass(eq=False)
class MicroBatch:
    """One call of the model, or of a part of it, on one rank."""

    weights: RankWeights
    recording: Recording
    span: tuple[float, float]  # in expected's order, the first and last module with weights that it runs
    given: CallInput | None = None
    tokens: np.ndarray | None = None  # a later stage's are known only once a tensor of it has been found
    entries: dict[tuple[str, int, Edge], list[Entry]] = field(default_factory=lambda: defaultdict(list))

    @property
    def rank(self) -> int:
        return self.weights.step.rank

    @property
    def key(self) -> bytes:
        """Equal for the calls that hold the same tokens."""
        return b"" if self.tokens is None else self.tokens.tobytes()


class Fragment(NamedTuple):
    """A tensor on one rank, which may be a part of one of the one-device step's."""

    batch: MicroBatch
    entry: Entry


class Sharding:
    def __init__(self, steps: Sequence[RankStep], survey: Survey) -> None:
        self.steps, self.survey, self.ranks = steps, survey, len(steps)
        index = LineIndex(survey.weights, self.ranks)
        self.weights = [RankWeights(step, survey, index) for step in steps]
        self.placements = [one for own in self.weights for one in own.placements.values()]
        self.holders: dict[str, list[Placement]] = {name: [] for name in survey.weights}
        for placement in self.placements:
            for name in dict.fromkeys(one.name for one in placement.overlaps):
                self.holders[name].append(placement)
        self._reach = self._reach_of_modules()
        self._modules = {own: _inverse(own.counterparts) for own in self.weights}
        self.batches = [batch for own in self.weights for batch in self._batches_of(own)]
        self._open_outer_spans()
        self._find_tokens()
        recordings = [batch.recording for batch in self.batches]
        self.autocast = next(filter(None, (one.autocast for one in recordings)), None)
        self.computed_dtype = coarsest(one.value.dtype for own in recordings for one in own.entries.values())
        self.dtype = coarsest([self.computed_dtype, self.autocast, *(one.products for one in recordings)])
        self.least_floor = LEAST_FLOORS[self.dtype]

    def fragments(self, call: int, site: Site, is_main: bool) -> Iterator[list[Fragment]]:
        """What the ranks have at a site: first at its outermost counterparts, then inside those.

        The main tensor of a call's arguments or outputs may have another name.
        """
        depths: dict[int, list[Fragment]] = defaultdict(list)
        for batch in self._batches_by_call[call]:
            modules = self._modules[batch.weights].get(site.module, ()) if self._runs(batch, site) else ()
            found = {one: entry for one in modules if (entry := _entry_at(batch, one, site, is_main))}
            for module, entry in found.items():
                depths[sum(is_within(module, outer) for outer in found)].append(Fragment(batch, entry))
        return (depths[depth] for depth in sorted(depths))

    def choices(self, call: int, module: str) -> Iterator[Fragment]:
        """The selections that the ranks made in a module's counterparts, or beside them."""
        for batch in self._batches_by_call[call]:
            modules = self._modules[batch.weights]
            outer = modules.get(owner_of(module) or module) or modules.get(module, [])
            for entry in self._choices[batch]:
                if any(is_within(entry.site.module, one) for one in outer):
                    yield Fragment(batch, entry)

    def runs_weight(self, placement: Placement) -> bool:
        """Whether the rank uses it. A stage of a pipeline may hold the whole model, and run a part."""
        owners = [owner_of(name) for one in placement.overlaps for name in self.survey.names[one.name]]
        places = [self.survey.order[owner] for owner in owners if owner in self.survey.order]
        spans = self._spans[placement.rank]
        is_run = any(first <= place <= last for first, last in spans for place in places)
        return is_run or not (places and spans) or placement.history.gradient is not None

    def own_name(self, module: str, rank: int) -> str:
        """What a rank calls one of expected's modules, or else the nearest one around it."""
        modules = next(self._modules[own] for own in self.weights if own.step.rank == rank)
        return next((modules[outer][0] for outer in outwards(module) if modules.get(outer)), "")

    def _runs(self, batch: MicroBatch, site: Site) -> bool:
        """A container that spans stages has its input on one, and its output on another."""
        first, last = self._reach.get(site.module) or [self.survey.order.get(site.module, 0)] * 2
        return batch.span[0] <= (first if site.edge == "input" else last) <= batch.span[1]

    def _reach_of_modules(self) -> dict[str, tuple[int, int]]:
        reach: dict[str, tuple[int, int]] = {}
        for owner in {owner_of(name) for name in self.survey.first_names} & self.survey.order.keys():
            at = self.survey.order[owner]
            for outer in outwards(owner):
                first, last = reach.get(outer, (at, at))
                reach[outer] = min(first, at), max(last, at)
        return reach

    def _batches_of(self, own: RankWeights) -> Iterator[MicroBatch]:
        """Calls that no gradient reached are left out: a pipeline makes some to learn its shapes."""
        recordings = own.step.recordings
        trained = [one for one in recordings if any(site.is_gradient for site in one.entries)]
        owners = {owner_of(name) for one in own.placements.values() for name in one.history.names}
        for recording in trained or recordings:
            places = [
                self.survey.order[theirs]
                for call in recording.calls[recording.is_partial :]
                for theirs in (own.counterparts.get(call.module, ()) if call.module in owners else ())
                if theirs in self.survey.order
            ]
            batch = MicroBatch(own, recording, (min(places, default=np.inf), max(places, default=-np.inf)))
            for site, entry in recording.entries.items():
                if not site.is_gradient and entry.value.piece and (site.module or not recording.is_partial):
                    batch.entries[site[:3]].append(entry)
            yield batch

    def _open_outer_spans(self) -> None:
        """The first stage also runs all that comes before its first weight, and the last all after."""
        spans = {batch.span for batch in self.batches if batch.span[0] <= batch.span[1]}
        earliest_end = min((last for _, last in spans), default=np.inf)
        latest_start = max((first for first, _ in spans), default=-np.inf)
        self._spans: dict[int, set[tuple[float, float]]] = defaultdict(set)
        for batch in self.batches:
            first, last = batch.span
            if first <= last:
                batch.span = (
                    first if first > earliest_end else -np.inf,
                    last if last < latest_start else np.inf,
                )
            elif not batch.recording.is_partial:
                batch.span = -np.inf, np.inf
            self._spans[batch.rank].add(batch.span)

    def _find_tokens(self) -> None:
        inputs = [main_input(batch.recording.step.arguments) for batch in self.batches]
        is_half = any(one is not None and one.dtype == torch.float16 for one in inputs)
        dtype = torch.float16 if is_half else torch.bfloat16
        # A call that is given an activation goes on with the tokens of the call before.
        calls: list[CallInput] = []
        self.call_tokens: list[int | None] = []
        for arguments, _ in self.survey.calls:
            tensor = main_input(arguments)
            is_new = tensor is not None and not (tensor.requires_grad and calls)
            if is_new and (given := input_of(arguments, dtype)):
                calls.append(given)
            self.call_tokens.append(len(calls) - 1 if calls else None)
        self.tokens = TokenIndex(calls, self.ranks)
        self.is_text = all(one.is_text for one in calls)
        for batch in self.batches:
            if batch.span[0] == -np.inf and (given := input_of(batch.recording.step.arguments, dtype)):
                batch.given, batch.tokens = given, self.tokens.find(given)
        self.token_sets = list(
            {one.key: one.tokens for one in self.batches if one.tokens is not None}.values()
        )
        self._batches_by_call = [
            [] if own is None else [one for one in self.batches if self._may_hold(own, one.tokens)]
            for own in self.call_tokens
        ]
        self._choices = {
            batch: [one for key, found in batch.entries.items() if key[2] == "choice" for one in found]
            for batch in self.batches
        }

    def _may_hold(self, call: int, tokens: np.ndarray | None) -> bool:
        start, end = self.tokens.starts[call : call + 2]
        return tokens is None or bool(((start <= tokens) & (tokens < end)).any())


def _inverse(counterparts: dict[str, list[str]]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for module, theirs in counterparts.items():
        for one in theirs:
            found[one].append(module)
    return found


def _entry_at(batch: MicroBatch, module: str, site: Site, is_main: bool) -> Entry | None:
    entries = batch.entries.get((module, site.repeat, site.edge), [])
    floats = [one for one in entries if one.value.dtype.is_floating_point and one.shape]
    named = (one for one in floats if one.site.slot == site.slot)
    return next(named, floats[0] if floats and is_main else None)
