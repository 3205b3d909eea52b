"""Looking in one recording for the counterpart of a tensor of the reference: by name, else by value."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from logitcheck.replay.columns import FEWEST_ROWS, ColumnIndex
from logitcheck.replay.links import Counterpart, KnownSites, Link
from logitcheck.replay.matching import Matcher, signature
from logitcheck.replay.renaming import Renaming
from logitcheck.traces.recording import Entry, Recording, Site, Value

Shape = tuple[int, int]

_NEIGHBOURS = 6  # how many of the tensors that come next may hold a tensor's columns


class Search:
    """`known_sites` and `renaming` say what a site is called in actual."""

    def __init__(self, recording: Recording, renaming: Renaming, known_sites: KnownSites) -> None:
        self.recording, self._renaming, self._known = recording, renaming, known_sites
        self.holders: dict[Value, list[Entry]] = defaultdict(list)  # in order; the first is where it appears
        for site, entry in recording.entries.items():
            if not site.is_gradient:
                self.holders[entry.value].append(entry)
        self.values = list(self.holders)
        self.order = {value: index for index, value in enumerate(self.values)}
        self._matcher: Matcher[Value] = Matcher()
        self._indexed: set[Shape] = set()
        self._namesakes: dict[Site, Counterpart] = {}
        self._columns: ColumnIndex | None = None

    def namesake(self, site: Site, shape: Shape) -> Counterpart | None:
        """Actual's tensor at the site of the same name, if it has this shape."""
        if (found := self._namesakes.get(site)) is None and (entry := self.entry_named(site)):
            found = self._namesakes[site] = Counterpart.of(entry)
        return found if found and found.entries[0].value.shape == shape else None

    def entry_named(self, site: Site) -> Entry | None:
        is_models_own = not site.module and site.edge != "choice"
        module = "" if is_models_own else self._renaming.to_actual.get(site.module)
        if module is None:
            return None
        return self.recording.entries.get(site if module == site.module else Site(module, *site[1:]))

    def has_idle_namesake(self, site: Site) -> bool:
        module = self._renaming.to_actual.get(site.module)
        return module is not None and all(call.module != module for call in self.recording.calls)

    def named(self, site: Site, shape: Shape) -> Iterator[Counterpart]:
        """Its namesake, and what agreed with it in another layer or on another probe."""
        if found := self.namesake(site, shape):
            yield found
        yield from filter(None, (link.resolved(self.recording, shape) for link in self._known.links(site)))

    def nearest(
        self, shape: Shape, sample: np.ndarray, among: set[Value] | None = None
    ) -> tuple[Counterpart | None, float]:
        if shape not in self._indexed:
            self._indexed.add(shape)
            for value in self.values:
                if value.shape == shape and value.dtype.is_floating_point:
                    self._matcher.add(shape, signature(value.load()), value)
        found, distance = self._matcher.nearest(shape, sample, None if among is None else among.__contains__)
        return Counterpart.of(self.holders[found][0]) if found else None, distance

    def in_columns(self, rows: Tensor, after: Value | None) -> tuple[Link, bool] | None:
        """Among the tensors with as many rows, from the last that was found on."""
        start = self.order.get(after, 0) if after else 0  # it may be of the step before
        window = (
            self.holders[value][0]
            for value in self.values[start : start + 4 * _NEIGHBOURS]
            if value.shape[0] == len(rows) and value.dtype.is_floating_point
        )
        candidates = [entry for _, entry in zip(range(_NEIGHBOURS), window, strict=False)]
        if not candidates or len(rows) < FEWEST_ROWS:
            return None
        # Behind a gross fault nothing is found any more, so the candidates stay the same.
        if self._columns is None or self._columns.candidates != candidates:
            self._columns = ColumnIndex(candidates, rows.device)
        return self._columns.find(rows)

    def gradients_of(self, site: Site, forward: Counterpart) -> list[Counterpart]:
        """Wherever the forward value crossed a boundary in the same direction, the last first."""
        sites: list[tuple[Site, ...]] = [forward.link.sites]
        if len(forward.entries) == 1:
            sites = [
                (one.site,) for one in reversed(self.holders[forward.values[0]]) if one.site.edge == site.edge
            ]
        entries = self.recording.entries
        return [
            Counterpart(Link(own, forward.link.columns), tuple(entries[one] for one in own))
            for own in (tuple(one.gradient for one in group) for group in sites)
            if all(one in entries and one.edge == site.edge for one in own)
            if [entries[one].value.shape for one in own] == [value.shape for value in forward.values]
        ]
