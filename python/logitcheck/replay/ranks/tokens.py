"""Which of the one-device step's tokens each call on each rank was given.

Every token of that step has a number. A rank's row is found by its ids: as a whole sequence, as the part of
one that context parallelism gives a rank, or as runs of several that are packed together. Inputs that are not
ids get one for each vector or example, from their values.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.replay.weights.pairing import line_hashes
from logitcheck.traces.nested import tensors_in

_SHORTEST_RUN = 4  # a shorter one is found by chance


class CallInput(NamedTuple):
    """A call's main input. Both are `[batch, length]`."""

    ids: np.ndarray
    is_real: np.ndarray  # as opposed to padding
    is_text: bool

    @property
    def is_needed(self) -> np.ndarray:
        """The real tokens, but for a row's last run of one id, which may be padding or only a label."""
        if not self.is_text or self.ids.shape[1] == 1:
            return self.is_real
        differs = self.ids != self.ids[:, -1:]
        return self.is_real & np.logical_or.accumulate(differs[:, ::-1], 1)[:, ::-1]


def main_input(arguments: Mapping[Any, Any]) -> Tensor | None:
    tensors = {path: one for path, one in tensors_in(dict(arguments)) if one.ndim and one.numel()}
    named = (one for path, one in tensors.items() if path.endswith("input_ids"))
    return next(named, next(iter(tensors.values()), None))


def input_of(arguments: Mapping[Any, Any], dtype: torch.dtype) -> CallInput | None:
    """Float inputs get their ids from their values, rounded to `dtype`."""
    if (tensor := main_input(arguments)) is None:
        return None
    tensor, is_text = tensor.detach().cpu(), not tensor.is_floating_point() and tensor.ndim <= 2
    if is_text:
        ids = torch.atleast_2d(tensor).long()
    else:
        shape = tuple(tensor.shape[:2]) if tensor.ndim == 3 else (len(tensor), 1)
        ids = line_hashes(tensor.to(dtype).reshape(shape[0] * shape[1], -1)).view(shape)
    masks = (one for path, one in tensors_in(dict(arguments)) if path.endswith("attention_mask"))
    mask = next((one for one in masks if one.shape == ids.shape), torch.ones_like(ids))
    return CallInput(ids.numpy(), (mask != 0).cpu().numpy(), is_text)


class TokenIndex:
    """`calls` are the one-device step's. `numbers` has each one's tokens, with -1 for padding."""

    def __init__(self, calls: Sequence[CallInput], ranks: int) -> None:
        self.starts = np.cumsum([0, *(one.ids.size for one in calls)]).tolist()
        self.numbers = [
            np.where(one.is_real, np.arange(one.ids.size).reshape(one.ids.shape) + start, -1)
            for one, start in zip(calls, self.starts, strict=False)
        ]
        self.ids = np.concatenate([np.zeros(0, np.int64), *(one.ids.ravel() for one in calls)])
        self.is_needed = np.concatenate([np.zeros(0, bool), *(one.is_needed.ravel() for one in calls)])
        self.uses = np.zeros(len(self.ids), np.int64)  # by how many calls on all ranks
        self.is_ambiguous = np.zeros(len(self.ids), bool)  # the batch has its sequence twice
        self.rows = [
            row
            for one, own in zip(calls, self.numbers, strict=True)
            for row in zip(one.ids, own, strict=True)
        ]
        self._ranks = ranks
        self._wholes: dict[bytes, list[np.ndarray]] = defaultdict(list)
        for ids, numbers in self.rows:
            self._wholes[ids[numbers >= 0].tobytes()].append(numbers[numbers >= 0])

    def find(self, given: CallInput) -> np.ndarray:
        """The number of each token; -1 for padding, and for one that the one-device step lacks."""
        found = np.full(given.ids.shape, -1)
        for numbers, ids, is_real in zip(found, given.ids, given.is_real, strict=True):
            if equal := self._wholes.get(ids[is_real].tobytes()):
                numbers[is_real] = self._least_used(equal)
            elif equal := self._parts.get(ids.tobytes()):
                numbers[:] = np.where(is_real, self._least_used(equal), -1)
            else:
                numbers[is_real] = self._in_runs(ids[is_real])
            np.add.at(self.uses, numbers[numbers >= 0], 1)
        return found

    def holds_the_same_ids(self, calls: Sequence[CallInput]) -> bool:
        """In any order, and each as many times over."""
        ours = Counter(token for one in calls for token in one.ids[one.is_real].tolist())
        theirs = Counter(token for ids, numbers in self.rows for token in ids[numbers >= 0].tolist())
        times = ours.total() // max(theirs.total(), 1)
        return ours == Counter({token: times * count for token, count in theirs.items()})

    def sequence_of(self, token: int) -> int:
        return next(at for at, (_, numbers) in enumerate(self.rows) if token in numbers)

    def _least_used(self, equal: list[np.ndarray]) -> np.ndarray:
        for numbers in equal if len(equal) > 1 else ():
            self.is_ambiguous[numbers[numbers >= 0]] = True
        return min(equal, key=lambda numbers: self.uses[numbers[numbers >= 0]].sum())

    @cached_property
    def _parts(self) -> dict[bytes, list[np.ndarray]]:
        found: dict[bytes, dict[bytes, np.ndarray]] = defaultdict(dict)
        for ids, numbers in self.rows:
            for places in parts_of_a_sequence(len(ids), self._ranks):
                found[ids[places].tobytes()][numbers[places].tobytes()] = numbers[places]
        return {key: list(equal.values()) for key, equal in found.items()}

    @cached_property
    def _runs(self) -> dict[bytes, list[np.ndarray]]:
        """By its first ids, each sequence from each of its tokens on."""
        found = defaultdict(list)
        for _, numbers in self.rows:
            real = numbers[numbers >= 0]
            for start in range(len(real) if len(real) >= _SHORTEST_RUN else 1):
                if len(real) - start >= _SHORTEST_RUN or not start:
                    found[self.ids[real[start : start + _SHORTEST_RUN]].tobytes()].append(real[start:])
        return found

    def _in_runs(self, ids: np.ndarray) -> np.ndarray:
        numbers, at = np.full(len(ids), -1), 0
        while at < len(ids):
            keys = (ids[at : at + size].tobytes() for size in range(_SHORTEST_RUN, 0, -1))
            runs = [self._shared(ids[at:], one) for one in next(filter(None, map(self._runs.get, keys)), [])]
            longest = max(map(len, runs), default=0)
            if longest:
                numbers[at : at + longest] = self._least_used([one for one in runs if len(one) == longest])
            at += longest or 1
        return numbers

    def _shared(self, ids: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        numbers = numbers[: len(ids)]
        return numbers[np.logical_and.accumulate(self.ids[numbers] == ids[: len(numbers)])]


def parts_of_a_sequence(length: int, ranks: int, rank: int = 0) -> Iterator[np.ndarray]:
    """The places that one of some ranks may hold: a chunk, two in zigzag order, or a stripe."""
    places = np.arange(length)
    for count, number in splits(ranks, rank):
        if len(chunk := chunk_of(places, count, number)):
            yield chunk
        if length % (2 * count) == 0:
            yield places.reshape(2 * count, -1)[[number, 2 * count - 1 - number]].ravel()
            yield places[number::count]


def splits(ranks: int, rank: int) -> Iterator[tuple[int, int]]:
    """Each number of pieces that the ranks can share out, with each piece; the rank's likeliest first."""
    for count in divisors(ranks)[1:]:
        yield from ((count, (rank + later) % count) for later in range(count))


def divisors(number: int) -> list[int]:
    return [one for one in range(1, number + 1) if number % one == 0]


def chunk_of(values: np.ndarray, count: int, number: int) -> np.ndarray:
    """As `torch.chunk` cuts."""
    size = -(-len(values) // count)
    return values[number * size : (number + 1) * size]
