"""Running the reference along a trace.

At each boundary it looks for actual's tensor, notes the error, and goes on with actual's value. So errors do
not pass from one module to the next, and each is one module's own. What the model returns is paired by its
role and always judged. If that agrees, and every patch was within the noise, then the models agree.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from logitcheck.errors import InputError
from logitcheck.replay.distance import errors_at_the_end, errors_between
from logitcheck.replay.links import Counterpart, KnownSites
from logitcheck.replay.matching import middle, signature
from logitcheck.replay.patching import Patcher
from logitcheck.replay.points import Key, Kind, Plan, Point
from logitcheck.replay.reference import Reference
from logitcheck.replay.roles import paired_outputs
from logitcheck.replay.routing import Selection
from logitcheck.replay.search import Search
from logitcheck.replay.weights.gradients import Sketches
from logitcheck.traces.layout import Layout
from logitcheck.traces.operations import OperationLog
from logitcheck.traces.recorder import READABLE_DTYPES
from logitcheck.traces.recording import Call, Entry, Site, Step, Value
from logitcheck.traces.store import Store

_MASK = -1e8  # only masks hold such values, and how a mask is spelled is a convention
_CHOICES_TRIED = 4


class StopReplay(BaseException):
    """Enough has been seen. It is no `Exception`, which the model might catch."""


class ReferenceRun(Patcher):
    """Tensors within `radius` count as the same quantity. `store` keeps the reference's own values."""

    def __init__(
        self,
        reference: Reference,
        searches: Sequence[Search],
        known_sites: KnownSites,
        radius: float,
        plan: Plan,
        *,
        store: Store | None,
        with_gradients: bool,
        log: OperationLog | None = None,
    ) -> None:
        super().__init__(with_gradients=with_gradients, log=log, usage=reference.runner.usage)
        self.points: dict[Key, Point] = {}
        self.plan, self.has_own_values = plan, store is not None
        self.unpaired_outputs: list[str] = []
        self.reference, self.searches, self._known, self._radius = reference, searches, known_sites, radius
        self._store, self._room = store, math.inf
        self._claims: dict[Value, float] = {}  # actual's tensors that were found, each with its error
        self._last: Value | None = None
        self._outputs: dict[str, Entry] = {}
        self._sketches: Sketches = {}
        self._in_pieces: set[Call] = set()  # the calls that compute a part of one of actual's modules

    @property
    def search(self) -> Search:
        return self.searches[self.index]

    def patch(self, site: Site, call: Call, layout: Layout, rows: Tensor) -> Tensor | None:
        point = self._add(site, call, layout, rows)
        if site.module == "" and site.is_gradient:
            self._judge_by_role(point, rows, self.search.entry_named(site))
            return None
        is_always_patched = site in self.plan.always_patched or self._is_skipped(point)
        for counterpart in self._counterparts(point, rows):
            value = counterpart.load(rows.device)
            errors = errors_between(value, rows, point.kind)
            is_exact = not np.count_nonzero(errors)
            error = 0.0 if is_exact else middle(errors)
            if is_always_patched or self._is_same_quantity(point, rows, counterpart, errors, error):
                self._link(point, rows, counterpart, errors, error)
                break
        else:
            point.sample = signature(rows) if point.kind != "indices" and not site.is_gradient else None
            return None
        if not is_always_patched and self.plan.may_patch and not self.plan.may_patch(point):
            return None
        point.patch = partial(counterpart.load, rows.device)
        return None if is_exact else value

    def compares_again(self, site: Site, call: Call, first: Site) -> bool:
        earlier = self.points[self.index, first]
        namesake = self.search.namesake(site, earlier.shape)
        is_other = namesake is not None and not (
            namesake.holds_the_same(earlier.counterpart)
            or namesake.holds_the_same(self.search.namesake(first, earlier.shape))
        )
        if is_other or site in self.plan.always_patched:
            return True
        self.points[self.index, site] = earlier.again_at(site, call)
        return False

    def choose(self, site: Site, call: Call, selection: Selection) -> Tensor | None:
        point = self._add(site, call, selection.layout, selection.rows)
        point.kind, point.selection = "choice", selection
        if point.key in self.plan.choices:
            found = selection.judged(self.plan.choices[point.key])
        else:
            found = self._observed_choice(point, selection)
        if found is None:
            return None
        rows, point.errors = found
        if site not in self.plan.always_patched and self.plan.may_patch and not self.plan.may_patch(point):
            return None
        point.patch = lambda: rows
        return None if torch.equal(rows, selection.rows) else rows

    def overwrite(self, site: Site) -> Tensor | None:
        entry = (
            self.search.recording.entries.get(self.plan.overwritten[site])
            if site in self.plan.overwritten
            else None
        )
        return entry.value.load() if entry else None

    def see_outputs(self, call: Call, outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> None:
        recording = self.search.recording
        readable = {
            name: one for name, one in outputs.items() if one.dtype in READABLE_DTYPES and one.numel()
        }
        pairs, logits, unpaired = paired_outputs(readable, recording, self.reference.runner.facts)
        if not pairs:
            side = "expected" if recording.outputs() else "actual" if readable else "each side"
            raise InputError(f"{side} returns no tensors or numbers that could be compared")
        self._outputs, self.unpaired_outputs = pairs, [*self.unpaired_outputs, *unpaired]
        for name, entry in pairs.items():
            layout = self.layout_at_edge(outputs[name])
            point = self._add(Site("", 0, "output", name), call, layout, rows := layout.rows(outputs[name]))
            point.kind = "logits" if name == logits else point.kind
            self._judge_by_role(point, rows, entry, tuple(outputs[name].shape))
        for slot, tensor in inputs.items():
            if entry_left := recording.entries.get(site := Site("", 0, "overwritten", slot)):
                layout = self.layout_at_edge(tensor)
                self._judge_by_role(
                    self._add(site, call, layout, layout.rows(tensor)), layout.rows(tensor), entry_left
                )
            elif self.has_written_to(slot):
                self.unpaired_outputs.append(f"overwritten argument {slot}")

    def cotangents(self, _: Step, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those that actual's backward pass started from."""
        found = {}
        for name, output in self._outputs.items():
            if entry := self.search.recording.entries.get(output.site.gradient):
                gradient, shape = entry.value.load().reshape(entry.shape), outputs[name].shape
                if gradient.numel() != shape.numel():  # a vocabulary that is padded on one side
                    gradient = torch.nn.functional.pad(gradient, (0, shape[-1] - gradient.shape[-1]))
                found[name] = gradient.reshape(shape)
        return found

    def see_weight_gradient(self, name: str, gradient: Tensor) -> None:
        self.reference.gradients.add(self._sketches, name, gradient)
        for user in self.reference.gradients.users.get(name, ()):
            self._judge_weight(user)

    def finish_weights(self) -> None:
        """A weight that got no gradient has one of zeros."""
        gradients = self.reference.gradients
        for name in gradients.add_zeros(self._sketches, self.reference.runner.weights):
            for user in gradients.users[name]:
                self._judge_weight(user)

    def _is_skipped(self, point: Point) -> bool:
        """What a skipped module makes is taken over. So what it is given has to be judged here."""
        skipped = self.reference.precision.skipped
        namesake = self.search.namesake(point.site, point.shape) if skipped else None
        if namesake is None:
            return False
        (entry,) = namesake.entries
        is_given = entry.call.module in skipped and point.is_per_token and point.kind != "indices"
        return is_given or entry.maker.module in skipped

    def _judge_weight(self, name: str) -> None:
        site, recording = Site(name, 0, "weight", "", True), self.search.recording
        candidates = self.reference.gradients.candidates(name, self._sketches)
        if candidates is None or not recording.has_weight_gradients or name in recording.frozen:
            return
        entry = recording.entries.get(site)
        theirs = entry.value.load() if entry else torch.zeros_like(candidates[0])
        # Weights of equal values, as fresh gains are, could be any of each other.
        origin = int(np.argmin([errors_between(theirs, one, "tokens")[0] for one in candidates]))
        point = Point(self.index, site, Call(""), (1, theirs.shape[1]), "tokens", False, origin=origin)
        if entry or candidates[origin].any():
            self.points[point.key] = point
            self._judge_by_role(point, candidates[origin], entry)

    def _add(self, site: Site, call: Call, layout: Layout, rows: Tensor) -> Point:
        if self.plan.stop_at and (self.index, site) == self.plan.stop_at:
            self._room = len(self.points) + self.plan.stop_after
        # On a device's autograd thread, an exception from a hook can end the process.
        if len(self.points) > self._room and not site.is_gradient:
            raise StopReplay
        shape, is_per_token = rows.shape, layout.grid is not None
        kind: Kind = "tokens" if is_per_token and not site.is_gradient else "pooled"
        kind = kind if rows.is_floating_point() else "indices"
        point = Point(self.index, site, call, (shape[0], shape[1]), kind, is_per_token)
        self.points[point.key] = point
        return point

    def _judge_by_role(
        self, point: Point, rows: Tensor, entry: Entry | None, shape: tuple[int, ...] = ()
    ) -> None:
        """Whatever it holds. No entry stands for a gradient of zeros."""
        value = entry.value if entry else None
        point.counterpart, point.entry = Counterpart.of(entry) if entry else None, entry
        if entry and not _fits(point, entry, shape):
            point.errors = np.full(len(rows), math.inf)
            point.remark = f"has shape {list(entry.shape)}, where expected's has {list(shape or rows.shape)}"
        else:
            theirs = value.load().to(rows.device) if value else torch.zeros_like(rows)
            point.errors = errors_at_the_end(theirs, rows, point.kind)
        point.is_final = True
        self._store_own(point, rows)

    def _counterparts(self, point: Point, rows: Tensor) -> Iterator[Counterpart]:
        site, search = point.site, self.search
        if site in self.plan.always_patched:
            yield from filter(None, [self.plan.always_patched[site].resolved(search.recording, point.shape)])
        elif site in self.plan.never_patched or site in self._known.never_patched:
            return
        elif site.is_gradient:
            yield from self._gradients(point, rows)
        else:
            yield from search.named(site, point.shape)
            if point.kind != "indices" and not self.reference.is_alone:
                yield from self._by_value(point, rows)

    def _by_value(self, point: Point, rows: Tensor) -> Iterator[Counterpart]:
        nearest, distance = self.search.nearest(point.shape, signature(rows))
        if nearest and distance <= 2 * self._radius:
            yield nearest
        if point.is_per_token and point.site not in self._known.searched:
            link, is_whole = self.search.in_columns(rows, self._last) or (None, False)
            if link and is_whole:
                yield from filter(None, [link.resolved(self.search.recording, point.shape)])
            point.guess = link

    def _gradients(self, point: Point, rows: Tensor) -> list[Counterpart]:
        """Another quantity has another gradient, so only the forward counterpart's are tried."""
        forward = self.points[self.index, point.site.forward].counterpart
        if forward is None or (point.site.is_result and point.call in self._in_pieces):
            return []
        namesake = self.search.namesake(point.site, point.shape)
        found = self.search.gradients_of(point.site, forward)
        if namesake and (same := [one for one in found if one.link.sites == namesake.link.sites]):
            found = same
        elif len(found) > 1:
            found.sort(key=lambda one: middle(errors_between(one.load(rows.device), rows, "pooled")))
        point.guess = found[0].link if found else None
        return found[:1]

    def _observed_choice(self, point: Point, selection: Selection) -> tuple[Tensor, np.ndarray] | None:
        search, is_always_patched = self.search, point.site in self.plan.always_patched
        if not is_always_patched and (
            point.site in self.plan.never_patched or point.site in self._known.never_patched
        ):
            return None
        candidates = list(search.named(point.site, point.shape))
        if not candidates and not self.reference.is_alone:
            unclaimed = (one for one in search.values if one.shape == point.shape and one not in self._claims)
            indices = [search.holders[one][0] for one in unclaimed if not one.dtype.is_floating_point]
            candidates = [Counterpart.of(entry) for entry in indices if entry.site.is_result][:_CHOICES_TRIED]
        for counterpart in candidates:
            found = selection.judged(counterpart.load(selection.own.device).long())
            if found and (is_always_patched or middle(found[1]) <= self._radius * (len(found[1]) < 4)):
                point.counterpart, point.entry = counterpart, counterpart.entries[0]
                self._claims[counterpart.values[0]] = 0
                return found
        return None

    def _is_same_quantity(
        self, point: Point, rows: Tensor, counterpart: Counterpart, errors: np.ndarray, error: float
    ) -> bool:
        """`error` is the median of the rows' `errors`."""
        value = counterpart.entries[0].value
        if point.kind == "indices":
            return not errors.any()
        if not value.dtype.is_floating_point or error > self._radius:
            return False
        if not point.is_per_token and errors.any() and rows.amin() < _MASK:
            return False
        # Padding may go to other experts, which shifts the rows of real tokens among an expert's.
        has_padding = self.grid is not None and self.grid.judged is not None
        if (
            has_padding
            and not point.is_per_token
            and not point.site.is_gradient
            and errors.max() > self._radius
        ):
            return False
        # The residual stream is near to itself a layer later, so a value that is taken has to fit as well.
        if counterpart.holds_the_same(self.search.namesake(point.site, point.shape)):
            return True
        claim = self._claims.get(value, math.inf) if counterpart.link.columns is None else math.inf
        return error <= max(2 * claim, self.reference.precision.least_floor)

    def _link(
        self, point: Point, rows: Tensor, counterpart: Counterpart, errors: np.ndarray, error: float
    ) -> None:
        value = counterpart.entries[0].value
        point.counterpart, point.errors, point.guess = counterpart, errors, None
        point.entry = _worst_entry(counterpart, rows)
        if not point.site.is_gradient:
            if counterpart.link.columns is None:
                self._claims.setdefault(value, error)
            elif point.site.edge == "output" and value.shape[1] > point.shape[1]:
                self._in_pieces.add(point.call)
            if point.kind != "indices":
                self._last = value
        self._store_own(point, rows)

    def _store_own(self, point: Point, rows: Tensor) -> None:
        """For the baseline to be measured against."""
        assert point.errors is not None
        if (
            point.counterpart
            and not np.count_nonzero(point.errors)
            and point.kind != "logits"
            and self.plan.stored_stride == 1
        ):
            point.own = partial(point.counterpart.load, rows.device)
        elif self._store:
            point.own = self._store.put(rows[:, :: self.plan.stored_stride])

    def free_own_values(self) -> None:
        self._store = None
        for point in self.points.values():
            point.own = None


def _worst_entry(counterpart: Counterpart, rows: Tensor) -> Entry:
    """Of several that stand side by side, the one whose columns are furthest off."""
    if len(counterpart.entries) == 1:
        return counterpart.entries[0]
    errors = errors_between(counterpart.load(rows.device).T, rows.T, "tokens")
    ends = np.cumsum([value.shape[1] for value in counterpart.values])
    owners = np.searchsorted(ends, list(counterpart.link.columns or range(len(errors))), side="right")
    return counterpart.entries[int(np.argmax([np.median(errors[owners == one]) for one in range(len(ends))]))]


def _fits(point: Point, entry: Entry, shape: tuple[int, ...]) -> bool:
    value = entry.value
    if point.kind == "logits":
        return value.is_per_token
    is_same_order = point.is_per_token or not shape or _squeezed(shape) == _squeezed(entry.shape)
    return value.shape == point.shape and is_same_order


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
