"""Do the ranks start from expected's weights and buffers, and leave the buffers as its step does?"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.step.fault import StepFault, at_weight, error_words
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.ranks.deviation import Deviation
from logitcheck.replay.ranks.outcome import StepReplay
from logitcheck.replay.ranks.placement import RankWeights
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.replay.tensors.matching import row_errors
from logitcheck.report.text import printable, some_of
from logitcheck.traces.names import owner_of


class OtherBuffer(NamedTuple):
    rank: int
    name: str
    expected_name: str
    values: Tensor

    def fault(self) -> StepFault:
        state, details = (
            "differs from expected's",
            ["With those values the one-device step goes wrong alike."],
        )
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
    is_most = 2 * len(found) > len(sharding.placements)
    details = [f"So do {others:,} other weights."] * bool(others)
    details += ["Give expected the weights that the job has before this step."] * is_most
    finding = f"{printable(first.name)} differs from expected's on rank {first.rank}, before the step begins"
    return at_weight(StepFault("forward", finding, details, "weights"), first)


def other_buffers(sharding: Sharding, expected: nn.Module) -> Iterator[OtherBuffer]:
    buffers = dict(expected.named_buffers())
    for weights in sharding.weights:
        for name, held in weights.step.buffers.items():
            for theirs in _namesakes(weights, name):
                if theirs in buffers and buffers[theirs].shape == held.shape and buffers[theirs].numel():
                    rows = [one.reshape(1, -1).float() for one in (held.load(), buffers[theirs])]
                    if row_errors(*rows)[0] > LEAST_FLOORS[torch.float32]:
                        yield OtherBuffer(weights.step.rank, name, theirs, held.load())


def buffer_update_fault(sharding: Sharding, replay: StepReplay, skips: Skips) -> StepFault | None:
    """Such as running statistics, or a count of each expert's tokens."""
    runs = [one.buffers | one.buffers_after for one in (replay.reference, replay.baseline)]
    for weights in sharding.weights:
        step = weights.step
        for name, held in (step.buffers | step.buffers_after).items():
            for theirs in _namesakes(weights, name):
                is_changed = name in step.buffers_after or theirs in replay.reference.buffers_after
                is_alike = (
                    theirs in runs[0]
                    and runs[0][theirs].shape == runs[1].get(theirs, held).shape == held.shape
                )
                if not (is_changed and is_alike and held.dtype.is_floating_point) or skips.cover(
                    name, theirs
                ):
                    continue
                ours, wanted, baseline = (
                    one.load().cpu().reshape(1, -1) for one in (held, runs[0][theirs], runs[1][theirs])
                )
                deviation = Deviation.of(ours, wanted, is_gradient=False)
                if (
                    score := deviation.score(row_errors(baseline, wanted), replay.least, replay.factor)
                ).ratio > replay.factor:
                    finding = (
                        f"the step leaves the buffer {printable(name)} otherwise than the one-device step"
                    )
                    places = step.rank, owner_of(name), owner_of(theirs)
                    return StepFault(
                        "update", finding, [error_words(score, step.rank)], None, *places, ratio=score.ratio
                    )
    return None


def _namesakes(weights: RankWeights, buffer: str) -> list[str]:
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
