"""Finding a tensor's values among one side's weights, whatever it is called and however it is cut."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.weights.naming import layer_of
from logitcheck.replay.ranks.lines import LineIndex
from logitcheck.replay.ranks.regions import Overlap, Region, matrix_of

_SHORTEST_RUN = 4  # of a vector's elements; fewer are equal by chance
NARROW = (torch.bfloat16, torch.float16)


class WeightMatch(NamedTuple):
    overlaps: list[Overlap]
    is_whole: bool  # all of the tensor, but for zeros that pad it
    dtype: torch.dtype  # in which the values are equal


class WeightIndex:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = weights
        self._matrices = LineIndex({name: one for name, one in weights.items() if one.is_floating_point()}, 1)
        self._vectors = {name: one.flatten().cpu() for name, one in weights.items() if one.ndim < 2}
        self._dtypes = {one.dtype for one in weights.values()}
        self._uses = dict.fromkeys(weights, 0)

    def find(self, name: str, tensor: Tensor) -> WeightMatch:
        """Of several equal weights, it takes the one of this name, or else the least used, in its layer."""
        found = WeightMatch([], False, tensor.dtype)
        namesake = self.weights.get(name)
        for dtype in self._precisions(tensor, namesake):
            is_alike = namesake is not None and namesake.squeeze().shape == tensor.squeeze().shape
            if namesake is not None and is_alike and _are_equal(tensor, namesake, dtype):
                found = WeightMatch([Overlap(name, Region(), Region())], True, dtype)
                break
        else:
            for dtype in self._precisions(tensor, namesake) if tensor.is_floating_point() else ():
                overlaps = self._by_value(name, tensor.cpu(), dtype)
                if overlaps and (not found.overlaps or _is_whole(overlaps, tensor)):
                    found = WeightMatch(overlaps, _is_whole(overlaps, tensor), dtype)
                if found.is_whole:
                    break
        for overlap in found.overlaps:
            self._uses[overlap.name] += 1
        return found

    def _precisions(self, tensor: Tensor, namesake: Tensor | None) -> Iterator[torch.dtype]:
        """Either side may be the other's rounding, and may have been widened again."""
        if not tensor.is_floating_point() or tensor.itemsize <= 2:
            yield tensor.dtype
            return
        held = self._dtypes if namesake is None else {namesake.dtype}
        yield from dict.fromkeys(
            one for one in (tensor.dtype, torch.float32, *NARROW) if one in held or one == tensor.dtype
        )
        yield from (
            one for one in NARROW if one not in held and torch.equal(tensor.to(one).to(tensor.dtype), tensor)
        )

    def _by_value(self, name: str, tensor: Tensor, dtype: torch.dtype) -> list[Overlap]:
        def preference(other: str) -> tuple[bool, int, bool]:
            return other != name, self._uses[other], layer_of(other) != layer_of(name)

        if tensor.ndim > 1:
            return self._matrices.find(tensor, dtype, preference)
        vectors = {one: self._vectors[one].to(dtype) for one in sorted(self._vectors, key=preference)}
        values = tensor.flatten().to(dtype)
        runs = list(_runs(values, vectors))
        # What follows a part that is not found is looked up from the end.
        rest = values[sum(len(own) for _, own, _ in runs) :]
        mirrored = {name: one.flip(0) for name, one in vectors.items()} if len(rest) >= _SHORTEST_RUN else {}
        for other, own, theirs in _runs(rest.flip(0), mirrored):
            runs.append((other, len(values) - 1 - own.flip(0), len(vectors[other]) - 1 - theirs.flip(0)))
        return [Overlap(other, Region(False, own), Region(False, theirs)) for other, own, theirs in runs]


def _runs(values: Tensor, vectors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The parts of `vectors` that `values` starts with, and their places in both."""
    start = 0
    while start < len(values):
        runs = [(*_run(values[start:], one), name) for name, one in vectors.items()]
        length, at, name = max(runs, key=lambda run: run[0], default=(0, 0, ""))
        if length < min(_SHORTEST_RUN, len(values)):
            return
        yield name, torch.arange(start, start + length), torch.arange(at, at + length)
        start += length


def _run(wanted: Tensor, held: Tensor) -> tuple[int, int]:
    """How many of the first of `wanted` stand in a row in `held`, and from where."""
    size = min(_SHORTEST_RUN, len(wanted))
    starts = (held.unfold(0, size, 1) == wanted[:size]).all(1).nonzero() if len(held) >= size else held[:0]
    if not len(starts):
        return 0, 0
    at = int(starts[0])
    length = min(len(wanted), len(held) - at)
    return int((wanted[:length] == held[at : at + length]).cumprod(0).sum()), at


def _are_equal(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    if ours.is_floating_point() != theirs.is_floating_point() or (
        ours.itemsize == 1 and ours.dtype != theirs.dtype
    ):
        return False
    return torch.equal(ours.to(dtype).flatten(), theirs.to(ours.device, dtype).flatten())


def _is_whole(overlaps: list[Overlap], tensor: Tensor) -> bool:
    lines = matrix_of(tensor, overlaps[0].own.is_transposed)
    is_found = torch.zeros(len(lines), dtype=torch.bool)
    for _, own, _ in overlaps:
        is_found[slice(None) if own.lines is None else own.lines] = True
    end = int(is_found.nonzero().max()) + 1
    return bool(is_found[:end].all()) and not lines[end:].any()
