"""Running the one-device step along the ranks' tensors.

At each boundary the ranks' fragments are joined. If that is the same quantity, the error is noted and the
step goes on with the ranks' values, so that each error is one module's own.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction

from logitcheck.replay.last_bits import perturbed
from logitcheck.replay.matching import row_errors
from logitcheck.replay.patching import Patcher
from logitcheck.replay.points import Key
from logitcheck.replay.ranks.deviation import Deviation
from logitcheck.replay.ranks.joining import Join, Joiner, Scales
from logitcheck.replay.ranks.sharding import Fragment, Sharding
from logitcheck.replay.ranks.views import Target
from logitcheck.replay.routing import Selection
from logitcheck.traces.layout import Layout
from logitcheck.traces.operations import results_of, tensors_among
from logitcheck.traces.recording import Call, Site, Step
from logitcheck.traces.store import Store

_SOURCES = "_logitcheck_sources"  # on a tensor: the numbers of the boundaries that it was computed from


@dataclass(eq=False)
class Boundary:
    """One of the one-device step's tensors, or its gradient, where it enters or leaves a module."""

    key: Key
    maker: str  # expected's module that computed it
    target: Target
    sources: list["Boundary"] = field(default_factory=list)  # the nearest that it is computed from
    is_paired: bool = False  # some rank has a tensor here
    join: Join | None = None
    deviation: Deviation | None = None
    culprit: Fragment | None = None  # the fragment that is furthest off
    offset: Tensor | None = None  # the mean row of the difference
    is_patched: bool = False
    own: Callable[[], Tensor] | None = (
        None  # loads the rows that were compared, as they were before the patch
    )
    first: "Boundary | None" = None  # where this very tensor was seen before
    selection: Selection | None = None  # for a router's top-k, with the choice that the step went on with

    @property
    def site(self) -> Site:
        return self.key[1]

    @property
    def fragment(self) -> Fragment | None:
        """The one that a report names."""
        return self.culprit or (self.join.parts[0].fragment if self.join else None)

    @property
    def ranks(self) -> list[int]:
        return [part.rank for part in self.join.parts] if self.join else []

    @property
    def extra_scale(self) -> float:
        return self.join.extra_scale if self.join else 1


@dataclass(frozen=True)
class Intervention:
    """How a replay departs from the plain rule, which patches whatever is near."""

    patched: Set[Key] = frozenset()  # patched however far off they are
    unpatched: Set[Key] = frozenset()  # left alone
    unsummed: Set[Key] = frozenset()  # where only the tensors of `rank` are taken
    rank: int = 0


class _WholeTensorPatcher(Patcher):
    """It sees tensors whole, and knows which call of the model a gradient belongs to."""

    def __init__(self) -> None:
        super().__init__(with_gradients=True)
        self._call_numbers: dict[Call, int] = {}

    @contextmanager
    def outermost(self, arguments: Mapping[Any, Any]) -> Iterator[None]:
        with self.step(Step({}), {}, nn.Module()):
            yield

    def visit(self, site: Site, call: Call, tensor: Tensor) -> Tensor:
        self._call_numbers[call], self._shape = self.index, tensor.shape
        return super().visit(site, call, tensor) if tensor.is_floating_point() else tensor

    def key_of(self, site: Site, call: Call) -> Key:
        return self._call_numbers[call], site


class StepPatcher(_WholeTensorPatcher):
    def __init__(
        self, sharding: Sharding, joiner: Joiner, intervention: Intervention, store: Store | None
    ) -> None:
        super().__init__()
        self.boundaries: dict[Key, Boundary] = {}
        self.intervention, self.scales = intervention, Scales()
        self.counts: dict[bytes, int] = {}  # of each micro-batch, the rows that the loss has a gradient for
        self._sharding, self._joiner, self._store = sharding, joiner, store
        self._in_order: list[Boundary] = []
        self._mains: set[tuple[Call, str]] = set()
        self._targets: dict[tuple[int, torch.Size], Target | None] = {}

    def visit(self, site: Site, call: Call, tensor: Tensor) -> Tensor:
        sources = vars(tensor).get(_SOURCES, frozenset())
        result, is_derived = super().visit(site, call, tensor), bool(sources)
        if boundary := self.boundaries.get((self.index, site)):
            boundary.sources = [self._in_order[number] for number in sorted(sources)]
            sources = frozenset([len(self._in_order)])
            self._in_order.append(boundary)
        if sources and (is_derived or result is not tensor or site.is_result):  # not on the user's own batch
            vars(result)[_SOURCES] = sources
        return result

    def operation(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        result = super().operation(function, args, kwargs, result)
        given = tensors_among((*args, *kwargs.values()))
        if sources := frozenset().union(*(vars(one).get(_SOURCES, ()) for one in given)):
            with DisableTorchFunction():
                for made in results_of(function, args, result):
                    vars(made)[_SOURCES] = sources
        return result

    def compares_again(self, site: Site, call: Call, first: Site) -> bool:
        """Whether a tensor that was seen at `first` must be joined again, as after an all-reduce."""
        earlier, key = self.boundaries.get((self.index, first)), (self.index, site)
        if earlier is None or earlier.join is None or key in self.intervention.patched:
            return True
        parts = {_identity(one.fragment): one for one in earlier.join.parts}
        fragments = next(self._sharding.fragments(*key, (call, site.edge) not in self._mains), [])
        if earlier.key in self.intervention.unsummed:
            fragments = [one for one in fragments if one.batch.rank == self.intervention.rank]
        if not all(_identity(one) in parts for one in fragments):
            return True
        self._mains.add((call, site.edge))
        own = [parts[_identity(one)]._replace(fragment=one) for one in fragments]
        join = replace(earlier.join, parts=own) if own else None
        self.boundaries[key] = replace(earlier, key=key, first=earlier.first or earlier, join=join, own=None)
        return False

    def patch(self, site: Site, call: Call, layout: Layout, rows: Tensor) -> Tensor | None:
        key = self.key_of(site, call)
        forward = self.boundaries.get((key[0], site.forward)) if site.is_gradient else None
        target = forward.target if forward else None if site.is_gradient else self._target(self._shape)
        if target is None or (site.is_gradient and target.is_shared):
            return None
        maker = call if site.is_result or not call.caller else call.caller
        own = target.view.of(rows.view(target.shape))
        bias = self._sharding.survey.weights.get(f"{site.module}.bias") if site.edge == "output" else None
        bias = bias.detach() if bias is not None and bias.shape == own.shape[1:] else None
        target = target._replace(module=site.module, bias=bias)
        boundary = self.boundaries[key] = Boundary(key, maker.module, target)
        if forward:
            self._join_gradient(boundary, forward, own)
        else:
            self._join(boundary, own, (call, site.edge) not in self._mains)
            self._mains.add((call, site.edge))
        if boundary.join is None or boundary.deviation is None:
            return None
        is_near = boundary.deviation.is_near
        if not boundary.deviation.errors.max() <= 2 * self._sharding.least_floor:
            boundary.culprit, covered = boundary.join.worst(own).fragment, boundary.join.rows
            boundary.offset = None if forward else (boundary.join.onto(own) - own)[covered].mean(0)
        if self._store and is_near:
            boundary.own = self._store.put(own[boundary.join.rows])
        is_taken = is_near and not target.is_shared and key not in self.intervention.unpatched
        boundary.is_patched = is_taken or key in self.intervention.patched
        return _patched(boundary, own).reshape(rows.shape) if boundary.is_patched else None

    def choose(self, site: Site, call: Call, selection: Selection) -> Tensor | None:
        """Rounding may tip a near tie between experts. So the ranks' choice is taken, and judged apart."""
        target = self._target(selection.own.shape)
        if target is None or target.is_shared or target.view.rest(target.shape) != target.shape[-1:]:
            return None
        by_token = replace(selection, layout=Layout(target.view.axes))
        theirs = self._joiner.choices(self._sharding.choices(self.index, site.module), target, by_token.rows)
        rows, shortfalls = (theirs is not None and by_token.judged(theirs)) or (by_token.rows, None)
        chosen = replace(by_token, own=by_token.with_rows(rows))
        boundary = Boundary((self.index, site), site.module, target, selection=chosen)
        boundary.deviation = None if shortfalls is None else Deviation(shortfalls, rows.numel())
        self.boundaries[boundary.key] = boundary
        return selection.layout.rows(chosen.own)

    def _target(self, shape: torch.Size) -> Target | None:
        index, call = self._sharding.tokens, self._sharding.call_tokens[self.index]
        if call is not None and (call, shape) not in self._targets:
            self._targets[call, shape] = Target.of(shape, index.numbers[call], index.starts[call])
        return None if call is None else self._targets[call, shape]

    def _join(self, boundary: Boundary, own: Tensor, is_main: bool) -> None:
        for fragments in self._sharding.fragments(*boundary.key, is_main):
            found = self._joiner.join(fragments, boundary.target, own)
            is_unplaced = not boundary.target.is_shared and any(one.batch.tokens is None for one in fragments)
            boundary.is_paired |= found is not None or is_unplaced
            boundary.culprit = fragments[0] if found is None else boundary.culprit
            if found and (boundary.join is None or found[1].is_near):
                self._take(boundary, *found, own)
            if boundary.deviation and boundary.deviation.is_near:
                break

    def _join_gradient(self, boundary: Boundary, forward: Boundary, own: Tensor) -> None:
        found = forward.join and self._joiner.join_gradient(forward.join, boundary.target, own, self.scales)
        # Another quantity may well have another gradient.
        if not found or not (found[1].is_near or forward.is_patched or forward.deviation.is_near):  # type: ignore[union-attr]
            return
        boundary.is_paired = True
        self._take(boundary, *found[:2], own)
        if found[2] and (found[1].is_near or boundary.key in self.intervention.patched):
            self.scales |= found[2]
            has_gradient = own.any(1).cpu().numpy()
            for key in found[2]:
                rows = Join([one for one in found[0].parts if one.fragment.batch.key == key]).rows
                self.counts[key] = int(has_gradient[rows].sum())

    def _take(self, boundary: Boundary, join: Join, deviation: Deviation, own: Tensor) -> None:
        if boundary.key in self.intervention.unsummed:
            join = join.of_rank(self.intervention.rank)
            deviation = join.deviation(own, is_gradient=boundary.site.is_gradient)
        boundary.join, boundary.deviation = join, deviation


class StepBaseline(_WholeTensorPatcher):
    """The same step at actual's precision, patched alike. Its errors are the noise floors.

    It has to be perturbed where it would otherwise repeat the reference bit for bit.
    """

    def __init__(self, boundaries: Mapping[Key, Boundary], *, perturbs: bool) -> None:
        super().__init__()
        self.floors: dict[Key, np.ndarray] = {}
        self._boundaries, self._perturbs = boundaries, perturbs

    def compares_again(self, site: Site, call: Call, first: Site) -> bool:
        boundary = self._boundaries.get((self.index, site))
        return boundary is not None and boundary.first is None

    def patch(self, site: Site, call: Call, layout: Layout, rows: Tensor) -> Tensor | None:
        boundary = self._boundaries.get(self.key_of(site, call))
        if (
            boundary
            and boundary.join
            and not boundary.first
            and rows.numel() == math.prod(boundary.target.shape)
        ):
            own = boundary.target.view.of(rows.view(boundary.target.shape))
            if boundary.own:
                errors = row_errors(own[boundary.join.rows], boundary.own(), pooled=site.is_gradient)
                self.floors[boundary.key] = errors
            rows = _patched(boundary, own).reshape(rows.shape).to(rows) if boundary.is_patched else rows
        return perturbed(rows) if self._perturbs else rows

    def choose(self, site: Site, call: Call, selection: Selection) -> Tensor | None:
        boundary = self._boundaries.get((self.index, site))
        chosen = boundary.selection if boundary else None
        if chosen is None or chosen.scores.shape != selection.scores.shape:
            return None
        self.floors[self.index, site] = chosen.deviation(selection.scores)
        return selection.layout.rows(chosen.own)


def _patched(boundary: Boundary, own: Tensor) -> Tensor:
    assert boundary.join is not None
    return boundary.target.view.back(boundary.join.onto(own), boundary.target.shape)


def _identity(fragment: Fragment) -> tuple[object, ...]:
    return fragment.batch, fragment.entry.value, fragment.entry.shape
