"""Tokens that went to other experts, as the dumped indices of the routers show.

Dumps cannot tell what the baseline would have made of such a token, so:

- The indices may differ if the routers' scores agree and each run took the best of its own.
- Where the noise run rerouted a token as the target did, those two are compared with each other.
- The other rerouted tokens may be `noise_factor` times as many as the noise run's, and as far off.
- It is a gap if the scores are missing, if the noise run rerouted no token as the target did, or if later
  tokens are off because they attended to a rerouted one.
- Tensors inside the experts have no row for each token. Once a choice differs, later tensors stand in.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.dumps.read.names import PARAMETER_PREFIX, is_of_experts
from logitcheck.checks.dumps.records import BundleResult
from logitcheck.checks.dumps.tensors.floor import WILD, distance_of
from logitcheck.checks.dumps.tensors.measure import as_real
from logitcheck.replay.matching import row_errors
from logitcheck.verdict.noise import rms
from logitcheck.verdict.notes import Notes

_TOKEN_AXES = (0,), (0, 1), (0, 2)  # packed; batch and sequence; the same with heads between them
_MOST_EXPERTS = 1024
_WITHIN_EXPERTS = re.compile(r"(?<!shared_)experts\.(?!output|inputs)")


class Sides(NamedTuple):
    expected: Tensor
    actual: Tensor
    noise: Tensor | None


class Remainder(NamedTuple):
    sides: Sides
    left_out: int  # rows
    notes: Notes


class Routes(NamedTuple):
    """For each token, what has held in any layer so far."""

    actual: np.ndarray  # the target chose otherwise than the baseline
    noise: np.ndarray  # the noise run did
    apart: np.ndarray  # the target chose otherwise than the noise run
    unexplained: np.ndarray  # the target chose otherwise, and no dump shows that its scores were near a tie
    exposed: np.ndarray  # it has attended to a token that the target alone sent elsewhere

    def along(self, shape: Sequence[int], token_axis: int | None) -> "Routes | None":
        """For each row of a tensor with these leading axes; None if its rows are not these tokens."""
        for axes in _TOKEN_AXES:
            sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
            if math.prod(sizes) == len(self.actual) and token_axis in (None, *axes):
                return Routes(*(np.broadcast_to(own.reshape(sizes), shape).ravel() for own in self))
        return None


class Routing:
    """What the routers' dumps so far have shown."""

    def __init__(self) -> None:
        self._routes: dict[tuple[object, ...], dict[int, Routes]] = defaultdict(dict)  # then by their length
        self._scores: deque[Sides] = deque(maxlen=3)
        self._has_differed = False
        self._layer: int | None = None  # of the latest choice
        self._lengths: dict[int, int] = {}  # of the sequences in a batch, by its number of tokens

    def has_shifted(self, name: str) -> bool:
        """Within the experts the rows are sorted by expert, so one other choice moves them all."""
        return self._has_differed and PARAMETER_PREFIX not in name and bool(_WITHIN_EXPERTS.search(name))

    def add_scores(self, bundle: BundleResult, sides: Sides) -> None:
        """Floats that agree, and that a router may have chosen by."""
        is_narrow = sides.actual.ndim > 1 and sides.actual.shape[-1] <= _MOST_EXPERTS
        if bundle.is_float and is_narrow and is_of_experts(bundle.name):
            self._scores.append(sides)

    def add_choices(self, bundle: BundleResult, sides: Sides, token_axis: int | None) -> bool:
        """Whether each side took the best of its own scores, so that only their rounding tells them apart."""
        if not (is_of_experts(bundle.name) and sides.actual.numel()):
            return False
        width = 1 if sides.actual.ndim < 2 or token_axis == sides.actual.ndim - 1 else sides.actual.shape[-1]
        x, y, z = ((sides[0] if own is None else own).reshape(-1, width).long() for own in sides)
        self._has_differed |= not (torch.equal(x, y) and torch.equal(x, z))
        is_tie = any(_is_best(x, own.expected) and _is_best(y, own.actual) for own in self._scores)
        actual = _differs(x, y)
        seen = Routes(actual, _differs(x, z), _differs(y, z), actual & (not is_tie), np.zeros_like(actual))
        known, self._layer = self._of(bundle), bundle.layer
        known[len(x)] = Routes(*np.logical_or(seen, known.get(len(x), seen)))
        return is_tie

    def of_rows(self, bundle: BundleResult, shape: torch.Size, token_axis: int | None) -> Routes | None:
        """None where no row was rerouted. A weight has no row for a token, whatever its shape."""
        known = {} if PARAMETER_PREFIX in bundle.name else self._of(bundle)
        if len(shape) == 3:
            self._lengths.setdefault(shape[0] * shape[1], shape[1])
        for count, own in known.items() if bundle.layer not in (None, self._layer) else ():
            sources = (own.actual & own.apart).reshape(-1, self._lengths.get(count, count))
            known[count] = own._replace(exposed=np.logical_or.accumulate(sources, 1).ravel())
        fitting = (known[count].along(shape[:-1], token_axis) for count in sorted(known, reverse=True))
        routes = next(filter(None, fitting), None)
        return routes if routes and (routes.actual | routes.noise).any() else None

    def _of(self, bundle: BundleResult) -> dict[int, Routes]:
        return self._routes[(*bundle.steps, *(tag for tag in bundle.tags.items() if tag[0] != "layer_id"))]


def without_rerouting(sides: Sides, routes: Routes, far: float, factor: float) -> Iterator[Remainder]:
    """What is left to judge: without the rerouted rows, and then without those that attended to them.

    `far` is the distance up to which a row is like any other.
    """
    x, y, z = ((sides[0] if own is None else own).reshape(len(routes.actual), -1) for own in sides)
    errors, floors = (row_errors(*as_real(own, x)) for own in (y, z))

    def remainder(aside: np.ndarray, notes: Notes) -> Remainder:
        expected = _with_rows(_with_rows(x, shared, z), aside, y)
        noise = None if sides.noise is None else _with_rows(z, theirs | aside, expected).view(shape)
        return Remainder(Sides(expected.view(shape), sides.actual, noise), int(aside.sum()), notes)

    shape = sides.actual.shape
    theirs = routes.noise & (floors > far)
    shared = theirs & ~routes.apart
    aside = routes.actual & (errors > far) & ~shared
    most = factor * floors[theirs].max(initial=0)
    is_like_noise = aside.sum() <= factor * theirs.sum() and errors[aside].max(initial=0) <= most
    is_explained = not routes.unexplained[aside].any()
    if not (is_like_noise or is_explained):
        return
    notes, count = Notes(), int(aside.sum())
    moved = f"{count:,} of {len(aside):,} tokens went to other experts"
    if count and not is_explained:
        notes.gap("rerouted", f"{moved}; to show that only rounding chose them, dump the router's scores")
    elif count and not (is_like_noise and shared.any()):
        notes.gap("rerouted", f"{moved}; to judge them, give a --noise-path run that reroutes some too")
    elif count:
        notes.resolution("rerouted", f"{moved} at a near tie, and may be as far off as the noise run's")
    yield remainder(aside, notes)
    # Attention passes on only a part of a token's change, and a fault would show in the other rows too.
    exposed, others = routes.exposed & (errors <= distance_of(WILD)), errors[~routes.exposed & ~routes.actual]
    if exposed.any() and not (len(others) and rms(others) > far):
        count, notes = int((aside | exposed).sum()), Notes()
        notes.gap(
            "rerouted", f"{count:,} of {len(aside):,} tokens went to other experts, or read one that did"
        )
        yield remainder(aside | exposed, notes)


def _with_rows(matrix: Tensor, rows: np.ndarray, source: Tensor) -> Tensor:
    chosen = torch.from_numpy(rows).to(matrix.device)[:, None]
    return torch.where(chosen, source.to(matrix.dtype), matrix).contiguous()


def _differs(x: Tensor, y: Tensor) -> np.ndarray:
    """In more than their order."""
    return (x.sort().values != y.sort().values).any(-1).numpy(force=True)


def _is_best(chosen: Tensor, scores: Tensor) -> bool:
    scores = scores.flatten(0, -2).double()
    experts = scores.shape[1]
    if (
        len(scores) != len(chosen)
        or experts <= chosen.shape[1]
        or chosen.min() < 0
        or chosen.max() >= experts
    ):
        return False
    is_distinct = bool(chosen.sort().values.diff().all())
    best = scores.topk(chosen.shape[1]).values
    return is_distinct and torch.equal(scores.gather(1, chosen).sort(descending=True).values, best)
