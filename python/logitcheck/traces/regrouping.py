"""Recordings cut to the tokens of other calls: for a model against itself, or one that an engine batches."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from logitcheck.traces.recording import Recording, Site, Step, Value


def regrouped(recordings: Sequence[Recording], steps: Sequence[Step]) -> list[Recording]:
    """What has a row for each token at the same site in every recording, as if `steps` had been run."""
    places = torch.cat([_places(recording.step) for recording in recordings])
    row_of = torch.zeros(int(places.max()) + 1, dtype=torch.long).index_put(
        (places,), torch.arange(len(places))
    )
    last, parts = recordings[-1], dict[Site, tuple[Value, ...]]()
    for site, entry in last.entries.items():
        values = tuple(one.entries[site].value for one in recordings if site in one.entries)
        fits = all(value.is_per_token and value.shape[1] == entry.value.shape[1] for value in values)
        if fits and len(values) == len(recordings):
            parts[site] = values
    found = []
    for step in steps:
        picked = row_of[_places(step)]
        cut = {
            values: replace(
                values[0], shape=(len(picked), values[0].shape[1]), load=partial(_rows, values, picked)
            )
            for values in dict.fromkeys(parts.values())
        }
        assert step.grid is not None
        tokens = step.grid.places.shape
        # The operations of the pass that has the step's last token.
        own = next(one for one in recordings if _places(step)[-1] in _places(one.step))
        entries = {
            site: replace(own.entries[site], value=cut[values], shape=(*tokens, cut[values].shape[1]))
            for site, values in parts.items()
        }
        found.append(replace(own, step=step, entries=entries, unused=last.unused))
    return found


def _places(step: Step) -> Tensor:
    assert step.grid is not None
    return step.grid.of_judged(step.grid.places)


def _rows(values: Sequence[Value], picked: Tensor) -> Tensor:
    rows = [value.load() for value in values]
    return torch.cat([one.to(rows[0].device) for one in rows])[picked.to(rows[0].device)]
