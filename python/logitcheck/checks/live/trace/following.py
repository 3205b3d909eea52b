"""Running actual along the recording: each tensor is matched, measured, and replaced by the reference's.

Errors then cannot pass from one module to the next, while actual still builds its own masks and cache.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.live.probes.probe import Step
from logitcheck.checks.live.trace.gradients import Gradients
from logitcheck.checks.live.trace.places import LOGITS, Call, Event, Site
from logitcheck.checks.live.trace.recording import Record, Stage
from logitcheck.checks.live.trace.tap import Visitor
from logitcheck.replay.tensors.matching import middle, row_errors, signature
from logitcheck.runners.models.insides import owner_of

Key = tuple[int, Site]

_SHIFTED = 0.02  # an error of the logits beyond any rounding
_SHIFT_COLUMNS = 4096


@dataclass(eq=False)
class Point:
    """One of actual's tensors at one boundary."""

    step: int
    site: Site
    call: Call
    width: int
    record: Record | None = None  # its counterpart, if it has one
    errors: np.ndarray | None = None  # for each token
    is_forced: bool = False
    first: "Point | None" = None  # where this very tensor was seen before
    sample: np.ndarray | None = None  # of a tensor without a counterpart

    @property
    def key(self) -> Key:
        return self.step, self.site

    @property
    def maker(self) -> Call:
        """A module answers for its results, and its caller for what it is given."""
        return self.call if self.site.is_result or self.call.caller is None else self.call.caller


class Follower(Visitor):
    """`released` sites are left alone, and `imposed` ones get the given record however far off they are."""

    def __init__(
        self,
        stages: Sequence[Stage],
        gradients: Gradients,
        radius: float,
        released: Set[Site],
        imposed: Mapping[Key, Record] | None = None,
        may_force: Callable[[Point], bool] | None = None,
        shielded: Call | None = None,
    ) -> None:
        self.points: dict[Key, Point] = {}
        self.events: list[tuple[int, Event, Call]] = []  # each after so many points
        self._stages, self._gradients, self._radius, self._released = stages, gradients, radius, released
        self._imposed, self._may_force, self._shielded = imposed or {}, may_force, shielded
        self._step = 0
        self._anchor: Point | None = None
        self._weights_seen: set[str] = set()
        self._pieces: set[Call] = set()  # that compute a part of one of the reference's modules

    @contextmanager
    def watching(self, index: int, step: Step) -> Iterator[None]:
        self._step = index
        yield
        for name in self._gradients.names:
            if name not in self._weights_seen:
                self._visit_sketch(name, None)

    def visit(self, site: Site, call: Call, rows: Tensor) -> Tensor | None:
        point = Point(self._step, site, call, rows.shape[1])
        if site.is_gradient and not self._forward_of(site).record:
            return None  # the gradient of another quantity is another gradient
        if site.is_gradient and site.is_result and call in self._pieces:
            return None  # only a share of the fused module's, however near to it
        self.points[point.key] = point
        if site == LOGITS:
            point.record = self._stages[self._step].at[LOGITS]
            point.errors = logit_errors(rows, point.record.load().to(rows.device))
            return None
        value = self._match(point, rows)
        if value is None:
            point.sample = signature(rows)
            return None
        if site.edge == "output" and point.record and point.record.width < point.record.leaves[0].width:
            self._pieces.add(call)
        if self._anchor is None and site.edge == "output" and rows.is_floating_point():
            self._anchor = point
        if point.key not in self._imposed and not rows.is_floating_point():
            return None
        point.is_forced = self._may_force is None or self._may_force(point)
        return value if point.is_forced and point.errors is not None and point.errors.any() else None

    def revisit(self, site: Site, call: Call, first: Site) -> bool:
        key, earlier = (self._step, site), self.points[self._step, first]
        self.points[key] = replace(earlier, site=site, call=call, first=earlier)
        return key in self._imposed

    def visit_weight(self, name: str, gradient: Tensor) -> None:
        self._weights_seen.add(name)
        if self._gradients.candidates(name):
            self._visit_sketch(name, self._gradients.of_actual(name, gradient))

    def note(self, event: Event, call: Call) -> None:
        self.events.append((len(self.points), event, call))

    def shields(self, call: Call) -> bool:
        return call == self._shielded

    def forced_sites(self, step: int) -> set[Site]:
        """The first sites of the records that actual went on with, in all their channels."""
        widths: Counter[Record] = Counter()
        for record in {one.record for one in self.points.values() if one.is_forced and one.step == step}:
            assert record is not None
            widths.update(dict.fromkeys(record.leaves, record.width))
        return {record.site for record, width in widths.items() if width >= record.width}

    def forced_modules(self) -> frozenset[str]:
        """Those of actual's modules whose errors reached nothing outside them."""
        outputs = [point for point in self.points.values() if point.site.edge == "output"]
        unforced = {point.site.module for point in outputs if not point.is_forced}
        return frozenset({point.site.module for point in outputs} - unforced)

    def _match(self, point: Point, rows: Tensor) -> Tensor | None:
        for record, radius in self._counterparts(point, rows):
            if record is None or record.width != point.width:
                continue
            is_other_kind = record.is_index == rows.is_floating_point()
            if not is_other_kind or (record.is_index and radius == np.inf):  # positions may be fractions
                value = record.load().to(rows if is_other_kind else rows.device)
                errors = row_errors(rows, value, pooled=point.site.is_gradient)
                if middle(errors) <= radius and (radius == np.inf or not (record.is_index and errors.any())):
                    point.record, point.errors = record, errors
                    return value
        return None

    def _counterparts(self, point: Point, rows: Tensor) -> Iterator[tuple[Record | None, float]]:
        """Records that may be the point's, best first, each with the error up to which it is."""
        stage, site = self._stages[self._step], point.site
        yield self._imposed.get(point.key), np.inf
        if site in self._released:
            return
        yield stage.at.get(site), self._radius
        # One row may be a block's and not the token's. The longer call then has no record of this site.
        may_be_no_token = stage.is_cut_out and len(rows) == 1 and site not in stage.at
        if rows.is_floating_point() and not may_be_no_token:
            nearest, distance = stage.nearest(site, point.width, signature(rows))
            yield nearest if distance <= 2 * self._radius else None, self._radius
        # The whole backward pass ends at the first module's output, so that gradient must have a counterpart.
        if site.is_gradient and self._forward_of(site) is self._anchor and self._anchor.record:
            yield stage.at.get(self._anchor.record.site._replace(is_gradient=True)), np.inf

    def _visit_sketch(self, name: str, sketch: Tensor | None) -> None:
        """No sketch stands for a weight that got no gradient."""
        stage = self._stages[self._step]
        records = {stage.at[site] for site in self._gradients.candidates(name) if site in stage.at}
        if not records or (sketch is None and len(self._gradients.candidates(name)) > 1):
            return
        record: Record | None = next(iter(records))
        assert record is not None
        sketch = torch.zeros(1, record.width) if sketch is None else sketch
        site = Site(owner_of(name), 0, "weight", name.rpartition(".")[2], is_gradient=True)
        if len(records) > 1:  # equal weights, as a new model's norms are
            record = stage.nearest(site, record.width, signature(sketch), records)[0] or record
        errors = row_errors(sketch, record.load()) if sketch.isfinite().all() else np.array([np.inf])
        self.points[self._step, site] = Point(
            self._step, site, Call(site.module), record.width, record, errors
        )

    def _forward_of(self, site: Site) -> Point:
        return self.points[self._step, site._replace(is_gradient=False)]


def logit_errors(actual: Tensor, expected: Tensor) -> np.ndarray:
    """Over the shared vocabulary. A row may be shifted by a constant, as in logprobs."""
    width = min(actual.shape[1], expected.shape[1])
    actual, expected = actual[:, :width], expected[:, :width]
    errors = row_errors(actual, expected)
    if middle(errors) > _SHIFTED:
        shifts = (actual[:, :_SHIFT_COLUMNS].float() - expected[:, :_SHIFT_COLUMNS]).nanmean(1, keepdim=True)
        errors = np.minimum(errors, row_errors(actual - shifts, expected))
    return errors
