"""Joining the ranks' fragments into one of the one-device step's tensors, by comparing their values.

Each fragment takes the view that fits it best. Fragments that land on the same elements are replicas, which
must each agree, or partial sums. A gradient may be any multiple of the one-device step's, since a job scales
its loss for the reduction to come. The gradients of the weights show whether it did so rightly.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitcheck.replay.matching import RADIUS, middle, row_errors, spread_places
from logitcheck.replay.ranks.deviation import Deviation, slope_between
from logitcheck.replay.ranks.sharding import Fragment, MicroBatch, Sharding
from logitcheck.replay.ranks.tokens import divisors
from logitcheck.replay.ranks.views import ColumnView, RowView, Target, column_views, row_views
from logitcheck.traces.store import same_bits
from logitcheck.verdict.noise import rms

_SAMPLED_ROWS = 12
_PLAINLY_FITS = 4  # times the least floor: no other view could do much better

Scales = dict[bytes, float]  # of the gradients of each micro-batch


class Fitted(NamedTuple):
    """A fragment in its place."""

    fragment: Fragment
    rows: RowView
    columns: ColumnView
    own_rows: np.ndarray
    their_rows: np.ndarray
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return self.fragment.batch.rank

    def values(self, device: torch.device) -> Tensor:
        rows = self.rows.of(piece_of(self.fragment)).to(device)
        rows = rows if len(self.own_rows) == len(rows) else rows[self.own_rows]
        values = rows[:, self.columns.own].float()
        return values if self.scale == 1 else values / self.scale

    @property
    def place(self) -> tuple[Any, Any]:
        rows, columns = torch.from_numpy(self.their_rows), self.columns.theirs
        return (rows if isinstance(columns, slice) else rows[:, None]), columns


@dataclass(frozen=True)
class Join:
    parts: Sequence[Fitted]
    is_sum: bool = False
    bias: Tensor | None = None  # that the ranks leave for later, so as not to add it on each
    extra_scale: float = 1.0  # of a gradient, beyond its micro-batch's: a number of ranks, or one over it

    @property
    def rows(self) -> np.ndarray:
        """Those that some rank has."""
        return np.unique(np.concatenate([part.their_rows for part in self.parts]))

    def onto(self, own: Tensor) -> Tensor:
        """The ranks' values, and `own` where no rank has one."""
        joined = own.to(torch.float32, copy=True)
        for part in self.parts if self.is_sum else ():
            joined[part.place] = 0
        for part in reversed(self.parts):
            values = part.values(own.device)
            joined[part.place] = joined[part.place] + values if self.is_sum else values
        if self.bias is not None:
            joined[self.rows] += self.bias.to(joined)
        return joined

    def of_rank(self, rank: int) -> "Join":
        return Join([part for part in self.parts if part.rank == rank] or self.parts, bias=self.bias)

    def scaled(self, factors: Sequence[float]) -> "Join":
        parts = zip(self.parts, factors, strict=True)
        return replace(self, parts=[part._replace(scale=part.scale * factor) for part, factor in parts])

    def deviation(self, own: Tensor, *, is_gradient: bool) -> Deviation:
        """In each row, that of the worst replica."""
        joined, covered = self.onto(own), self.rows
        rows = slice(None) if len(covered) == len(own) else covered
        found = Deviation.of(joined[rows], own[rows], is_gradient=is_gradient)
        for part in self.parts[1:] if not self.is_sum and self.overlaps else ():
            values = part.values(own.device) + (
                0 if self.bias is None else self.bias[part.place[1]].to(joined)
            )
            if not same_bits(values, first := joined[part.place]):
                joined[part.place] = values
                errors = row_errors(joined[rows], own[rows], pooled=is_gradient)
                found = found._replace(errors=np.maximum(found.errors, errors))
                joined[part.place] = first
        return found

    def worst(self, own: Tensor) -> Fitted:
        """Of parts that are about as far off, the first."""
        errors = [rms(row_errors(one.values(own.device), own[one.place], pooled=True)) for one in self.parts]
        return next(one for one, error in zip(self.parts, errors, strict=True) if not 3 * error < max(errors))

    @property
    def overlaps(self) -> bool:
        """Whether two parts claim the same elements."""
        by_columns = defaultdict(list)
        for part in self.parts:
            by_columns[part.columns.last].append(part.their_rows)
        return any(len(np.unique(rows)) < len(rows) for rows in map(np.concatenate, by_columns.values()))


class Joiner:
    """It remembers which views have fitted, and tries those first."""

    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._rows: dict[object, list[RowView]] = {}
        self._columns: dict[object, list[ColumnView]] = {}

    def join(
        self, fragments: Sequence[Fragment], target: Target, own: Tensor
    ) -> tuple[Join, Deviation] | None:
        """The best guess, however far off. None if no fragment has a shape that could fit."""
        found = [one for fragment in fragments if (one := self._fitted(fragment, target, own))]
        # A pipeline first tries its shapes on an unset buffer, which may hold an old micro-batch by chance.
        lasts = {_stage_of(one.fragment.batch): one.fragment.batch for one, _ in found}
        found = [one for one in found if lasts[_stage_of(one[0].fragment.batch)] is one[0].fragment.batch]
        if not found:
            return None
        best, summed = Join([one for one, _ in found]), Join([one for _, one in found], is_sum=True)
        joins, tried = [best, *[summed] * summed.overlaps], []
        if target.bias is not None and all(one.columns.count == own.shape[1] for one in best.parts):
            joins += [replace(one, bias=target.bias) for one in joins]
        for join in joins:
            tried.append((join, join.deviation(own, is_gradient=False)))
            if len(tried) == 1 and self._plainly_fits(tried[0][1]):
                break
        return _better(tried)

    def join_gradient(
        self, forward: Join, target: Target, own: Tensor, scales: Scales
    ) -> tuple[Join, Deviation, Scales] | None:
        """With the scales that are first seen here."""
        parts = [one for part in forward.parts if (one := self._gradient_of(part))]
        if not parts:
            return None
        tried = []
        for join in [Join(parts), *[Join(parts, is_sum=True)] * Join(parts).overlaps]:
            known = join.scaled([scales.get(part.fragment.batch.key, 1) for part in parts])
            new = _new_scales(known, own, scales)
            fitted = known.scaled([new.get(part.fragment.batch.key, 1) for part in parts])
            tried.append((*self._with_extra_scale(fitted, own), new))
            if self._plainly_fits(tried[0][1]) and tried[0][0].extra_scale == 1:
                break
        return _better(tried)

    def choices(self, fragments: Iterator[Fragment], target: Target, own: Tensor) -> Tensor | None:
        """The indices that the ranks picked, where they are for the most part `own`."""
        chosen, best = own.clone(), dict[MicroBatch, float]()
        for fragment in fragments:
            batch, picks = fragment.batch, piece_of(fragment).to(own.device)
            for view in self._row_views(fragment, target, batch.tokens) if batch.tokens is not None else ():
                rows, (ours, theirs) = view.of(picks).long(), target.rows_of(view)
                if rows.shape[1] == own.shape[1] and len(ours):
                    share = float(
                        (rows[ours].sort().values == own[theirs].sort().values).all(1).float().mean()
                    )
                    if share > best.get(batch, 0.7):
                        best[batch], chosen[theirs] = share, rows[ours]
        return chosen if best else None

    def _plainly_fits(self, deviation: Deviation) -> bool:
        return deviation.errors.max() <= _PLAINLY_FITS * self._sharding.least_floor

    def _with_extra_scale(self, join: Join, own: Tensor) -> tuple[Join, Deviation]:
        found = join.deviation(own, is_gradient=True)
        counts = divisors(self._sharding.ranks)[1:]
        for extra_scale in [*counts, *(1 / count for count in counts)]:
            if found.slope and abs(found.slope / extra_scale - 1) < RADIUS:
                other = replace(join.scaled([extra_scale] * len(join.parts)), extra_scale=extra_scale)
                if (now := other.deviation(own, is_gradient=True)).is_near:
                    return other, now
        return join, found

    def _gradient_of(self, part: Fitted) -> Fitted | None:
        batch, forward = part.fragment
        entry = batch.recording.entries.get(forward.site.gradient)
        # A fused module gives back one gradient for all that it stands for.
        is_fused = forward.site.edge == "input" and batch.weights.is_fused(forward.site.module)
        if entry is None or entry.value.piece is None or is_fused:
            return None
        fragment = Fragment(batch, entry)
        if shape_of(fragment) != shape_of(part.fragment):
            return None
        # The copies of a sequence that is in the batch twice may have different labels.
        is_known = ~self._sharding.tokens.is_ambiguous[part.rows.tokens[part.own_rows]]
        rows = part.own_rows[is_known], part.their_rows[is_known]
        return Fitted(fragment, part.rows, part.columns, *rows) if is_known.any() else None

    def _fitted(self, fragment: Fragment, target: Target, own: Tensor) -> tuple[Fitted, Fitted] | None:
        """In the view that fits best, and in the likeliest, since a partial sum fits none."""
        batch, piece = fragment.batch, piece_of(fragment).to(own.device)
        best, least, likeliest = None, math.inf, None
        for tokens, candidate in self._candidates(fragment, target):
            likeliest = likeliest or candidate
            if (error := _sampled_error(candidate, piece, own)) < least:
                best, least = (tokens, candidate), error
            if least <= _PLAINLY_FITS * self._sharding.least_floor:
                break
        if best is None or least > RADIUS or likeliest is None:
            return None if likeliest is None or batch.tokens is None else (likeliest, likeliest)
        if not target.is_shared:  # it is the same for all micro-batches
            likeliest = likeliest if batch.tokens is not None else best[1]
            batch.tokens = best[0]
            self._prefer(best[1], target)
        return best[1], likeliest

    def _candidates(self, fragment: Fragment, target: Target) -> Iterator[tuple[np.ndarray, Fitted]]:
        known = fragment.batch.tokens
        for tokens in self._sharding.token_sets * (not target.is_shared) if known is None else [known]:
            for rows in self._row_views(fragment, target, tokens):
                own, theirs = target.rows_of(rows)
                for columns in self._column_views(fragment, target, rows) if len(own) else ():
                    yield tokens, Fitted(fragment, rows, columns, own, theirs)

    def _prefer(self, fitted: Fitted, target: Target) -> None:
        fragment, tokens = fitted.fragment, fitted.fragment.batch.tokens
        assert tokens is not None
        self._row_views(fragment, target, tokens).sort(key=lambda one: one is not fitted.rows)
        self._column_views(fragment, target, fitted.rows).sort(key=lambda one: one is not fitted.columns)

    def _row_views(self, fragment: Fragment, target: Target, tokens: np.ndarray) -> list[RowView]:
        shape, rank, kind = shape_of(fragment), fragment.batch.rank, target.view.is_per_example
        if (key := (shape, tokens.shape, tokens.tobytes(), kind, rank)) not in self._rows:
            self._rows[key] = row_views(shape, tokens, kind, self._sharding.ranks, rank)
        return self._rows[key]

    def _column_views(self, fragment: Fragment, target: Target, rows: RowView) -> list[ColumnView]:
        """A module's own weights know best how its tensors are cut."""
        weights, module = fragment.batch.weights, fragment.entry.site.module
        shapes = rows.rest(shape_of(fragment)), target.view.rest(target.shape)
        own = [one for one in weights.axis_maps.get(module, ()) if one.owner == target.module]
        key = weights, shapes, module if own else None, target.module if own else None
        if key not in self._columns:
            maps = own or weights.distinct_axis_maps
            self._columns[key] = column_views(*shapes, maps, self._sharding.ranks, fragment.batch.rank)
        return self._columns[key]


def shape_of(fragment: Fragment) -> tuple[int, ...]:
    value = fragment.entry.value
    return value.piece.shape if value.spread and value.piece else fragment.entry.shape


def piece_of(fragment: Fragment) -> Tensor:
    assert fragment.entry.value.piece is not None
    return fragment.entry.value.piece.load().view(shape_of(fragment))


def _stage_of(batch: MicroBatch) -> object:
    """Equal for two calls of one later stage on the same tokens."""
    return batch if batch.given or batch.recording.is_partial else (batch.rank, batch.span, batch.key)


def _sampled_error(fitted: Fitted, piece: Tensor, own: Tensor) -> float:
    picked = spread_places(len(fitted.own_rows), _SAMPLED_ROWS)
    ours = fitted.rows.of(piece)[fitted.own_rows[picked]][:, fitted.columns.own]
    errors = row_errors(ours, own[fitted.their_rows[picked]][:, fitted.columns.theirs])
    return max(middle(errors), min(float(errors.mean()), RADIUS))  # a wrong view may share half the rows


def _new_scales(join: Join, own: Tensor, known: Scales) -> Scales:
    """For each micro-batch that is not yet `known`, the multiple of `own` that its gradient is."""
    groups = defaultdict(list)
    for part in join.parts:
        if (key := part.fragment.batch.key) not in known:
            groups[key].append(part)
    found = {}
    for key, parts in groups.items():
        group, covered = replace(join, parts=parts), torch.zeros_like(own, dtype=torch.float32)
        for part in parts:
            covered[part.place] = own[part.place].float()
        if covered.any() and (slope := slope_between(group.onto(covered), covered)) > 0:
            found[key] = slope
    return found


def _better(tried: Sequence[Any]) -> Any:
    """The plainest join, unless another is clearly nearer."""
    best, *others = tried
    for other in others:
        is_unscaled = best[0].extra_scale != 1 == other[0].extra_scale and other[1].is_near
        best = other if 2 * rms(other[1].errors) < rms(best[1].errors) or is_unscaled else best
    return best
