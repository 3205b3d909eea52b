"""Judging the ranks' steps: first whether anything differs, and then in which phase that begins."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.step.activations import ActivationBlame
from logitcheck.checks.step.clipping import clip_fault, early_clip_fault
from logitcheck.checks.step.comparison import StepComparison
from logitcheck.checks.step.data import data_fault, split_batch_fault
from logitcheck.checks.step.fault import StepFault, count_behind
from logitcheck.checks.step.loss import padding_fault, weighting_fault
from logitcheck.checks.step.reduction import common_factor, gradient_fault, mishap_fault, scale_fault
from logitcheck.checks.step.result import StepResult
from logitcheck.checks.step.state import buffer_update_fault, weight_fault
from logitcheck.checks.step.summary import Obstacle, result_of
from logitcheck.checks.step.update import compare_updates, update_fault
from logitcheck.logits.inputs import cpu_by_default
from logitcheck.replay.ranks.reference import StepReference
from logitcheck.traces.step import RankStep

_MOSTLY_ALIKE = 0.5  # a relative error; an update from a part of the gradient has about 1
_RANDOM = (
    "The steps differ, but that may be because a model draws random numbers, as dropout does. "
    "Turn dropout off on both sides for this step."
)
_ELSEWHERE = (
    "The gradients are reduced where that cannot be seen, as by a sharded optimizer, so their scale was not "
    'judged. The update agrees. skip="reduce" accepts that.'
)


def judge_steps(
    steps: Sequence[RankStep], reference: StepReference, *, factor: float, skips: Skips
) -> StepResult:
    with cpu_by_default():
        comparison = StepComparison(steps, reference, factor, skips)
        search = _FaultSearch(comparison)
        if (fault := search.first_fault()) is None:
            return result_of(comparison, None)
        if search.is_by_chance(fault):
            return result_of(comparison, Obstacle("forward", _RANDOM))
        if search.is_reduced_elsewhere(fault):
            return result_of(comparison, Obstacle("reduce", _ELSEWHERE))
        return result_of(comparison, fault)


class _FaultSearch:
    def __init__(self, comparison: StepComparison) -> None:
        self._comparison, self._sharding, self._replay = comparison, comparison.sharding, comparison.replay
        self._skipped, self._factor = comparison.skipped, comparison.factor

    def first_fault(self) -> StepFault | None:
        fault = weight_fault(self._sharding, self._comparison.skips) or self._up_to_the_reduction()
        if fault and "data" not in self._skipped:
            is_early = fault.phase in ("forward", "loss", "backward") and fault.cause != "weights"
            return (
                data_fault(self._sharding)
                or (split_batch_fault(self._sharding) if is_early else None)
                or fault
            )
        return fault or self._after_the_reduction()

    def is_by_chance(self, fault: StepFault) -> bool:
        """Whether random numbers, which differ between the two steps, could explain it."""
        sharding, replay = self._sharding, self._replay
        is_random = sharding.survey.is_random or any(one.recording.is_random for one in sharding.batches)
        is_apart = any(
            replay.agreement(one) == "apart" and not one.site.is_gradient for one in replay.boundaries
        )
        is_early = fault.phase in ("forward", "loss") or (is_apart and fault.phase in ("backward", "reduce"))
        return is_random and is_early and fault.cause != "weights"

    def is_reduced_elsewhere(self, fault: StepFault) -> bool:
        """Whether the gradients only look unreduced, since the update is that of the right ones."""
        comparison = self._comparison
        is_unreduced = fault.phase == "reduce" and (fault.cause or "").startswith("not_")
        if not (is_unreduced and self._replay.reference.has_updated):
            return False
        own = replace(comparison.replayer.values, takes_gradients=False)
        replay = comparison.replayer.measured(self._replay.run.intervention, own)
        updates = list(compare_updates(self._sharding, replay, comparison.final.names, is_patched=False))
        is_informative = any(one.is_informative for one in updates if one.placement.name == fault.weight)
        # Adam turns the rounding of a gradient near 0 into a whole step, so a few elements may differ.
        return is_informative and all(one.replica is None and one.error < _MOSTLY_ALIKE for one in updates)

    @cached_property
    def _blame(self) -> ActivationBlame:
        return ActivationBlame(self._comparison.replayer, self._replay)

    def _up_to_the_reduction(self) -> StepFault | None:
        """If anything is wrong by then, each phase in turn is asked whether the fault is its own."""
        judge, loss = self._comparison.gradients, self._comparison.loss
        phases = {"backward" if one.site.is_gradient else "forward" for one in self._replay.failures}
        has_wrong_tensor = bool(phases - self._skipped)
        is_loss_right = loss is None or loss.score.ratio <= self._factor
        failures, padding = judge.failures if judge else [], judge and padding_fault(judge)
        judges_forward = "forward" not in self._skipped
        if not (has_wrong_tensor or failures or padding) and is_loss_right:
            if judges_forward and loss and loss.differs_in_a_group:
                return self._blame.unsummed_end_fault(loss)
            return None
        if judges_forward and (fault := self._blame.forward_fault(is_loss_right=is_loss_right)):
            return fault
        if judges_forward and loss and (fault := self._blame.unsummed_end_fault(loss)):
            return fault
        is_weighted = failures and self._blame.starts_rightly()
        if fault := padding or (weighting_fault(self._sharding, self._replay) if is_weighted else None):
            return fault
        factor = common_factor(judge) if judge else None
        if loss and not is_loss_right and not (factor and count_behind(factor, self._sharding)):
            return loss.fault(self._sharding)
        fault = self._of_gradients(factor, has_wrong_tensor)
        is_odd = factor and not count_behind(factor, self._sharding) and fault.cause == "scale"
        if is_odd and fault.phase == "backward" and loss and not loss.is_returned:
            return replace(fault, phase="loss")  # as when its tokens are counted wrongly
        # If the loss is right to its last digits, it is its backward pass that is not.
        return replace(fault, phase="backward") if fault.phase == "loss" and loss and loss.is_exact else fault

    def _of_gradients(self, factor: float | None, has_wrong_tensor: bool) -> StepFault:
        judge, steps = self._comparison.gradients, self._comparison.steps
        if judge is None or has_wrong_tensor:
            fault = self._blame.backward_fault()
            assert fault is not None
            return fault
        if not any(step.backward_passes for step in steps):
            details = ['The one-device step runs one. skip="backward" accepts a step that stops before that.']
            return StepFault("backward", "the step runs no backward pass", details, None, steps[0].rank)
        fault = mishap_fault(judge) or (
            early_clip_fault(judge) if judge is self._comparison.reduced else None
        )
        return fault or (scale_fault(judge, factor) if factor else gradient_fault(judge, self._blame))

    def _after_the_reduction(self) -> StepFault | None:
        comparison, reference = self._comparison, self._replay.reference
        is_seen = comparison.gradients and "clip" not in self._skipped and not comparison.clips_unseen
        if is_seen and comparison.final.failures:
            return clip_fault(comparison.reduced, comparison.final)
        if "update" in self._skipped or not reference.has_updated:
            return None
        if failures := [one for one in comparison.updates if one.ratio > self._factor]:
            return update_fault(failures, comparison.updates, self._sharding)
        if not reference.has_later_steps and (longer := [one for one in comparison.steps if one.is_longer]):
            finding = "the step trains on after its update, and the one-device step does not"
            return StepFault("update", finding, rank=longer[0].rank)
        return buffer_update_fault(self._sharding, self._replay, comparison.skips)
