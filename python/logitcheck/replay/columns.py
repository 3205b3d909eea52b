"""Finding a tensor's columns among those of others.

Over enough tokens each channel has values of its own. So fused, split, interleaved and reordered tensors are
all found in one way, a column at a time.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from logitcheck.replay.links import Link
from logitcheck.replay.tensors.matching import RADIUS
from logitcheck.replay.tensors.measure import spread_places
from logitcheck.traces.recording import Entry

FEWEST_ROWS = 12  # over fewer, unrelated channels are alike by chance

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 32, 24
_COLUMNS_AT_ONCE = 1024


def find_columns(rows: Tensor, candidates: Sequence[Entry]) -> tuple[Link, bool] | None:
    """A link, and whether all columns were found. If not, the rest are guessed to fill a free tensor."""
    picked = torch.from_numpy(spread_places(len(rows), _SAMPLED_ROWS)).to(rows.device)
    wanted = _channels(rows, picked)
    known = torch.cat([_channels(entry.value.load().to(rows.device), picked) for entry in candidates])
    probed = torch.from_numpy(spread_places(len(wanted), _SAMPLED_COLUMNS))
    places, is_found = _nearest(wanted[probed.to(rows.device)], known)
    if is_found.float().mean() < 0.25:
        return None
    offsets = (places - probed)[is_found].unique()
    if is_found.all() and len(offsets) == 1 and 0 <= offsets[0] <= len(known) - len(wanted):
        places, is_found = offsets[0] + torch.arange(len(wanted)), torch.ones(len(wanted), dtype=torch.bool)
    else:
        places, is_found = _nearest(wanted, known)
    ends = list(accumulate(entry.value.shape[1] for entry in candidates))
    spans = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    is_whole = bool(is_found.float().mean() > 0.9) and len(places.unique()) == len(places)
    if not is_whole:
        used = set(places[is_found].tolist())
        free = (span for span in spans if len(span) == int((~is_found).sum()) and used.isdisjoint(span))
        if (span := next(free, None)) is None:
            return None
        places[~is_found] = torch.tensor(span)
    link = _link(places.tolist(), parts := dict(zip(candidates, spans, strict=True)))
    if len(link.sites) > 1 and sum(len(span) for one, span in parts.items() if one.site in link.sites) > len(
        wanted
    ):
        # A fused tensor takes all of its parts. Else some channels are just alike, as across an activation.
        most = max(parts, key=lambda one: sum(place in parts[one] for place in places.tolist()))
        return (Link((most.site,)), False) if len(parts[most]) == len(wanted) else None
    return link, is_whole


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


def _channels(rows: Tensor, picked: Tensor) -> Tensor:
    return rows[picked].T.float().nan_to_num(0, 0, 0)


def _nearest(wanted: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """For each wanted channel the nearest known one, and whether that is near."""
    found = [torch.cdist(chunk, known).min(1) for chunk in wanted.split(_COLUMNS_AT_ONCE)]
    distances, places = (torch.cat(parts) for parts in zip(*found, strict=True))
    return places.cpu(), (distances < 2 * RADIUS * wanted.norm(dim=1)).cpu()
