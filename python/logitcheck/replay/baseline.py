"""Running expected at actual's precision, patched as the reference was. Its errors are the noise floors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor, nn

from logitcheck.replay.distance import errors_between
from logitcheck.replay.last_bits import perturbed
from logitcheck.replay.long_sums import SequentialSums
from logitcheck.replay.patching import Patcher
from logitcheck.replay.points import Key, Point
from logitcheck.replay.routing import Selection
from logitcheck.replay.weights.gradients import Sketches, WeightGradients
from logitcheck.traces.layout import Layout
from logitcheck.traces.recording import Call, Site, Step

Floors = dict[Key, np.ndarray]  # for each row


class SameChoices(Patcher):
    """A run that makes the reference's choices.

    With `perturbs`, every tensor moves by a last bit, and long sums get the noise of another order.
    """

    def __init__(self, points: Mapping[Key, Point], *, perturbs: bool, with_gradients: bool = False) -> None:
        super().__init__(with_gradients=with_gradients)
        self._points, self._perturbs = points, perturbs

    @contextmanager
    def step(self, step: Step, arguments: Mapping[str | int, Any], model: nn.Module) -> Iterator[None]:
        with SequentialSums() if self._perturbs else nullcontext(), super().step(step, arguments, model):
            yield

    def patch(self, site: Site, call: Call, layout: Layout, rows: Tensor) -> Tensor | None:
        return perturbed(rows) if self._perturbs and rows.is_floating_point() else None

    def choose(self, site: Site, call: Call, selection: Selection) -> Tensor | None:
        point = self._points.get((self.index, site))
        if point is None or point.selection is None or point.selection.scores.shape != selection.scores.shape:
            return None
        return point.patch() if point.patch else point.selection.rows


class Baseline(SameChoices):
    """It has to be perturbed where it would otherwise repeat the reference bit for bit.

    `disturb` does to the values that it is given what actual's kernels do to their last bit.
    """

    def __init__(
        self,
        points: Mapping[Key, Point],
        gradients: WeightGradients,
        *,
        perturbs: bool,
        with_gradients: bool,
        disturb: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(points, perturbs=perturbs, with_gradients=with_gradients)
        self.floors: Floors = {}
        self._gradients, self._disturb = gradients, perturbed if perturbs else disturb
        self._sketches: Sketches = {}

    def patch(self, site: Site, call: Call, layout: Layout, rows: Tensor) -> Tensor | None:
        point = self._measured(site, rows)
        if point and point.patch:
            rows = point.patch().to(rows)
            return self._disturb(rows) if self._disturb and rows.is_floating_point() else rows
        return super().patch(site, call, layout, rows)

    def compares_again(self, site: Site, call: Call, first: Site) -> bool:
        point = self._points.get((self.index, site))
        return point is not None and point.first is None

    def choose(self, site: Site, call: Call, selection: Selection) -> Tensor | None:
        if (rows := super().choose(site, call, selection)) is not None:
            own = self._points[self.index, site].selection
            assert own is not None
            self.floors[self.index, site] = own.deviation(selection.scores)
        return rows

    def see_outputs(self, call: Call, outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> None:
        sites = {Site("", 0, "output", name): output for name, output in outputs.items()}
        for site, tensor in (
            sites | {Site("", 0, "overwritten", name): one for name, one in inputs.items()}
        ).items():
            if (self.index, site) in self._points:
                self._measured(site, self.layout_at_edge(tensor).rows(tensor))

    def see_weight_gradient(self, name: str, gradient: Tensor) -> None:
        self._gradients.add(self._sketches, name, gradient)
        for user in self._gradients.users.get(name, ()):
            site = Site(user, 0, "weight", "", True)
            point = self._points.get((self.index, site))
            if point and (candidates := self._gradients.candidates(user, self._sketches)):
                self._measured(site, candidates[point.origin])

    def _measured(self, site: Site, rows: Tensor) -> Point | None:
        point = self._points.get((self.index, site))
        if point is None or point.shape != rows.shape:
            return None
        if point.own and point.first is None and point.kind != "indices":
            errors = errors_between(rows, point.own(), point.kind)
            self.floors[point.key] = np.where(np.isfinite(errors), errors, 0)  # an overflow excuses nothing
        return point
