"""Matching actual's tensors, one at a time, with expected's, and telling what is wrong with the rest."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.weights.lookup import NARROW, WeightIndex, WeightMatch
from logitcheck.checks.weights.naming import layer_of
from logitcheck.checks.weights.result import WeightFault
from logitcheck.replay.matching import row_errors
from logitcheck.replay.ranks.regions import Overlap, matrix_of
from logitcheck.report.text import number

_SAMPLED_LINES, _SAMPLED_COLUMNS, _MOST_SHARDS = 16, 32, 16
_RELATED = 0.7  # a relative error; that of unrelated values is 1.4


class _Unmatched(NamedTuple):
    """One of actual's tensors that expected does not hold whole."""

    name: str
    shape: torch.Size
    sample: Tensor  # the start of its first lines that were not found
    error: float | None  # against its namesake
    stale: list[str]  # the earlier weights that it holds


class WeightMatcher:
    def __init__(self, expected: Mapping[str, Tensor], previous: Mapping[str, Tensor] | None) -> None:
        self._expected, self._current = expected, WeightIndex(expected)
        self._previous = WeightIndex(previous) if previous else None
        self._seen: dict[tuple[str, bool], Tensor] = {}  # which of a weight's rows, or columns
        self._sources: dict[str, list[str]] = {}
        self._unmatched: list[_Unmatched] = []
        self._faults: list[WeightFault] = []
        self.count, self.rounded, self.is_rearranged = 0, Counter[torch.dtype](), False
        self._widened: list[str] = []
        self._has_all_digits = False
        self.reordered: list[str] = []
        self.quantised: list[str] = []

    def add(self, name: str, tensor: Tensor) -> None:
        self.count += 1
        namesake = self._expected.get(name)
        is_coded = tensor.itemsize == 1 or not tensor.is_floating_point()
        if is_coded and tensor.ndim > 1 and (namesake is None or namesake.dtype != tensor.dtype):
            self.quantised.append(name)
            return
        found = self._current.find(name, tensor)
        for overlap in found.overlaps:
            self._mark_seen(overlap)
        is_alike = namesake is not None and namesake.shape == tensor.shape
        if not found.is_whole:
            self._add_unmatched(name, tensor, found, namesake if is_alike else None)
            return
        sources = list(dict.fromkeys(one.name for one in found.overlaps))
        is_plain = sources == [name] and all(_is_plain(one) for one in found.overlaps)
        is_reordered = any(
            one.theirs.lines is not None and (one.theirs.lines.diff() < 0).any() for one in found.overlaps
        )
        self.rounded[found.dtype] += any(self._expected[one].dtype != found.dtype for one in sources)
        self._note_digits(name, tensor, found.dtype, sources)
        if (
            namesake is not None
            and name not in sources
            and not _are_tied(namesake, self._expected[sources[0]])
        ):
            self._faults.append(
                WeightFault(name, name, "misplaced", f"holds the values of expected's {sources[0]}")
            )
        elif is_alike and not is_plain:
            words = "with its rows or columns in another order" if is_reordered else "transposed"
            self._faults.append(WeightFault(name, name, "different", f"is expected's, {words}"))
        elif not is_plain:
            # A constant tensor, such as an untrained norm's, could be any layer's.
            self.is_rearranged, self._sources[name] = True, sources if tensor.min() != tensor.max() else []
            if is_reordered:
                self.reordered.append(name)

    @property
    def coarser(self) -> list[str]:
        """Float32 tensors that agree only to 16 bits, beside others that agree in full. They may be stale."""
        return self._widened if self._has_all_digits else []

    def _note_digits(self, name: str, tensor: Tensor, dtype: torch.dtype, sources: list[str]) -> None:
        """Equality in 16 bits may hide an overflow, or a float32 weight that is stale."""
        if (
            dtype == torch.float16
            and tensor.isinf().any()
            and all(self._expected[one].isfinite().all() for one in sources)
        ):
            self._faults.append(WeightFault(name, sources[0], "different", "has overflowed in float16"))
        if (
            tensor.itemsize <= 2
            or not tensor.is_floating_point()
            or any(self._expected[one].itemsize <= 2 for one in sources)
        ):
            return
        if dtype.itemsize > 2:
            self._has_all_digits = self._has_all_digits or not any(
                torch.equal(tensor.to(one).to(tensor.dtype), tensor) for one in NARROW
            )
        elif (
            self._previous
            and (earlier := self._previous.find(name, tensor)).is_whole
            and earlier.dtype.itemsize > 2
        ):
            self._faults.append(WeightFault(name, sources[0], "stale", "still has the previous values"))
        else:
            self._widened.append(name)

    def faults(self) -> tuple[list[WeightFault], list[str], list[str]]:
        """The faults, actual's tensors that match nothing, and expected's that were seen only in part."""
        shares, extra = self._shares(), []
        faults = [*self._faults, *self._in_other_layers()]
        lacking = {name: one for name, one in self._expected.items() if shares[name] < 1}
        for unmatched in self._unmatched:
            if fault := self._fault_of(unmatched, lacking):
                faults.append(fault)
            else:
                extra.append(unmatched.name)
        named = {one.expected_name for one in faults} | {
            name for one in self._unmatched for name in one.stale
        }
        lacking = {name: one for name, one in lacking.items() if name not in named}
        if not self.quantised:  # which may stand for any
            faults += [
                WeightFault(name, name, "missing", "is not in actual") for name in lacking if not shares[name]
            ]
        return faults, extra, [name for name in lacking if shares[name]]

    def _add_unmatched(self, name: str, tensor: Tensor, found: WeightMatch, namesake: Tensor | None) -> None:
        lines = matrix_of(tensor).cpu()
        is_new = lines.any(1) | (not found.overlaps)
        for _, own, _ in found.overlaps:
            is_new[own.lines if own.lines is not None and not own.is_transposed else []] = False
        # A few of a vector's elements are equal by chance, so its other parts are left out of the search.
        rest = tensor.flatten()[is_new.to(tensor.device)] if tensor.ndim == 1 else tensor
        earlier = (
            self._previous.find(name, rest)
            if self._previous and rest.numel()
            else WeightMatch([], False, tensor.dtype)
        )
        is_stale = earlier.is_whole or (
            bool(earlier.overlaps)
            and tensor.ndim > 1
            and _are_all_lines([*earlier.overlaps, *found.overlaps], tensor)
        )
        fresh = {one.name for one in found.overlaps if _is_all_of(one, self._expected[one.name])}
        stale = [one.name for one in earlier.overlaps if one.name not in fresh] if is_stale else []
        sample = lines[is_new.nonzero()[:_SAMPLED_LINES, 0], :_SAMPLED_COLUMNS]
        error = None if namesake is None else _error(tensor, namesake)
        self._unmatched.append(_Unmatched(name, tensor.shape, sample, error, stale))

    def _fault_of(self, unmatched: _Unmatched, lacking: Mapping[str, Tensor]) -> WeightFault | None:
        name, shape, sample, error, stale = unmatched
        if stale:
            whose = "" if stale == [name] else f" of {', '.join(dict.fromkeys(stale))}"
            return WeightFault(name, stale[0], "stale", f"still has the previous values{whose}")
        if error is not None:
            return WeightFault(
                name, name, "different", f"differs from expected's by {number(error)} of its size"
            )
        if name in self._expected:
            words = (
                f"has shape {list(shape)} for expected's {list(self._expected[name].shape)}, and other values"
            )
            return WeightFault(name, name, "different", words)
        errors = {
            other: _least_error(sample, one)
            for other, one in lacking.items()
            if (one.ndim > 1) == (len(shape) > 1)
        }
        other = min(errors, key=lambda one: (layer_of(one) != layer_of(name), errors[one]), default=None)
        if other is None:
            return None
        if errors[other] < _RELATED:
            return WeightFault(name, other, "different", f"differs from expected's {other}")
        return WeightFault(name, None, "different", "holds values that expected does not have")

    def _in_other_layers(self) -> Iterator[WeightFault]:
        """A stage of a pipeline may count its layers from 0, so the commonest offset is taken as right."""
        offsets = {
            (name, source): theirs - ours
            for name, sources in self._sources.items()
            for source in sources
            if (ours := layer_of(name)) is not None and (theirs := layer_of(source)) is not None
        }
        counts = Counter(offsets.values())
        usual = max(counts, key=lambda one: (counts[one], -abs(one)), default=0)
        is_stage = len({layer_of(name) for name, _ in offsets}) < len(
            {layer_of(one) for one in self._expected} - {None}
        )
        for (name, source), offset in offsets.items():
            if offset != (usual if is_stage or len(counts) == 1 else 0):
                yield WeightFault(name, source, "misplaced", f"holds the values of expected's {source}")

    def _mark_seen(self, overlap: Overlap) -> None:
        name, _, (is_transposed, lines, _) = overlap
        weight = self._expected[name]
        count = len(matrix_of(torch.empty_like(weight, device="meta"), is_transposed))
        seen = self._seen.setdefault((name, is_transposed), torch.zeros(count, dtype=torch.bool))
        seen[slice(None) if lines is None else lines] = True

    def _shares(self) -> dict[str, float]:
        """Of each of expected's weights. One that is tied counts as seen if its other name is."""
        by_place: dict[tuple[object, ...], float] = defaultdict(float)
        for (name, _), seen in self._seen.items():
            place = _place(self._expected[name])
            by_place[place] = max(by_place[place], int(seen.sum()) / len(seen))
        return {name: by_place[_place(one)] for name, one in self._expected.items()}


def _place(weight: Tensor) -> tuple[object, ...]:
    return weight.device, weight.data_ptr(), weight.shape


def _are_tied(one: Tensor, other: Tensor) -> bool:
    return _place(one) == _place(other)


def _is_plain(overlap: Overlap) -> bool:
    return (
        overlap.own.is_whole
        and overlap.theirs.is_whole
        and overlap.own.is_transposed == overlap.theirs.is_transposed
    )


def _are_all_lines(overlaps: list[Overlap], tensor: Tensor) -> bool:
    own = [one.own.lines for one in overlaps if one.own.is_transposed == overlaps[0].own.is_transposed]
    if any(lines is None for lines in own):
        return True
    return len(torch.cat(own).unique()) == len(matrix_of(tensor, overlaps[0].own.is_transposed))  # type: ignore[arg-type]


def _error(ours: Tensor, theirs: Tensor) -> float:
    rows = (
        one.reshape(1, -1) if one.is_floating_point() else one.reshape(1, -1).double()
        for one in (ours, theirs)
    )
    return float(row_errors(*rows)[0])


def _least_error(sample: Tensor, weight: Tensor) -> float:
    """Against the start of any shard of `weight`."""
    lines = matrix_of(weight)
    starts = ({size * part // _MOST_SHARDS for part in range(_MOST_SHARDS)} for size in lines.shape)
    places = [*((row, 0) for row in next(starts)), *((0, column) for column in next(starts))]
    parts = (
        lines[row : row + len(sample), column : column + sample.shape[1]].cpu() for row, column in places
    )
    return min(
        (_error(sample, one) for one in parts if one.shape == sample.shape and one.numel()), default=math.inf
    )


def _is_all_of(overlap: Overlap, weight: Tensor) -> bool:
    lines = overlap.theirs.lines
    return lines is None or (weight.ndim < 2 and len(lines) == weight.numel())
