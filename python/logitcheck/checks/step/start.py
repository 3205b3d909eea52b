"""Do the ranks start from expected's weights and buffers?"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.step.fault import StepFault, at_weight
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.replay.tensors.matching import row_errors
from logitcheck.report.text import printable, some_of


class OtherBuffer(NamedTuple):
    rank: int
    name: str
    expected_name: str
    values: Tensor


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
    return StepFault("forward", finding, details, "weights", **at_weight(first, first.overlaps[0].name))


def other_buffers(sharding: Sharding, expected: nn.Module) -> Iterator[OtherBuffer]:
    buffers = dict(expected.named_buffers())
    for weights in sharding.weights:
        for name, held in weights.step.buffers.items():
            module, _, last = name.rpartition(".")
            for theirs in (f"{one}.{last}".lstrip(".") for one in weights.counterparts.get(module, ())):
                if theirs in buffers and buffers[theirs].shape == held.shape and buffers[theirs].numel():
                    rows = [one.reshape(1, -1).float() for one in (held.load(), buffers[theirs])]
                    if row_errors(*rows)[0] > LEAST_FLOORS[torch.float32]:
                        yield OtherBuffer(weights.step.rank, name, theirs, held.load())


def weight_gaps(sharding: Sharding, skips: Skips) -> Iterator[str]:
    lost = [one for one in sharding.placements if not one.overlaps and one.history.is_trained]
    if names := list(dict.fromkeys(printable(one.name) for one in lost if not skips.cover(one.name))):
        yield (
            f"The values of {some_of(names, 3)} were not found in expected, so no gradient or update was "
            "compared there. Give expected the same weights, or leave these out with skip=."
        )
