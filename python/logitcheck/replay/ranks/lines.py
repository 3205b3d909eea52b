"""Finding the lines of a rank's piece among those of expected's weights, by value.

A matrix that is cut along one axis keeps whole lines along the other. So shards, fused and padded weights,
and experts under other numbers need no rule of their own.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.replay.ranks.regions import Overlap, Region, matrix_of
from logitcheck.replay.weights.pairing import line_hashes

_SHORTEST_LINE = 4  # shorter ones are equal by chance


class _Stretch(NamedTuple):
    """All lines of a weight, or of a run of its columns."""

    name: str
    region: Region
    hashes: np.ndarray


class _HashTable:
    def __init__(self, stretches: list[_Stretch]) -> None:
        self.stretches = stretches
        self.hashes = np.concatenate([np.zeros(0, np.int64), *(one.hashes for one in stretches)])
        self.owners = np.repeat(np.arange(len(stretches)), [len(one.hashes) for one in stretches])
        self.starts = np.cumsum([0, *(len(one.hashes) for one in stretches)])
        self._order = np.argsort(self.hashes, kind="stable")
        self._sorted = self.hashes[self._order]

    def places_of(
        self, hashes: np.ndarray, is_flat: np.ndarray, preference: Callable[[str], Any]
    ) -> np.ndarray:
        """-1 for a line that is not here. One that is here several times goes where its neighbours lead."""
        first, end = (np.searchsorted(self._sorted, hashes, side) for side in ("left", "right"))  # type: ignore[call-overload]
        is_sure = (end - first == 1) & ~is_flat
        places = np.full(len(hashes), -1)
        places[is_sure] = self._order[first[is_sure]]
        unsure = np.flatnonzero((end > first) & ~is_sure).tolist()

        def place_beside(line: int, way: int) -> None:
            known = places[line - way] if 0 <= line - way < len(places) else -1
            at = known + way
            is_inside = known >= 0 and 0 <= at < len(self.hashes) and self.owners[at] == self.owners[known]
            if places[line] < 0 and is_inside and self.hashes[at] == hashes[line]:
                places[line] = at

        for may_choose in (False, True):
            for line in unsure:
                place_beside(line, 1)
                if may_choose and places[line] < 0 and not is_flat[line]:
                    equal = self._order[first[line] : end[line]]
                    places[line] = min(equal, key=lambda at: preference(self.stretches[self.owners[at]].name))
            for line in reversed(unsure):
                place_beside(line, -1)
        return places


class LineIndex:
    def __init__(self, weights: Mapping[str, Tensor], ranks: int) -> None:
        self._weights = {name: weight for name, weight in weights.items() if weight.ndim > 1}
        self._ranks = ranks
        self._tables: dict[tuple[int, torch.dtype, bool], _HashTable] = {}

    def find(self, piece: Tensor, dtype: torch.dtype, preference: Callable[[str], Any]) -> list[Overlap]:
        """Lines are compared in `dtype`. Of equal weights, that of least `preference` is taken."""
        for is_cut_twice in (False, True):
            found = [self._found(piece, way, dtype, is_cut_twice, preference) for way in (False, True)]
            if best := max(found, key=lambda overlaps: _share(overlaps, piece)):
                return best
        return []

    def _found(
        self,
        piece: Tensor,
        is_transposed: bool,
        dtype: torch.dtype,
        is_cut_twice: bool,
        preference: Callable[[str], Any],
    ) -> list[Overlap]:
        lines = matrix_of(piece, is_transposed).to(dtype)
        if lines.shape[1] < _SHORTEST_LINE:
            return []
        table = self._table(lines.shape[1], dtype, is_cut_twice)
        is_flat = (lines == lines[:, :1]).all(1).numpy()
        places = table.places_of(line_hashes(lines).numpy(), is_flat, preference)
        own, overlaps = np.flatnonzero(places >= 0), []
        owners = table.owners[places[own]]
        for owner in dict.fromkeys(owners.tolist()):
            name, region, hashes = table.stretches[owner]
            ours = own[owners == owner]
            theirs = region._replace(lines=_unless_all(places[ours] - table.starts[owner], len(hashes)))
            overlaps.append(Overlap(name, Region(is_transposed, _unless_all(ours, len(lines))), theirs))
        return overlaps

    def _table(self, width: int, dtype: torch.dtype, is_cut_twice: bool) -> _HashTable:
        if (key := (width, dtype, is_cut_twice)) not in self._tables:
            stretches = []
            for name, weight in self._weights.items():
                for is_transposed in (False, True):
                    shape = weight.flatten(1).shape if weight.ndim > 3 else weight.shape
                    count, rest = divmod(shape[-2 if is_transposed else -1], width)
                    if rest or not (1 < count <= self._ranks if is_cut_twice else count == 1):
                        continue
                    for columns in torch.arange(count * width).split(width):
                        region = Region(is_transposed, None, columns if is_cut_twice else None)
                        hashes = line_hashes(region.of(weight.detach().to(dtype))).cpu().numpy()
                        stretches.append(_Stretch(name, region, hashes))
            self._tables[key] = _HashTable(stretches)
        return self._tables[key]


def _share(overlaps: list[Overlap], piece: Tensor) -> float:
    """Of the piece's lines, those that were found."""
    return sum(
        1 if own.lines is None else len(own.lines) / len(matrix_of(piece, own.is_transposed))
        for _, own, _ in overlaps
    )


def _unless_all(lines: np.ndarray, count: int) -> Tensor | None:
    return None if np.array_equal(lines, np.arange(count)) else torch.from_numpy(lines)
