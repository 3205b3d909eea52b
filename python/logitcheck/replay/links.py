"""Where in a trace one of the reference's tensors is to be found."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.traces.recording import Entry, Recording, Site, Value

_LAYER = re.compile(r"(?<![^.])\d+(?![^.])")


class Link(NamedTuple):
    """Sites in actual. It holds for any call of the model."""

    sites: tuple[Site, ...]
    columns: tuple[int, ...] | range | None = None  # of their values side by side, as for a fused q, k and v

    def resolved(self, recording: Recording, shape: tuple[int, int]) -> "Counterpart | None":
        if not all(site in recording.entries for site in self.sites):
            return None
        entries = tuple(recording.entries[site] for site in self.sites)
        width = sum(entry.value.shape[1] for entry in entries)
        if self.columns is not None:
            last = self.columns[-1] if isinstance(self.columns, range) else max(self.columns)
            width = len(self.columns) if last < width else -1
        fits = width == shape[1] and all(entry.value.shape[0] == shape[0] for entry in entries)
        return Counterpart(self, entries) if fits else None


class Counterpart(NamedTuple):
    """A link in one recording."""

    link: Link
    entries: tuple[Entry, ...]

    @classmethod
    def of(cls, entry: Entry) -> "Counterpart":
        return cls(Link((entry.site,)), (entry,))

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple([entry.value for entry in self.entries])

    def holds_the_same(self, other: "Counterpart | None") -> bool:
        if other is self:
            return True
        if other is None or self.entries[0].value is not other.entries[0].value:
            return False
        is_single = len(self.entries) == len(other.entries) == 1
        return self.link.columns == other.link.columns and (is_single or self.values == other.values)

    def load(self, device: torch.device) -> Tensor:
        parts, columns = [entry.value.load() for entry in self.entries], self.link.columns
        parts = [part if part.device == device else part.to(device) for part in parts]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if isinstance(columns, range):
            return whole[:, columns.start : columns.stop]
        return whole if columns is None else whole[:, torch.tensor(columns, device=device)]


@dataclass
class KnownSites:
    """What one replay has shown about the reference's sites, and the next need not find out again."""

    never_patched: set[Site] = field(default_factory=set)  # actual holds another quantity there, to no harm
    floors: dict[Site, float] = field(default_factory=dict)  # the baseline's, on the last probe that it ran
    searched: set[Site] = field(default_factory=set)  # no columns of actual's are theirs
    truncates: bool | None = None  # whether actual rounds toward zero, once that is measured
    _links: dict[Site, Link] = field(default_factory=dict)

    def learn(self, site: Site, link: Link) -> None:
        """The first layer that agrees also says where to look in the others."""
        self._links.setdefault(site, link)
        layer = _LAYER.search(site.module)
        if layer and all((own := _LAYER.search(one.module)) and own[0] == layer[0] for one in link.sites):
            self._links.setdefault(_in_layer(site, "#"), link)

    def links(self, site: Site) -> list[Link]:
        found = []
        if (layer := _LAYER.search(site.module)) and (model := self._links.get(_in_layer(site, "#"))):
            found.append(model._replace(sites=tuple(_in_layer(one, layer[0]) for one in model.sites)))
        own = self._links.get(site)
        return [*found, own] if own and own not in found else found


def _in_layer(site: Site, layer: str) -> Site:
    return site._replace(module=_LAYER.sub(layer, site.module, count=1))
