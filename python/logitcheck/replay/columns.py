"""Finding a tensor's columns among those of others.

Over enough tokens each channel has values of its own. So fused, split, interleaved and reordered tensors are
all found in one way, a column at a time.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from logitcheck.replay.links import Link
from logitcheck.replay.matching import RADIUS, spread_places
from logitcheck.traces.recording import Entry

FEWEST_ROWS = 12  # over fewer, unrelated channels are alike by chance

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 32, 24
_COLUMNS_AT_ONCE = 1024
_SOME, _NEARLY_ALL = 0.25, 0.9  # shares of the columns that were found


class ColumnIndex:
    """Those of `candidates` side by side, on a sample of their rows. All have as many rows."""

    def __init__(self, candidates: Sequence[Entry], device: torch.device) -> None:
        self.candidates = candidates
        self._rows = torch.from_numpy(spread_places(candidates[0].value.shape[0], _SAMPLED_ROWS)).to(device)
        self._known = torch.cat([self._sampled(entry.value.load().to(device)) for entry in candidates], 1)
        self._squares = self._known.square().sum(0)
        ends = list(accumulate(entry.value.shape[1] for entry in candidates))
        self._spans = dict(zip(candidates, map(range, [0, *ends], ends), strict=True))

    def find(self, rows: Tensor) -> tuple[Link, bool] | None:
        """A link, and whether all columns were found. If not, the rest are guessed to fill a free tensor."""
        width = rows.shape[1]
        probed = torch.from_numpy(spread_places(width, _SAMPLED_COLUMNS))
        places, is_found = self._nearest(rows.index_select(1, probed.to(rows.device)))
        if is_found.float().mean() < _SOME:
            return None
        offsets = (places - probed)[is_found].unique()
        if is_found.all() and len(offsets) == 1 and 0 <= offsets[0] <= self._known.shape[1] - width:
            places, is_found = offsets[0] + torch.arange(width), torch.ones(width, dtype=torch.bool)
        else:
            chunks = map(self._nearest, rows.split(_COLUMNS_AT_ONCE, 1))
            places, is_found = map(torch.cat, zip(*chunks, strict=True))
        is_whole = bool(is_found.float().mean() > _NEARLY_ALL) and len(places.unique()) == width
        if not is_whole:
            used, lacking = set(places[is_found].tolist()), int((~is_found).sum())
            free = (span for span in self._spans.values() if len(span) == lacking and used.isdisjoint(span))
            if (span := next(free, None)) is None:
                return None
            places[~is_found] = torch.tensor(span)
        link = _link(found := places.tolist(), self._spans)
        offered = sum(len(span) for one, span in self._spans.items() if one.site in link.sites)
        if len(link.sites) > 1 and offered > width:
            # A fused tensor takes all of its parts. Else its channels are just alike, as after a ReLU.
            most = max(self._spans, key=lambda one: sum(place in self._spans[one] for place in found))
            return (Link((most.site,)), False) if len(self._spans[most]) == width else None
        return link, is_whole

    def _sampled(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._rows).float().nan_to_num(0, 0, 0)

    def _nearest(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For each of their columns the nearest known one, and whether that is near."""
        wanted = self._sampled(rows).T
        with torch.autocast(rows.device.type, enabled=False):
            # The squared distances, less the wanted column's own square.
            least, places = torch.addmm(self._squares, wanted, self._known, alpha=-2).min(1)
        squares = wanted.square().sum(1)
        return places.cpu(), (least + squares < (2 * RADIUS) ** 2 * squares).cpu()


def _link(places: list[int], spans: dict[Entry, range]) -> Link:
    used = set(places)
    parts = {entry: span for entry, span in spans.items() if not used.isdisjoint(span)}
    column_of = {
        place: column for column, place in enumerate(place for span in parts.values() for place in span)
    }
    columns = tuple(column_of[place] for place in places)
    run = range(columns[0], columns[0] + len(columns))
    sites = tuple(entry.site for entry in parts)
    if columns != tuple(run):
        return Link(sites, columns)
    return Link(sites, None if len(parts) == 1 and len(run) == len(column_of) else run)
