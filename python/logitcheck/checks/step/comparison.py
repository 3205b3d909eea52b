"""All that is measured of a step, each part when it is first needed."""

from collections.abc import Sequence
from functools import cached_property

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.step.clipping import clip_factor, has_clipped
from logitcheck.checks.step.fault import PHASES
from logitcheck.checks.step.gradients import GradientJudge, final, unclipped
from logitcheck.checks.step.loss import compare_loss
from logitcheck.checks.step.update import UpdatedPiece, compare_updates
from logitcheck.replay.ranks.engine import StepReplayer
from logitcheck.replay.ranks.patching import Boundary
from logitcheck.replay.ranks.reference import StepReference
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.traces.step import RankStep


class StepComparison:
    def __init__(
        self, steps: Sequence[RankStep], reference: StepReference, factor: float, skips: Skips
    ) -> None:
        self.steps, self.factor, self.skips = steps, factor, skips
        self.skipped = {phase for phase in PHASES if phase in skips.patterns}
        self.sharding = sharding = Sharding(steps, reference.survey)
        self.replayer = StepReplayer(reference, sharding, factor, self._is_skipped)
        # If the ranks' gradients are not judged, the one-device step must update by its own.
        self.replayer.values.takes_gradients &= not self.skipped & {"backward", "reduce", "clip"}
        self.replay = replay = self.replayer.replay()
        self.has_backward = bool(replay.reference.backward_passes)
        self.loss = None if "loss" in self.skipped else compare_loss(sharding, replay)
        self.clips = has_clipped(replay.reference)
        self.final = GradientJudge(sharding, replay, skips, final, final, is_clipped=self.clips)
        self.reduced = GradientJudge(sharding, replay, skips, unclipped, unclipped)

    @cached_property
    def clips_unseen(self) -> bool:
        """Whether gradients are clipped out of sight: in a flat copy, or by a kernel that is not torch's."""
        if any(step.clips_elsewhere for step in [*self.steps, self.replay.reference]):
            return True
        is_done_at_once = self.clips and self.reduced.failures and not self.final.failures
        return bool(is_done_at_once) and not any(map(has_clipped, self.steps))

    @cached_property
    def gradients(self) -> GradientJudge | None:
        """The gradients as the reductions leave them. None if they are not to be judged."""
        if not self.has_backward or self.skipped & {"backward", "reduce"}:
            return None
        if self.clips:
            return self.final if self.clips_unseen and not self.final.failures else self.reduced
        if not self.final.failures:
            return self.final
        # A gradient may have been measured for a log, and only then reduced.
        is_reduced_later = any(clip_factor(one.placement.history) is None for one in self.reduced.failures)
        return self.final if is_reduced_later else self.reduced

    @cached_property
    def updates(self) -> list[UpdatedPiece]:
        values = self.replayer.values
        has_wrong_gradients = values.takes_gradients and self.clips_unseen
        if "update" in self.skipped or not self.replay.reference.has_updated or has_wrong_gradients:
            return []
        names = [name for name in self.final.names[::-1] if name not in values.unmatched_state]
        return list(compare_updates(self.sharding, self.replay, names, is_patched=values.takes_gradients))

    def agreeing(self, *, is_gradient: bool) -> list[Boundary]:
        found = (one for one in self.replay.scores if one.site.is_gradient == is_gradient and not one.first)
        return [one for one in found if self.replay.agreement(one) == "right"]

    def _is_skipped(self, module: str) -> bool:
        is_any = bool(self.skips.patterns)
        return is_any and self.skips.cover(module, self.sharding.own_name(module, self.steps[0].rank))
