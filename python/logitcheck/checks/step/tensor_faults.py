"""The words for a wrong activation or gradient, once it is known where the fault began."""

import math
from collections.abc import Sequence

from logitcheck.checks.step.fault import (
    Phase,
    StepFault,
    capitalised,
    error_words,
    factor_words,
    module_words,
    rank_words,
)
from logitcheck.replay.matching import RADIUS, row_errors
from logitcheck.replay.noise import Score
from logitcheck.replay.ranks.patching import Boundary
from logitcheck.replay.ranks.sharding import Sharding
from logitcheck.report.text import printable
from logitcheck.traces.names import is_within
from logitcheck.verdict.noise import rms


def wrong_tensor(
    sharding: Sharding, phase: Phase, origin: Boundary, maker: str, score: Score, remark: str
) -> StepFault:
    """`maker` is expected's module that computed it."""
    site, fragment = origin.site, origin.fragment
    rank = fragment.batch.rank if fragment else sharding.steps[0].rank
    place = fragment.entry.site.module if fragment else sharding.own_name(site.module, rank)
    module = place if maker == origin.maker and site.is_result else sharding.own_name(maker, rank)
    tensor = f"the {site.edge} of {module_words(place)}"
    details = [error_words(score, rank) if origin.deviation else f"On rank {rank} it fits no micro-batch."]
    if phase == "loss":
        return StepFault(
            phase, f"the loss has a wrong gradient for {tensor}", details, rank=rank, ratio=score.ratio
        )
    if site.edge == "choice":
        finding = f"{module_words(place)} picks other experts or candidates than its scores allow"
    elif module != place:
        finding = f"{'the gradient of ' * site.is_gradient}{tensor} is wrong, and "
        finding += f"{module_words(module)} made it"
    else:
        verb = "gives back a wrong gradient" if site.is_gradient else "has a wrong output"
        finding = f"{module_words(module)} {verb}"
    bias = _bias_words(sharding, origin, maker)
    details = list(filter(None, [bias or _scale_words(sharding, origin), *details, remark]))
    return StepFault(
        phase, finding, details, bias and "bias_on_each_rank", rank, module, maker, ratio=score.ratio
    )


def not_summed(sharding: Sharding, phase: Phase, maker: str, ranks: Sequence[int], rank: int) -> StepFault:
    module = sharding.own_name(maker, rank)
    tensor = "the output of" if phase == "forward" else "the gradient that comes back from"
    details = [
        f"{capitalised(rank_words(ranks))} each hold a part, and their sum agrees with expected's.",
        f"Rank {rank} goes on with its own part alone.",
    ]
    finding = f"{tensor} {module_words(module)} is not summed over ranks"
    return StepFault(phase, finding, details, "not_summed", rank, module, maker)


def scaled_gradient(sharding: Sharding, maker: str, factor: float, rank: int) -> StepFault:
    module = sharding.own_name(maker, rank)
    finding = f"the gradient that {module_words(module)} gives back is {factor_words(factor, sharding)}"
    return StepFault(
        "backward", finding, ["The gradient that reaches it agrees."], "scale", rank, module, maker
    )


def _bias_words(sharding: Sharding, origin: Boundary, maker: str) -> str | None:
    """If the difference is, in the mean, a multiple of a bias."""
    if (offset := origin.offset) is None:
        return None
    for name, bias in sharding.survey.weights.items():
        if is_within(name, maker) and bias.shape == offset.shape and bias.any():
            for times in range(1, sharding.ranks):
                if row_errors(offset[None] / times, bias.detach()[None])[0] < RADIUS:
                    return f"It holds {printable(name)} {times + 1} times: each rank adds it before the sum."
    return None


def _scale_words(sharding: Sharding, origin: Boundary) -> str | None:
    if not (origin.deviation and (slope := origin.deviation.slope) and 0 < slope != 1):
        return None
    by_scale_alone = abs(slope - 1) / math.sqrt((1 + slope * slope) / 2)
    is_all = abs(rms(origin.deviation.errors) / by_scale_alone - 1) < RADIUS
    return f"It is about {factor_words(slope, sharding)}." if is_all else None
