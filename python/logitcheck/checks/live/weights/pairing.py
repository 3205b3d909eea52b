"""Finding where each of actual's weights comes from in expected, by name or else by value.

By value, a matrix is looked up a row at a time, so fusing, splitting, stacking, transposing and
permuting need no rule of their own.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from logitcheck.runners.models.borrowing import is_plain

_HASHED_AT_ONCE = 1 << 18


class Piece(NamedTuple):
    """Some lines of one of expected's weights: rows, columns, or the elements of a vector."""

    name: str
    is_transposed: bool
    lines: range | tuple[int, ...]


Origin = tuple[Piece, ...]


class Cut(NamedTuple):
    """Some of the channels of a product that is `width` wide."""

    width: int
    channels: tuple[int, ...]


@dataclass(frozen=True)
class Pair:
    """One of actual's weights, whose lines are those of any of its `origins`, end to end."""

    name: str
    namesake: str | None  # in expected
    origins: tuple[Origin, ...] = ()
    is_transposed: bool = False
    is_ambiguous: bool = False  # some lines could as well be others of the same values
    is_namesake: bool = False  # it simply equals the weight of the same name


class Pairing:
    """Weights are equal if they are so in `dtype`."""

    def __init__(self, actual: nn.Module, expected: nn.Module, dtype: torch.dtype) -> None:
        self.actual, self.expected, self.dtype = weights_of(actual), weights_of(expected), dtype
        first_names = {weight: name for name, weight in self.expected.items()}
        self._first_names = {
            _bare(name): first_names[weight]
            for name, weight in expected.named_parameters(remove_duplicate=False)
            if weight in first_names
        }
        namesakes = {name: self._first_names.get(_bare(name)) for name in self.actual}
        self.pairs = {
            name: Pair(name, namesake, ((_whole(namesake, self.actual[name]),),), is_namesake=True)
            for name, namesake in namesakes.items()
            if namesake and self._are_equal(self.actual[name], self.expected[namesake])
        }
        if rest := [name for name in self.actual if name not in self.pairs]:
            taken = {pair.namesake for pair in self.pairs.values()}
            index = _Index(
                {name: weight for name, weight in self.expected.items() if name not in taken}, dtype
            )
            self.pairs |= {name: index.find(name, namesakes[name], self.actual[name]) for name in rest}

    def users(self) -> dict[str, list[Pair]]:
        """For each of expected's weights, those of actual's that hold its values."""
        found: dict[str, list[Pair]] = {name: [] for name in self.expected}
        for pair in self.pairs.values():
            for name in {piece.name for origin in pair.origins for piece in origin}:
                found[name].append(pair)
        return found

    def cuts(self) -> list[Cut]:
        """The ways in which actual splits expected's matrices, as it may a fused q, k and v."""
        found = []
        for pair in self.pairs.values():
            if pair.origins and len(pair.origins[0]) == 1 and not is_vector(self.actual[pair.name]):
                ((name, is_transposed, lines),) = pair.origins[0]
                whole = self.expected[name]
                if whole.ndim == 2 and len(lines) < whole.shape[is_transposed]:
                    found.append(Cut(whole.shape[is_transposed], tuple(lines)))
        return list(dict.fromkeys(found))

    def untied(self) -> dict[str, list[str]]:
        """The weights that expected uses in several modules, and actual's separate ones in their place."""
        found = {}
        for name, uses in Counter(self._first_names.values()).items():
            size = self.expected[name].numel()
            holders = [
                pair.name
                for pair in self.pairs.values()
                if uses > 1 and self.actual[pair.name].numel() == size
                if name == (pair.namesake or (pair.origins[0][0].name if pair.origins else name))
            ]
            if len(holders) > 1:
                found[name] = holders
        return found

    def _are_equal(self, actual: Tensor, expected: Tensor) -> bool:
        return actual.shape == expected.shape and torch.equal(
            actual.detach().to(self.dtype), expected.detach().to(actual.device, self.dtype)
        )


class _Index:
    def __init__(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._lines: dict[int, list[tuple[str, bool, int]]] = defaultdict(list)
        self._vectors = {name: self._bytes(weight) for name, weight in weights.items() if is_vector(weight)}
        for name, weight in weights.items():
            for is_transposed in () if is_vector(weight) else (False, True):
                for line, key in enumerate(self._hashes(weight, is_transposed)):
                    self._lines[key].append((name, is_transposed, line))

    def find(self, name: str, namesake: str | None, weight: Tensor) -> Pair:
        if is_vector(weight):
            return self._find_vector(name, namesake, self._bytes(weight))
        for is_transposed in (False, True):
            found = [self._lines.get(key, []) for key in self._hashes(weight, is_transposed)]
            if all(found):
                runs = groupby((places[0] for places in found), key=lambda place: place[:2])
                origin = tuple(
                    Piece(other, way, tuple(line for *_, line in run)) for (other, way), run in runs
                )
                return Pair(
                    name, namesake, (origin,), is_transposed, any(len(places) > 1 for places in found)
                )
        return Pair(name, namesake)

    def _find_vector(self, name: str, namesake: str | None, wanted: bytes) -> Pair:
        size = self._dtype.itemsize
        whole = range(len(wanted) // size)
        if equal := [
            (Piece(other, False, whole),) for other, held in self._vectors.items() if held == wanted
        ]:
            return Pair(name, namesake, tuple(equal))
        is_ambiguous = wanted == wanted[:size] * len(whole)
        for other, held in self._vectors.items():  # a part of a fused bias
            if (start := held.find(wanted)) >= 0 and start % len(wanted) == 0:
                piece = Piece(other, False, range(start // size, start // size + len(whole)))
                return Pair(name, namesake, ((piece,),), is_ambiguous=is_ambiguous)
        pieces = []
        while wanted:  # a fused bias
            part = next((other for other, held in self._vectors.items() if wanted.startswith(held)), None)
            if part is None:
                return Pair(name, namesake)
            pieces.append(Piece(part, False, range(len(self._vectors[part]) // size)))
            wanted = wanted[len(self._vectors[part]) :]
        return Pair(name, namesake, (tuple(pieces),), is_ambiguous=is_ambiguous)

    def _bytes(self, vector: Tensor) -> bytes:
        return (
            vector.detach().to("cpu", self._dtype).flatten().contiguous().view(torch.uint8).numpy().tobytes()
        )

    def _hashes(self, weight: Tensor, is_transposed: bool) -> Iterator[int]:
        lines = lines_of(weight.detach().to(self._dtype), is_transposed)
        factors = torch.randint(1 << 62, lines.shape[1:], generator=torch.Generator().manual_seed(0))
        factors = (2 * factors + 1).to(lines.device)
        for chunk in lines.split(max(_HASHED_AT_ONCE // lines.shape[1], 1)):
            bits = chunk.contiguous().view(getattr(torch, f"int{8 * chunk.itemsize}"))
            yield from ((bits * factors).sum(1) + lines.shape[1]).tolist()


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if is_plain(weight) and weight.numel()}


def is_vector(weight: Tensor) -> bool:
    return weight.squeeze().ndim <= 1


def lines_of(weight: Tensor, is_transposed: bool) -> Tensor:
    if is_vector(weight):
        return weight.reshape(-1, 1)
    weight = weight.squeeze()
    return (weight.mT if is_transposed else weight).flatten(0, -2)


def _whole(name: str, weight: Tensor) -> Piece:
    return Piece(
        name, False, range(weight.numel() if is_vector(weight) else weight.squeeze()[..., 0].numel())
    )


def _bare(name: str) -> str:
    return name.replace("_orig_mod.", "")  # which torch.compile puts in
