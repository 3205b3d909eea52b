"""Finding, among many recorded tensors, the one that holds nearly the same values as another.

    matcher = Matcher()
    matcher.add(recorded.shape, signature(recorded), "layers.0.mlp")
    item, distance = matcher.nearest(tensor.shape, signature(tensor))

Tensors are `[rows, width]`, usually with a row for each token.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from logitcheck.ops.native import operators
from logitcheck.traces.store import same_bits

# Rounding stays far below this relative error, and unrelated tensors lie near 1.4.
RADIUS = 0.1

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 9, 48

Item = TypeVar("Item")


def signature(rows: Tensor) -> np.ndarray:
    """A few elements of a few rows, at places that depend on the shape alone."""
    return rows.detach().take(_sampled_places(*rows.shape, rows.device)).cpu().double().numpy()


def row_errors(actual: Tensor, expected: Tensor, *, pooled: bool = False) -> np.ndarray:
    """Each row's distance, relative to the size of both; infinite where they differ by NaN or infinity.

    With `pooled`, no row counts as much smaller than the mean row: for gradients, which are summed.
    """
    if not (actual.is_cpu and expected.is_cpu):
        actual, expected = on_kernel_device(actual), on_kernel_device(expected.to(actual.device))
    # On a GPU this first look would be a second wait.
    if not actual.numel() or (actual.is_cpu and same_bits(actual, expected)):
        return np.zeros(actual.shape[0])
    _, sums = operators.difference(actual.detach().contiguous(), expected.detach().contiguous(), True)
    gaps, squares = sums.numpy(force=True).T
    # A narrow row may lie near 0 by chance, so it is also measured against the typical row.
    sizes = squares + (squares.mean() if pooled else middle(squares) * min(4 / actual.shape[1], 1))
    return np.sqrt(2 * gaps / np.maximum(sizes, 1e-200))


def on_kernel_device(tensor: Tensor) -> Tensor:
    """The kernels run on CUDA and on the CPU, so what any other device holds is compared on the CPU."""
    return tensor if tensor.is_cuda else tensor.cpu()


def middle(values: np.ndarray) -> float:
    """The lower median, at a fraction of `np.median`'s overhead."""
    return float(np.sort(values)[(len(values) - 1) // 2])


@lru_cache(maxsize=32)
def spread_places(size: int, count: int) -> np.ndarray:
    """One index from each of at most `count` equal stretches: a fixed stride could see one column."""
    count = min(size, count)
    edges = np.arange(count + 1) * size // count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


class Matcher(Generic[Item]):
    """Items by signature. Only those of one `kind`, such as a shape, are compared with each other."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[tuple[np.ndarray, Item]]] = defaultdict(list)
        self._stacks: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, kind: Hashable, sample: np.ndarray, item: Item) -> None:
        self._entries[kind].append((sample, item))
        self._stacks.pop(kind, None)

    def nearest(
        self, kind: Hashable, sample: np.ndarray, among: Callable[[Item], bool] | None = None
    ) -> tuple[Item | None, float]:
        """The item at the least median distance over the sampled rows; of equals, the first added."""
        entries = self._entries.get(kind)
        if not entries:
            return None, math.inf
        distances = self._distances(kind, sample)
        for index in np.argsort(distances, kind="stable"):
            if among is None or among(entries[index][1]):
                return entries[index][1], float(distances[index])
        return None, math.inf

    @np.errstate(invalid="ignore", over="ignore")
    def _distances(self, kind: Hashable, sample: np.ndarray) -> np.ndarray:
        if kind not in self._stacks:
            samples = np.stack([stored for stored, _ in self._entries[kind]])
            self._stacks[kind] = samples, np.square(samples).sum(-1)
        samples, squares = self._stacks[kind]
        gaps = samples - sample
        errors = np.einsum("nrc,nrc->nr", gaps, gaps) / (squares + np.square(sample).sum(-1) + 1e-200)
        errors[np.isnan(errors)] = math.inf
        return np.sqrt(2 * np.sort(errors)[:, (len(sample) - 1) // 2])


@lru_cache(maxsize=256)
def _sampled_places(rows: int, width: int, device: torch.device) -> Tensor:
    places = spread_places(rows, _SAMPLED_ROWS)[:, None] * width + spread_places(width, _SAMPLED_COLUMNS)
    return torch.from_numpy(places).to(device)
