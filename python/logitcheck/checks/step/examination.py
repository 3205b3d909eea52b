"""Judging the ranks' steps: first whether anything differs, and then in which phase that begins."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import torch

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.step.activations import ActivationBlame
from logitcheck.checks.step.clipping import clip_factor, clip_fault, has_clipped
from logitcheck.checks.step.data import data_fault, data_gaps, split_batch_fault
from logitcheck.checks.step.fault import PHASES, Phase, StepFault, at_weight, count_behind
from logitcheck.checks.step.gradients import GradientJudge, final, unclipped
from logitcheck.checks.step.loss import read_loss, weighting_fault
from logitcheck.checks.step.reduction import common_factor, gradient_fault, mishap_fault, scale_fault
from logitcheck.checks.step.result import PhaseRun, StepResult
from logitcheck.checks.step.start import weight_fault, weight_gaps
from logitcheck.checks.step.update import UpdateReading, read_updates, update_fault
from logitcheck.replay.ranks.engine import StepReplayer
from logitcheck.replay.ranks.following import Boundary
from logitcheck.replay.ranks.reference import StepReference
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.traces.facts import name_of
from logitcheck.traces.step import RankStep
from logitcheck.verdict.gate import Gate

_RANDOM = (
    "The steps differ, but a model draws random numbers, as dropout does, and no rank draws the one-device "
    "step's. Turn dropout off on both sides for this step."
)
_ELSEWHERE = (
    "The gradients are reduced where that cannot be seen, as by a sharded optimizer, so their scale was not "
    'judged. The update agrees. skip="reduce" accepts that.'
)


def examine(
    steps: Sequence[RankStep], reference: StepReference, *, factor: float, skips: Skips
) -> StepResult:
    with torch.device("cpu") if torch.get_default_device().type != "cpu" else nullcontext():
        return _Examination(steps, reference, factor, skips).result()


class _Examination:
    def __init__(
        self, steps: Sequence[RankStep], reference: StepReference, factor: float, skips: Skips
    ) -> None:
        self._steps, self._factor, self._skips = steps, factor, skips
        self._sharding = sharding = Sharding(steps, reference.survey)
        self._replayer = StepReplayer(reference, sharding, factor, self._is_skipped)
        self._replay = replay = self._replayer.settled()
        self._skipped = {phase for phase in PHASES if phase in skips.patterns}
        self._gaps: list[str] = []
        self._has_backward = bool(replay.reference.backward_passes)
        self._loss = None if "loss" in self._skipped else read_loss(sharding, replay)
        self._clips = has_clipped(replay.reference)
        self._final = GradientJudge(sharding, replay, skips, final, final, not self._clips)
        self._reduced = GradientJudge(sharding, replay, skips, unclipped, unclipped)

    def result(self) -> StepResult:
        fault = self._fault()
        is_random = self._sharding.survey.is_random or any(
            one.recording.is_random for one in self._sharding.batches
        )
        is_unjudged = fault is not None and is_random and fault.phase != "data" and fault.cause != "weights"
        if is_unjudged:
            fault, self._gaps = None, [_RANDOM]
        phases = (
            [PhaseRun(name, "not judged") for name in PHASES] if is_unjudged else list(self._phases(fault))
        )
        gates = [
            Gate(f"{one.name}_noise_ratio", one.ratio, self._factor)
            for one in phases
            if one.ratio is not None
        ]
        return StepResult(
            gates=gates or [Gate("data_noise_ratio", 0.0, self._factor)],
            gaps=[*self._gaps, *self._unseen()],
            resolution=list(self._resolution()),
            hints=list(weight_gaps(self._sharding, self._skips)) if fault else [],
            fault=fault,
            phases=phases,
            ranks=len(self._steps),
            tensors=len(self._replay.scores) + len(self._final.readings),
        )

    def _is_skipped(self, module: str) -> bool:
        return self._skips.cover(
            module, *(self._sharding.own_name(module, one.rank) for one in self._steps[:1])
        )

    @cached_property
    def _blame(self) -> ActivationBlame:
        return ActivationBlame(self._replayer, self._replay)

    @cached_property
    def _judge(self) -> GradientJudge | None:
        """That of the gradients before clipping, where there is any."""
        if not self._has_backward or {"backward", "reduce"} & self._skipped:
            return None
        judge = self._reduced if self._clips or self._final.failures else self._final
        if (
            self._clips
            and judge.failures
            and not self._final.failures
            and not any(map(has_clipped, self._steps))
        ):
            self._gaps.append(
                "The ranks clip their gradients in a way that cannot be seen, and that would hide a wrong scale. "
                "Turn clipping off on both sides for this step."
            )
            return self._final
        # A gradient may have been measured for a log, and only then reduced.
        is_reduced_later = any(clip_factor(one.placement.history) is None for one in judge.failures)
        return self._final if is_reduced_later and not self._clips else judge

    def _fault(self) -> StepFault | None:
        fault = weight_fault(self._sharding, self._skips) or self._gradients_fault()
        if (
            fault
            and fault.cause in ("not_summed", "not_averaged", "not_reduced")
            and self._is_reduced_elsewhere(fault)
        ):
            self._gaps.append(_ELSEWHERE)
            return None
        if fault and "data" not in self._skipped:
            split = split_batch_fault(self._sharding) if fault.phase == "forward" else None
            return data_fault(self._sharding) or split or fault
        if fault is None and self._judge and "clip" not in self._skipped and self._final.failures:
            return clip_fault(self._reduced, self._final)
        failures = [one for one in self._updates if one.ratio > self._factor] if fault is None else []
        return update_fault(failures, self._updates, self._sharding) if failures else fault

    def _gradients_fault(self) -> StepFault | None:
        """The first in the phases up to the reduction."""
        replay, judge, loss = self._replay, self._judge, self._loss
        wrong = [
            one
            for one in replay.failures
            if ("backward" if one.site.is_gradient else "forward") not in self._skipped
        ]
        is_loss_right = loss is None or loss.score.ratio <= self._factor
        failures, padding = judge.failures if judge else [], self._padding_fault()
        if not (wrong or failures or padding) and is_loss_right:
            return None
        if "forward" not in self._skipped and (
            fault := self._blame.forward_fault(is_loss_right=is_loss_right)
        ):
            return fault
        is_weighted = failures and self._blame.starts_rightly()
        if fault := padding or (weighting_fault(self._sharding, replay) if is_weighted else None):
            return fault
        factor = common_factor(judge) if judge else None
        if loss and not is_loss_right and not (factor and count_behind(factor, self._sharding)):
            return loss.fault(self._sharding)
        if judge and not any(step.backward_passes for step in self._steps):
            details = ['The one-device step runs one. skip="backward" accepts a step that stops before that.']
            return StepFault("backward", "the step runs no backward pass", details, None, self._steps[0].rank)
        if wrong or not judge:
            fault = self._blame.backward_fault()
            assert fault is not None
        else:
            fault = mishap_fault(judge) or self._early_clip(judge)
            fault = fault or (scale_fault(judge, factor) if factor else gradient_fault(judge, self._blame))
        # If the loss is right to its last digits, it is its backward pass that is not.
        return (
            replace(fault, phase="backward")
            if fault and fault.phase == "loss" and loss and loss.is_exact
            else fault
        )

    def _padding_fault(self) -> StepFault | None:
        for placement, share in self._judge.padding_shares() if self._judge else ():
            if share > self._replay.least and not self._judge.uncovered():  # type: ignore[union-attr]
                finding = f"the padding of {printable(placement.name)} enters the loss"
                details = [
                    "Its rows that expected lacks get a gradient. Leave their columns out of the softmax."
                ]
                return StepFault(
                    "loss", finding, details, "padding", **at_weight(placement, placement.overlaps[0].name)
                )
        return None

    def _early_clip(self, judge: GradientJudge) -> StepFault | None:
        """The gradients were parts when their norm was taken, and were reduced afterwards."""
        first = judge.failures[0]
        if (
            judge is self._final
            or clip_factor(first.placement.history) is not None
            or not judge.factor_of_sum(first.name)
        ):
            return None
        finding = "the gradients are clipped before they are reduced"
        return StepFault(
            "clip", finding, (), "clipped_before_reducing", first.placement.rank, ratio=first.score.ratio
        )

    def _is_reduced_elsewhere(self, fault: StepFault) -> bool:
        """Then the ranks end with the weights that the one-device step reaches by its own gradients."""
        if fault.phase != "reduce" or not self._updates:
            return False
        replay = self._replayer.measured(
            self._replay.run.detour, replace(self._replayer.values, takes_gradients=False)
        )
        readings = list(read_updates(self._sharding, replay, self._final.names, is_patched=False))
        return all(one.ratio <= self._factor for one in readings) and any(
            one.is_telling for one in readings if one.placement.name == fault.weight
        )

    @cached_property
    def _updates(self) -> list[UpdateReading]:
        if "update" in self._skipped or not self._replay.reference.has_updated:
            return []
        names = [
            name for name in self._final.names[::-1] if name not in self._replayer.values.unmatched_state
        ]
        return list(read_updates(self._sharding, self._replay, names, is_patched=True))

    def _unseen(self) -> Iterator[str]:
        reference, skipped = self._replay.reference, self._skipped
        yield from weight_gaps(self._sharding, self._skips)
        yield from () if "data" in skipped else data_gaps(self._sharding)
        if not {"data", "forward"} & skipped and not any(
            one.site.is_result for one in self._compared("forward")
        ):
            yield 'No activation of the ranks could be joined. skip="forward" accepts that.'
        if self._judge and (names := self._judge.uncovered()):
            yield (
                f"No rank was found to hold all of {some_of(list(map(printable, names)), 3)}, so a gradient was not "
                "compared. Give expected the same weights, or leave these out with skip=."
            )
        if self._loss is None and "loss" not in skipped and not self._has_backward:
            yield 'A step returns no loss and runs no backward pass. Return the loss, or give skip="loss".'
        if (
            any(one.backward_passes for one in self._steps)
            and not self._has_backward
            and "backward" not in skipped
        ):
            yield 'The one-device step runs no backward pass, and the ranks do. Add it, or give skip="backward".'
        elif (
            any(one.has_updated for one in self._steps)
            and not reference.has_updated
            and "update" not in skipped
        ):
            yield (
                "The one-device step changes no weight of the model that it is given, and the ranks' step does. "
                'Make its optimizer from that model, or give skip="update".'
            )
        if self._replayer.values.unmatched_state and "update" not in skipped:
            yield (
                "The ranks' optimizer has a state from earlier steps, which the one-device step's could not be "
                'given. Load it there, or give skip="update".'
            )
        if reference.has_later_steps:
            yield "The one-device step trains on after its update, which was not judged. Let both run one step."

    def _compared(self, phase: Phase) -> list[Boundary]:
        is_gradient = phase == "backward"
        scores = self._replay.scores
        return [
            one
            for one in scores
            if one.site.is_gradient == is_gradient
            and not one.first
            and self._replay.agreement(one) == "right"
        ]

    def _phases(self, fault: StepFault | None) -> Iterator[PhaseRun]:
        is_later = False
        for name in PHASES:
            if fault and name == fault.phase:
                is_later = True
                yield PhaseRun(name, "failed", "", fault.ratio if fault.ratio > self._factor else math.inf)
            elif is_later or name in self._skipped:
                yield PhaseRun(name, "not judged" if is_later else "skipped")
            else:
                yield self._passed(name)

    def _passed(self, name: Phase) -> PhaseRun:
        index, judge = self._sharding.tokens, self._judge
        if name == "data":
            found = counted(int((index.uses > 0).sum()), "token" if self._sharding.is_text else "row")
            status = "not judged" if any(data_gaps(self._sharding)) else "passed"
            return PhaseRun(name, status, found)  # type: ignore[arg-type]
        if name in ("forward", "backward"):
            ratios, noun = [self._replay.scores[one].ratio for one in self._compared(name)], "tensor"
        elif name == "loss":
            ratios, noun = [self._loss.score.ratio] if self._loss else [], "value"
        elif name == "update":
            ratios, noun = [one.ratio for one in self._updates], "piece"
        else:
            judge = judge if name == "reduce" else self._final if judge and self._clips else None
            ratios, noun = [one.score.ratio for one in judge.readings] if judge else [], "piece"
        if not ratios or max(ratios) > self._factor:
            is_absent = not ratios and (name in ("clip", "update") or not self._has_backward)
            return PhaseRun(name, "not run" if is_absent else "not judged")
        return PhaseRun(name, "passed", counted(len(ratios), noun), max(ratios))

    def _resolution(self) -> Iterator[str]:
        replay = self._replay
        size = number(self._factor * replay.least)
        yield f"In {name_of(self._sharding.dtype)}, a relative error below {size} in one module would not show."
        apart = [one for one in replay.boundaries if replay.agreement(one) == "apart" and not one.first]
        if modules := list(dict.fromkeys(printable(one.site.module) or "the model" for one in apart)):
            yield f"Tensors of {some_of(modules, 3)} could not be joined, and were judged by what follows them."
        if not self._clips and any(one.unclipped for one in replay.reference.weights.values()):
            yield "Clipping changes nothing in this step, so a fault in it would not show. Lower its limit."
        yield from self._replayer.remarks
