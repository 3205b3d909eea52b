"""The forward and backward phases: from a tensor that fails, or from the end, back to where the fault began.

A tensor that is far off may be a fault, or a quantity that the ranks lay out in an unknown way. To tell, the
one-device step is patched with it. If what is computed from it then agrees with the ranks', it is the fault.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from logitcheck.checks.step.fault import Phase, StepFault
from logitcheck.checks.step.loss import LossComparison
from logitcheck.checks.step.state import OtherBuffer, other_buffers
from logitcheck.checks.step.tensor_faults import not_summed, scaled_gradient, wrong_tensor
from logitcheck.replay.noise import Score
from logitcheck.replay.ranks.engine import StepReplayer
from logitcheck.replay.ranks.outcome import StepReplay, nearest, reached
from logitcheck.replay.ranks.patching import Boundary
from logitcheck.traces.names import common_owner, is_within, owner_of
from logitcheck.verdict.noise import rms

_MOST_EXPERIMENTS = 5


class ActivationBlame:
    def __init__(self, replayer: StepReplayer, replay: StepReplay) -> None:
        self._replayer, self._replay, self._sharding = replayer, replay, replayer.sharding
        self._order = {one: at for at, one in enumerate(replay.boundaries)}
        self._excused: set[Boundary] = set()  # what is computed from them agrees
        for one in reversed(replay.boundaries):
            users = [(user, replay.agreement(user)) for user in replay.users[one]]
            if any(how == "right" or (how != "wrong" and user in self._excused) for user, how in users):
                self._excused.add(one)

    def forward_fault(self, *, is_loss_right: bool) -> StepFault | None:
        replay = self._replay
        starts = [one for one in replay.failures if not one.site.is_gradient][:1] or self._ends()
        if (found := self._origin(starts)) is None:
            return None
        origin, is_certain = found
        if not is_certain and is_loss_right and self.starts_rightly():
            return None
        return self._buffer_fault(origin) or self._explained("forward", origin, is_certain)

    def backward_fault(self, weight: str | None = None) -> StepFault | None:
        """At the first gradient that fails, or else in those that reach expected's `weight`."""
        starts = [one for one in self._replay.failures if one.site.is_gradient][:1] or self._reaching(weight)
        if (found := self._origin(starts)) is None:
            return self._extra_scale_fault(
                nearest(starts, self._replay.sources, self._is_right), is_alone=True
            )
        origin, is_certain = found
        is_first = not self._entering(origin)
        return self._explained("loss" if is_first else "backward", origin, is_certain)

    def unsummed_end_fault(self, loss: LossComparison) -> StepFault | None:
        """The output is a partial sum. If one rank's alone gives its loss, the step never adds them."""
        ends = nearest(self._ends(), self._replay.sources, self._is_right)
        if not (sums := self._earliest([one.first or one for one in ends if _is_sum(one)])):
            return None
        rank = next(iter(loss.losses))
        keys = {one.key for one in self._replay.boundaries if _is_sum(one) and not one.site.is_gradient}
        keys &= {one.key for one in reached(ends, self._replay.sources, sums.__contains__)}
        tried = self._replayer.experiment(
            replace(self._replay.run.intervention, patched=keys, unsummed=keys, rank=rank), self._replay
        )
        alone = tried and (tried.reference.loss or sum(tried.reference.differentiated))
        if not alone or not abs(alone - loss.losses[rank]) < abs(loss.expected - loss.losses[rank]) / 8:
            return None
        return self._not_summed("forward", sums, rank)

    def starts_rightly(self) -> bool:
        """Whether the loss's own gradient is the right one, apart from its scale."""
        paired = (one for one in self._replay.boundaries if one.site.is_gradient and one.is_paired)
        return any(map(self._is_right, islice(paired, 1)))

    def _is_right(self, boundary: Boundary) -> bool:
        return self._replay.agreement(boundary) == "right"

    def _ends(self) -> list[Boundary]:
        """The tensors that the loss is computed from."""
        replay = self._replay
        firsts = [one for one in replay.boundaries if one.site.is_gradient and not replay.sources[one]]
        ends = [replay.run.boundaries[one.key[0], one.site.forward] for one in firsts]
        return ends or [
            one for one in replay.boundaries if one.site.edge == "output" and not replay.users[one]
        ]

    def _reaching(self, weight: str | None) -> list[Boundary]:
        """The gradients at the edges of the weight's module, or of the nearest one around it."""
        gradients = [one for one in self._replay.boundaries if one.site.is_gradient]
        found = []
        for owner in map(owner_of, self._sharding.survey.names[weight] if weight else ()):
            around = [one for one in gradients if is_within(owner, one.site.module)]
            innermost = max((len(one.site.module) for one in around), default=0)
            found += [one for one in around if len(one.site.module) == innermost]
        return found

    def _entering(self, boundary: Boundary) -> list[Boundary]:
        """The nearest tensors that agree, and that it is computed from."""
        return nearest(self._replay.sources[boundary], self._replay.sources, self._is_right)

    def _origin(self, starts: Sequence[Boundary]) -> tuple[Boundary, bool] | None:
        """The first wrong tensor that these are computed from, and whether it is certainly the fault."""
        replay = self._replay
        region = {one.first or one for one in reached(starts, replay.sources, self._is_right)}
        wrong = [one for one in starts if replay.agreement(one) == "wrong"]
        apart = [one for one in region if replay.agreement(one) == "apart" and one not in self._excused]
        apart.sort(key=self._order.__getitem__)
        if confirmed := next(filter(self._is_confirmed, apart[:_MOST_EXPERIMENTS]), None):
            return confirmed, True
        if wrong:
            return wrong[0], True
        return next(((one, False) for one in apart if not one.target.is_shared), None)

    def _is_confirmed(self, suspect: Boundary) -> bool:
        intervention = replace(self._replay.run.intervention, patched={suspect.key})
        if suspect.join and suspect.join.overlaps and not suspect.join.is_sum:  # its replicas may differ
            keys = {one.key for one in self._replay.next_compared(suspect) if not _is_sum(one)}
            intervention = replace(
                intervention, unsummed=keys | {suspect.key}, rank=suspect.join.parts[0].rank
            )
        if suspect.join is None or (tried := self._replayer.experiment(intervention, self._replay)) is None:
            return False
        patched = tried.run.boundaries.get(suspect.key)
        later = patched and (tried.next_compared(patched) or list(filter(None, [tried.gradient_of(patched)])))
        later = [one for one in later or () if tried.agreement(one) != "unseen" and not one.target.is_shared]
        # The next module may have the same fault. It is then wrong, but no longer far off.
        return bool(later) and all(
            tried.agreement(one) == "right" or (one in tried.scores and self._was_apart(one)) for one in later
        )

    def _was_apart(self, boundary: Boundary) -> bool:
        before = self._replay.run.boundaries.get(boundary.key)
        return before is not None and self._replay.agreement(before) == "apart"

    def _explained(self, phase: Phase, origin: Boundary, is_certain: bool) -> StepFault:
        entering = self._entering(origin)
        return (
            self._unsummed_fault(phase, origin, entering)
            or self._extra_scale_fault(entering, is_alone=False)
            or self._plain_fault(phase, origin, is_certain)
        )

    def _plain_fault(self, phase: Phase, origin: Boundary, is_certain: bool) -> StepFault:
        """The module that is named also spans those before it whose tensors were not compared."""
        sources = self._replay.sources
        unseen = (one for one in reached(sources[origin], sources, self._is_right) if not self._is_right(one))
        maker = common_owner(
            [origin.maker, *(one.maker for one in unseen if not (one.first or one.target.is_shared))]
        )
        remark = ""
        if not is_certain:
            remark = "This is the first tensor that differs, but the fault may come after it."
        elif maker == origin.maker and self._entering(origin):
            remark = "What it is computed from agrees."
        return wrong_tensor(self._sharding, phase, origin, maker, self._score(origin), remark)

    def _unsummed_fault(
        self, phase: Phase, origin: Boundary, entering: Sequence[Boundary]
    ) -> StepFault | None:
        """An input agrees only as a sum of parts. If one part alone explains `origin`, none is made."""
        sums = [own for one in entering if (own := one.first or one).join and own.join.is_sum]
        if not sums or origin.join is None:
            return None
        sums = self._earliest(sums)
        between = reached(
            [origin],
            self._replay.sources,
            lambda one: one in sums or (self._is_right(one) and not _is_sum(one)),
        )
        rank = origin.culprit.batch.rank if origin.culprit else origin.ranks[0]
        keys = {one.key for one in [origin, *sums, *filter(_is_sum, between)]}
        tried = self._replayer.experiment(
            replace(self._replay.run.intervention, patched=keys - {origin.key}, unsummed=keys, rank=rank),
            self._replay,
        )
        if not _is_right_in(tried, origin):
            return None
        return replace(self._not_summed(phase, sums, rank), ratio=self._score(origin).ratio)

    def _not_summed(self, phase: Phase, sums: Sequence[Boundary], rank: int) -> StepFault:
        return not_summed(self._sharding, phase, common_owner(one.maker for one in sums), sums[0].ranks, rank)

    def _earliest(self, sums: Sequence[Boundary]) -> list[Boundary]:
        behind = reached(sums, self._replay.sources, lambda one: self._is_right(one) and not _is_sum(one))
        found = {one.first or one for one in behind if _is_sum(one)}
        return [one for one in found if not any(map(_is_sum, self._entering(one)))] or list(sums)

    def _extra_scale_fault(self, entering: Sequence[Boundary], *, is_alone: bool) -> StepFault | None:
        """A gradient that is scaled by a number of ranks, and then meets one that is not, or a weight."""
        scaled = [one for one in entering if one.extra_scale != 1]
        if not scaled or (len(scaled) == len(entering) and not is_alone):
            return None
        first = scaled[0]
        while earlier := [one for one in self._entering(first) if one.extra_scale == first.extra_scale]:
            first = earlier[0]
        return scaled_gradient(self._sharding, first.maker, first.extra_scale, first.ranks[0])

    def _buffer_fault(self, origin: Boundary) -> StepFault | None:
        """It is the cause if, given a rank's buffer, the one-device step makes that rank's tensor."""
        firsts: dict[str, OtherBuffer] = {}
        for buffer in other_buffers(self._sharding, self._replayer.reference.expected):
            firsts.setdefault(buffer.expected_name, buffer)
        for name, buffer in islice(firsts.items(), _MOST_EXPERIMENTS):
            alone = replace(
                self._replay.run.intervention,
                unsummed=set() if _is_sum(origin) else {origin.key},
                rank=buffer.rank,
            )
            if _is_right_in(self._replayer.experiment(alone, self._replay, {name: buffer.values}), origin):
                return buffer.fault()
        return None

    def _score(self, boundary: Boundary) -> Score:
        errors = boundary.deviation.errors if boundary.deviation else np.array([math.inf])
        error, least = rms(errors), self._replay.least
        return self._replay.scores.get(boundary) or Score(error / least, error, least, errors > least)


def _is_right_in(tried: StepReplay | None, boundary: Boundary) -> bool:
    now = tried and tried.run.boundaries.get(boundary.key)
    return bool(tried and now and tried.agreement(now) == "right")


def _is_sum(boundary: Boundary) -> bool:
    join = (boundary.first or boundary).join
    return join is not None and join.is_sum
