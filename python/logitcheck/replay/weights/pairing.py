"""Finding where each of actual's weights comes from in expected, by name or else by value.

By value, a matrix is looked up a row at a time, so fusing, splitting, stacking, transposing and
permuting need no rule of their own.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.replay.precision import coarsest
from logitcheck.replay.renaming import Renaming
from logitcheck.runners.module import ModuleRunner
from logitcheck.runners.runner import Runner
from logitcheck.traces.sketches import is_vector, lines_of

_HASHED_AT_ONCE = 1 << 18
_TELLING_WIDTH = 8  # shorter lines, as a convolution's are, may be equal by chance


class Piece(NamedTuple):
    """Some lines of one of expected's weights: rows, columns, or the elements of a vector."""

    name: str
    is_transposed: bool
    lines: range | tuple[int, ...]


Origin = tuple[Piece, ...]


@dataclass(frozen=True)
class Pair:
    """One of actual's weights, whose lines are those of any of its `origins`, end to end."""

    name: str
    namesake: str | None  # in expected
    origins: tuple[Origin, ...] = ()
    is_transposed: bool = False
    is_ambiguous: bool = False  # some lines could as well be others of the same values
    is_namesake: bool = False  # it simply equals the weight of the same name
    # If it has no origin, but some of its lines are expected's: those that it should have too, and lacks.
    lacking: tuple[Piece, ...] = ()


class Pairing:
    """Weights are equal if they are so in `dtype`. Without actual's, namesakes are taken to be."""

    def __init__(self, actual: Runner, expected: ModuleRunner) -> None:
        self.actual, self.expected = actual.tensors(), expected.weights
        self.dtype = dtype = coarsest([actual.facts.dtype, expected.facts.dtype])
        self.renaming = renaming = Renaming(actual.facts.modules, expected.facts.modules)
        self.shapes = {name: torch.Size(shape) for name, (_, shape) in actual.facts.weights.items()}
        first_names = {weight: name for name, weight in self.expected.items()}
        self._first_names = {
            name: first_names[weight]
            for name, weight in expected.model.named_parameters(remove_duplicate=False)
            if weight in first_names
        }
        namesakes = {
            name: self._first_names.get(renaming.weight_in_expected(name) or "") for name in self.shapes
        }
        self.pairs = {
            name: Pair(name, namesake, ((_whole(namesake, self.expected[namesake]),),), is_namesake=True)
            for name, namesake in namesakes.items()
            if namesake and self._is_equal(name, self.expected[namesake])
        }
        rest = [name for name in self.shapes if name not in self.pairs]
        if rest and self.actual is not None:
            taken = {pair.namesake for pair in self.pairs.values()}
            index = _Index(
                {name: weight for name, weight in self.expected.items() if name not in taken}, dtype
            )
            self.pairs |= {name: index.find(name, namesakes[name], self.actual[name]) for name in rest}
            for name in rest:
                if lacking := index.lacking(name, self.shapes[name]):
                    self.pairs[name] = Pair(name, namesakes[name], lacking=lacking)
        self.pairs |= {name: Pair(name, namesakes[name]) for name in rest if name not in self.pairs}

    def unpaired(self) -> list[str]:
        """Actual's weights whose values expected does not have."""
        return [name for name, pair in self.pairs.items() if not pair.origins]

    def users(self) -> dict[str, list[Pair]]:
        """For each of expected's weights, those of actual's that hold its values."""
        found: dict[str, list[Pair]] = {name: [] for name in self.expected}
        for pair in self.pairs.values():
            for name in {piece.name for origin in pair.origins for piece in origin}:
                found[name].append(pair)
        return found

    def unused(self) -> dict[str, Tensor]:
        """Expected's weights of which actual has neither the values nor a namesake."""
        named = {pair.namesake for pair in self.pairs.values()}
        return {
            name: self.expected[name]
            for name, users in self.users().items()
            if not users and name not in named
        }

    def untied(self) -> dict[str, list[str]]:
        """The weights that expected uses in several modules, and actual's separate ones in their place."""
        found = {}
        for name, uses in Counter(self._first_names.values()).items():
            size = self.expected[name].numel()
            holders = [
                pair.name
                for pair in self.pairs.values()
                if uses > 1 and self.shapes[pair.name].numel() == size
                if name == (pair.namesake or (pair.origins[0][0].name if pair.origins else name))
            ]
            if len(holders) > 1:
                found[name] = holders
        return found

    def _is_equal(self, name: str, expected: Tensor) -> bool:
        if self.shapes[name] != expected.shape or self.actual is None:
            return self.shapes[name] == expected.shape
        weight = self.actual[name].detach()
        return torch.equal(weight.to(self.dtype), expected.detach().to(weight.device, self.dtype))


class _Index:
    """Expected's lines by their hashes."""

    def __init__(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._dtype, self._weights = dtype, weights
        self._vectors = {name: self._bytes(weight) for name, weight in weights.items() if is_vector(weight)}
        self._keys = {
            (name, is_transposed): self._hashes(weight, is_transposed)
            for name, weight in weights.items()
            for is_transposed in (() if is_vector(weight) else (False, True))
        }
        self._lines: dict[int, list[tuple[str, bool, int]]] = defaultdict(list)
        for source, keys in self._keys.items():
            for line, key in enumerate(keys):
                self._lines[key].append((*source, line))
        self._found: set[int] = set()  # the hashes of lines that actual has
        # The known lines of each weight that also has unknown or repeated ones, which may replace others.
        self._partly_found: dict[str, set[int]] = defaultdict(set)

    def find(self, name: str, namesake: str | None, weight: Tensor) -> Pair:
        if is_vector(weight):
            return self._find_vector(name, namesake, self._bytes(weight))
        for is_transposed in (False, True):
            keys = self._hashes(weight, is_transposed)
            found = [self._lines.get(key, []) for key in keys]
            known = self._lines.keys() & keys
            self._found |= known
            if len(known) < len(keys):
                self._partly_found[name] |= known
            if all(found):
                runs = groupby((places[0] for places in found), key=lambda place: place[:2])
                origin = tuple(
                    Piece(other, way, tuple(line for *_, line in run)) for (other, way), run in runs
                )
                return Pair(
                    name, namesake, (origin,), is_transposed, any(len(places) > 1 for places in found)
                )
        return Pair(name, namesake)

    def lacking(self, name: str, shape: torch.Size) -> tuple[Piece, ...]:
        """Of the weights that this one is partly made of. It is asked once all have been looked up."""
        own, pieces = self._partly_found[name], []
        shared = Counter(self._lines[key][0][:2] for key in own if len(self._lines[key]) == 1)
        for source, count in sorted(shared.items()):
            keys, size = self._keys[source], self._weights[source[0]].numel()
            is_most = count > len(keys) / 2
            # One line tells nothing either: a row of zeros stays the same when its weight is scaled.
            if not is_most and (count == 1 or size < _TELLING_WIDTH * len(keys)):
                continue
            is_whole = shape.numel() == size or (shape.numel() > size and is_most)
            held = own if is_whole else self._found
            if lines := tuple(line for line, key in enumerate(keys) if key not in held):
                pieces.append(Piece(*source, lines))
        return tuple(pieces)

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

    def _hashes(self, weight: Tensor, is_transposed: bool) -> list[int]:
        return line_hashes(lines_of(weight.detach().to(self._dtype), is_transposed)).tolist()


def line_hashes(lines: Tensor) -> Tensor:
    factors = torch.randint(1 << 62, lines.shape[1:], generator=torch.Generator().manual_seed(0))
    factors = (2 * factors + 1).to(lines.device)
    chunks = lines.split(max(_HASHED_AT_ONCE // lines.shape[1], 1))
    bits = (chunk.contiguous().view(getattr(torch, f"int{8 * chunk.itemsize}")) for chunk in chunks)
    return torch.cat([(one * factors).sum(1) + lines.shape[1] for one in bits])


def _whole(name: str, weight: Tensor) -> Piece:
    return Piece(
        name, False, range(weight.numel() if is_vector(weight) else weight.squeeze()[..., 0].numel())
    )
