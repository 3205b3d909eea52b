"""Do the ranks start from expected's weights and buffers, and leave the buffers as its step does?"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.step.fault import StepFault, at_weight, error_words
from logitcheck.replay.matching import row_errors
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.ranks.deviation import Deviation
from logitcheck.replay.ranks.outcome import StepReplay
from logitcheck.replay.ranks.placement import RankWeights
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.report.text import counted, printable, some_of
from logitcheck.traces.names import owner_of


class OtherBuffer(NamedTuple):
    rank: int
    name: str
    expected_name: str
    values: Tensor

    def fault(self) -> StepFault:
        state = "differs from expected's"
        details = ["Given those values, the one-device step goes wrong in the same way."]
        if not self.values.any():
            state = "is all zeros"
            details.append("to_empty() leaves a buffer unset, and loading fills only the persistent ones.")
        finding = f"the buffer {printable(self.name)} {state} on rank {self.rank}"
        modules = owner_of(self.name), owner_of(self.expected_name)
        return StepFault("forward", finding, details, "buffer", self.rank, *modules)


def weight_fault(sharding: Sharding, skips: Skips) -> StepFault | None:
    found = [one for one in sharding.placements if not one.is_equal and not skips.cover(one.name)]
    found = [one for one in found if sharding.runs_weight(one)]
    if not found:
        return None
    first, others = found[0], len({one.name for one in found}) - 1
    details = [f"The same is true of {counted(others, 'other weight')}."] if others else []
    if 2 * len(found) > len(sharding.placements):
        details.append("Give expected the weights that the job has before this step.")
    finding = f"{printable(first.name)} differs from expected's on rank {first.rank}, before the step begins"
    return at_weight(StepFault("forward", finding, details, "weights"), first)


def other_buffers(sharding: Sharding, expected: nn.Module) -> Iterator[OtherBuffer]:
    buffers = dict(expected.named_buffers())
    for weights in sharding.weights:
        for name, held in weights.step.buffers.items():
            for theirs in _in_expected(weights, name):
                if theirs in buffers and buffers[theirs].shape == held.shape and buffers[theirs].numel():
                    rows = [one.reshape(1, -1).float() for one in (held.load(), buffers[theirs])]
                    if row_errors(*rows)[0] > LEAST_FLOORS[torch.float32]:
                        yield OtherBuffer(weights.step.rank, name, theirs, held.load())


def buffer_update_fault(sharding: Sharding, replay: StepReplay, skips: Skips) -> StepFault | None:
    """In a buffer that the step changes, such as running statistics or a count of each expert's tokens."""
    runs = [one.buffers | one.buffers_after for one in (replay.reference, replay.baseline)]
    for weights in sharding.weights:
        step = weights.step
        for name, held in (step.buffers | step.buffers_after).items():
            for theirs in _in_expected(weights, name):
                is_changed = name in step.buffers_after or theirs in replay.reference.buffers_after
                is_judged = is_changed and held.dtype.is_floating_point and not skips.cover(name, theirs)
                sides = [held, *(run[theirs] for run in runs if theirs in run)]
                if not is_judged or [one.shape for one in sides] != [held.shape] * 3:
                    continue
                ours, wanted, baseline = (one.load().cpu().reshape(1, -1) for one in sides)
                deviation = Deviation.of(ours, wanted, is_gradient=False)
                score = deviation.score(row_errors(baseline, wanted), replay.least, replay.factor)
                if score.ratio > replay.factor:
                    finding = f"the buffer {printable(name)} differs from expected's after the step"
                    details = [error_words(score, step.rank)]
                    places = step.rank, owner_of(name), owner_of(theirs)
                    return StepFault("update", finding, details, None, *places, ratio=score.ratio)
    return None


def _in_expected(weights: RankWeights, buffer: str) -> list[str]:
    module, _, last = buffer.rpartition(".")
    return [f"{one}.{last}".lstrip(".") for one in weights.counterparts.get(module, ())]


def weight_gaps(sharding: Sharding, skips: Skips) -> Iterator[str]:
    lost = [one for one in sharding.placements if not one.overlaps and one.history.is_trained]
    # A shard may be all padding.
    lost = [one for one in lost if one.history.gradient is None or one.history.gradient.load().any()]
    if names := list(dict.fromkeys(printable(one.name) for one in lost if not skips.cover(one.name))):
        yield (
            f"The values of {some_of(names, 3)} were not found in expected, so no gradient or update was "
            "compared there. Give expected the same weights, or leave these out with skip=."
        )
