"""The reference's tensors, by site and by value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from logitcheck.checks.live.probes.probe import Step
from logitcheck.checks.live.trace.gradients import Gradients
from logitcheck.checks.live.trace.places import LOGITS, Call, Site
from logitcheck.checks.live.trace.store import Load, Store
from logitcheck.checks.live.trace.tap import Visitor
from logitcheck.checks.live.trace.ties import Ties
from logitcheck.checks.live.weights.pairing import Cut
from logitcheck.replay.tensors.matching import Matcher, signature

# Only masks hold such values, and how a mask is spelled is a convention.
_MASK_VALUE = 1e30


@dataclass(frozen=True, eq=False)
class Record:
    """One value, which may cross several boundaries. `site` is the first."""

    site: Site
    order: int
    width: int
    load: Load
    is_index: bool = False
    source: "Record | None" = None  # the first argument of the call that made it
    parts: tuple["Record", ...] = ()  # of a concatenation, or the one record that it is cut from

    @property
    def leaves(self) -> tuple["Record", ...]:
        return self.parts or (self,)


class Stage:
    """The records of one call of the model."""

    def __init__(self, store: Store, tokens: np.ndarray, cuts: Sequence[Cut] = ()) -> None:
        self.tokens, self._cuts = tokens, cuts
        self.is_cut_out = False  # of a longer call of the very model that will be followed
        self.records: list[Record] = []
        self.at: dict[Site, Record] = {}
        self.margins: list[tuple[int, np.ndarray]] = []  # of each selection, after so many records
        self._store = store
        self._matcher: Matcher[Record] = Matcher()
        self._by_signature: dict[int, Record] = {}
        self._siblings: dict[tuple[Call | None, Record], list[Record]] = defaultdict(list)
        self._fused_widths: set[int] = set()
        self._pieces_by_width: dict[int, list[Record]] = {}

    def add(self, site: Site, rows: Tensor, source: Record | None = None, caller: Call | None = None) -> None:
        sample = signature(rows)
        key = hash((site.is_gradient, rows.shape, rows.dtype, sample.tobytes()))
        record = self._by_signature.get(key) if site != LOGITS and site.edge != "weight" else None
        if record is None or not torch.equal(record.load().to(rows.device), rows):
            load, is_index = self._store.put(rows), not rows.is_floating_point()
            record = Record(site, len(self.records), rows.shape[1], load, is_index, source)
            self.records.append(record)
            self._by_signature[key] = record
            # Or a missing softcap would match the output of the head.
            if site != LOGITS and not is_index:
                self._matcher.add(_kind(site, record.width), sample, record)
            if source is not None and not is_index:
                self._siblings[caller, source].append(record)
        self.at[site] = record

    def nearest(
        self, site: Site, width: int, sample: np.ndarray, among: set[Record] | None = None
    ) -> tuple[Record | None, float]:
        if width not in self._fused_widths and not site.is_gradient:
            self._fused_widths.add(width)
            for record in chain(self._concatenations(width), self._pieces(width)):
                self._matcher.add(_kind(site, width), signature(record.load()), record)
        return self._matcher.nearest(
            _kind(site, width), sample, None if among is None else among.__contains__
        )

    def fused(self, width: int, since: int) -> list[Record]:
        """The first concatenation of this width among the records from `since` on, if there is one."""
        return [record for record in self._concatenations(width) if record.order >= since][:1]

    def cut(self, width: int, source: Record | None) -> list[Record]:
        """The pieces of this width of what the reference makes from `source`."""
        return [record for record in self._pieces(width) if record.source is source]

    def _pieces(self, width: int) -> list[Record]:
        """What a port computes apart if it splits a fused module."""
        if width not in self._pieces_by_width:
            self._pieces_by_width[width] = [
                replace(whole, width=width, load=partial(_channels, whole, cut), parts=(whole,))
                for cut in self._cuts
                for whole in self.records
                if len(cut.channels) == width and whole.width == cut.width and whole.source
            ]
        return self._pieces_by_width[width]

    def _concatenations(self, width: int) -> Iterator[Record]:
        """What a port computes at once if it fuses modules that read one input, such as q, k and v."""
        for siblings in self._siblings.values():
            for parts in dict.fromkeys(map(tuple, (siblings, siblings[::-1], siblings[:2], siblings[-2:]))):
                if len(parts) > 1 and sum(part.width for part in parts) == width:
                    first = siblings[0]
                    load = partial(_concatenated, parts)
                    yield Record(first.site, first.order, width, load, source=first.source, parts=parts)


class Recorder(Visitor):
    def __init__(self, store: Store, gradients: Gradients, cuts: Sequence[Cut]) -> None:
        self.stages: list[Stage] = []
        self._store, self._gradients, self._cuts = store, gradients, cuts
        self._first_arguments: dict[Call, Record] = {}
        self._sketches: Gradients.Sketches = {}

    @contextmanager
    def watching(self, index: int, step: Step) -> Iterator[None]:
        stage = Stage(self._store, step.tokens, self._cuts)
        self.stages.append(stage)
        self._first_arguments.clear()
        with Ties(step, lambda margins: stage.margins.append((len(stage.records), margins))):
            yield
        for site, rows in self._gradients.assembled(self._sketches):
            stage.add(site, rows)

    def visit(self, site: Site, call: Call, rows: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            if site == LOGITS or all(abs(float(end)) < _MASK_VALUE for end in rows.aminmax()):
                source = self._first_arguments.get(call) if site.is_result and not site.is_gradient else None
                self.stages[-1].add(site, rows, source, call.caller)
                self.revisit(site, call, site)

    def revisit(self, site: Site, call: Call, first: Site) -> bool:
        if record := self.stages[-1].at.get(first):
            self.stages[-1].at[site] = record
            if site.edge == "input" and not record.is_index:
                self._first_arguments.setdefault(call, record)
        return False

    def visit_weight(self, name: str, gradient: Tensor) -> None:
        self._sketches |= self._gradients.of_expected(name, gradient)


def regrouped(stages: Sequence[Stage], steps: Sequence[Step], store: Store) -> list[Stage]:
    """The same records, cut to the tokens of other steps."""
    row_of = {token: row for row, token in enumerate(np.concatenate([stage.tokens for stage in stages]))}
    picks = [torch.tensor([row_of[token] for token in step.tokens]) for step in steps]
    regrouped = [Stage(store, step.tokens) for step in steps]
    for stage in regrouped:
        stage.is_cut_out = True
    orders: dict[int, int] = {}
    for site, first in stages[0].at.items():
        records = [stage.at[site] for stage in stages if site in stage.at]
        if len(records) < len(stages) or any(record.width != first.width for record in records):
            continue
        if first.site != site and all(record.site == first.site for record in records):
            for stage in regrouped:
                stage.at[site] = stage.at[first.site]
            continue
        rows = torch.cat([record.load().cpu() for record in records])
        for stage, pick in zip(regrouped, picks, strict=True):
            stage.add(site, rows[pick])
        orders.setdefault(first.order, len(regrouped[0].records) - 1)
    for selections in zip(*(stage.margins for stage in stages), strict=False):
        order = next((new for old, new in orders.items() if old >= selections[0][0]), 0)
        margins = np.concatenate([margins for _, margins in selections])
        for stage, pick in zip(regrouped, picks, strict=True):
            stage.margins.append((order, margins[pick.numpy()]))
    return regrouped


def _kind(site: Site, width: int) -> tuple[bool, bool, int]:
    return site.is_gradient, site.edge == "weight", width


def _channels(whole: Record, cut: Cut) -> Tensor:
    return whole.load()[:, list(cut.channels)]


def _concatenated(parts: Sequence[Record]) -> Tensor:
    return torch.cat([part.load().cpu() for part in parts], dim=1)
