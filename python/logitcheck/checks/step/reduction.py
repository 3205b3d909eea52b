"""Why the weights' gradients are wrong, once the activations and the loss are known to be right."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch

from logitcheck.checks.step.activations import ActivationBlame
from logitcheck.checks.step.fault import (
    Phase,
    StepFault,
    capitalised,
    error_words,
    factor_words,
    is_about,
    rank_words,
)
from logitcheck.checks.step.gradients import GradientJudge, GradientPiece
from logitcheck.replay.precision import LEAST_FLOORS
from logitcheck.replay.ranks.substitutes import pieces_of
from logitcheck.replay.ranks.tokens import divisors
from logitcheck.report.text import counted, number, printable, some_of
from logitcheck.traces.facts import name_of
from logitcheck.traces.step import Mishap
from logitcheck.traces.store import same_bits

_MISHAPS: dict[Mishap, tuple[Phase, str]] = {
    "stale": ("backward", "the step adds to gradients that were there before it"),
    "dropped": ("backward", "the gradients are zeroed between micro-batches"),
    "clipped": ("clip", "the gradients are clipped inside the accumulation loop"),
}
_MOST_EXPLAINED = 16  # each takes another read of a weight


def mishap_fault(judge: GradientJudge) -> StepFault | None:
    """A failing gradient was left over, zeroed or clipped too early, and the one-device step's was not."""
    for one in judge.failures:
        for mishap in one.placement.history.mishaps:
            if mishap not in judge.replay.reference.weights[one.name].mishaps:
                phase, finding = _MISHAPS[mishap]
                details = [
                    f"This happens to the gradient of {printable(one.placement.name)}.",
                    error_words(one.score, one.placement.rank),
                ]
                return one.common_fault(phase, finding, details, f"{mishap}_gradients")
    return None


def common_factor(judge: GradientJudge) -> float | None:
    """If all gradients are the right ones times one factor, that factor."""
    factors = [one.factor or 0.0 for one in judge.pieces if one.is_informative]
    factor = statistics.median([one.factor or 0.0 for one in judge.failures] or [0.0])
    return factor if factor and all(is_about(one, factor) for one in factors) else None


def scale_fault(judge: GradientJudge, factor: float) -> StepFault:
    """The loss's scale and the reduction have to fit. Any sum or mean over ranks is a fair reduction."""
    first, scale = judge.failures[0], statistics.median(judge.replay.run.scales.values() or [0.0])
    finding = f"every gradient is {factor_words(factor, judge.sharding)}"
    if scale < factor / 2:  # it is not known, or the one-device step scales its own
        return first.common_fault("backward", finding, (), "scale")
    count = next((one for one in divisors(judge.sharding.ranks) if is_about(scale / factor, one)), None)
    start = f"The backward pass starts from {number(scale)} times the one-device step's gradient"
    if count is None:
        details = [f"{start}, and the result is divided by {number(scale / factor)}."]
        return first.common_fault("reduce", finding, details, "scale")
    reduction = "summed" if count == 1 else f"averaged over {count} ranks"
    details = [f"{start}. As the gradients are then {reduction}, that should be {count}."]
    return first.common_fault("backward", finding, details, "scale")


def gradient_fault(judge: GradientJudge, blame: ActivationBlame) -> StepFault:
    """A wrong backward pass comes first, though it may also leave parts whose sum is right."""
    firsts = list({one.name: one for one in reversed(judge.failures)}.values())[::-1]
    explained = []
    for one in firsts[:_MOST_EXPLAINED]:
        fault = _unreduced(judge, one)
        if fault is None and (found := blame.backward_fault(one.name)):
            return found
        fault = fault or _of_one_weight(judge, one)
        if fault.phase == "backward":
            return _with_others(fault, firsts, judge)
        explained.append(fault)
    return _with_others(explained[0], firsts, judge)


def _unreduced(judge: GradientJudge, first: GradientPiece) -> StepFault | None:
    """The ranks hold different parts, whose sum or mean is the right gradient."""
    everyone, key = list(pieces_of(judge.sharding, first.name, judge.ours)), first.overlap.theirs.key
    pieces = [one for one in everyone if one[1].theirs.key == key]
    if len(pieces) == 1:  # the ranks may still share some lines, as they do a replicated head's
        pieces, most = everyone, 1
    else:
        values, most = [one for *_, one in pieces if one is not None], len(pieces)
        if len(values) in (0, most) and all(same_bits(one, values[0]) for one in values):
            return None
    factor, ranks = judge.factor_of_sum(first.name), capitalised(rank_words(one.rank for one, *_ in pieces))
    count = factor and next((one for one in divisors(most) if is_about(factor, one)), None)
    if not count or len(pieces) == 1:
        return None
    verb, total = ("averaged", "mean") if count == len(pieces) else ("summed", "sum")
    is_partly = 1 < count < len(pieces)
    finding = (
        f"the gradient of {printable(first.placement.name)} is not {verb} over {'all ' * is_partly}ranks"
    )
    agrees = f"is {count} times" if is_partly else "agrees with"
    details = [f"{ranks} each hold a part, and their {total} {agrees} expected's."]
    return first.fault("reduce", finding, details, f"not_{verb}")


def _of_one_weight(judge: GradientJudge, one: GradientPiece) -> StepFault:
    placement, name, rank = one.placement, printable(one.placement.name), one.placement.rank
    error, gradient = error_words(one.score, rank), f"the gradient of {name}"
    if not placement.history.is_trained:
        return one.fault("backward", f"{name} is frozen on rank {rank}, and expected trains it", (), "frozen")
    if one.factor is not None:
        return one.fault("reduce", f"{gradient} is {factor_words(one.factor, judge.sharding)}", (), "scale")
    is_computed_rightly = judge.is_computed_rightly(placement)
    # FSDP may round all gradients for their reduction before any hook sees them.
    dtype, is_common = _rounded_to(judge, one), 2 * len(judge.failures) > len(judge.pieces) > 2
    if dtype and judge.sharding.ranks > 1 and (is_common or is_computed_rightly):
        details = [f"It has only the digits that this dtype holds. {error}"]
        return one.fault("reduce", f"{gradient} is reduced in {name_of(dtype)}", details, "precision")
    if not is_computed_rightly:
        finding = f"the backward pass gives {name} {'no' if one.is_missing else 'a wrong'} gradient"
        return one.fault("backward", finding, [error] * (not one.is_missing))
    right = "Before the reduction, the ranks' gradients add up to expected's."
    if one.is_missing:
        finding = f"{gradient} is never reduced, so rank {rank} is left with none"
        return one.fault("reduce", finding, [right], "not_reduced")
    return one.fault("reduce", f"{gradient} is wrong after it is reduced", [right, error])


def _rounded_to(judge: GradientJudge, one: GradientPiece) -> torch.dtype | None:
    """The 16-bit dtype that a wider gradient has passed through, if its digits show one."""
    if (held := judge.ours(one.placement.history)) is None or held.dtype.itemsize == 2:
        return None
    for dtype, count in product((torch.bfloat16, torch.float16), divisors(judge.sharding.ranks)):
        values = held.load().double() * count
        fits = torch.allclose(values.to(dtype).double(), values, LEAST_FLOORS[torch.float32], 0)
        if fits and one.score.error < 8 * LEAST_FLOORS[dtype]:
            return dtype
    return None


def _with_others(fault: StepFault, firsts: Sequence[GradientPiece], judge: GradientJudge) -> StepFault:
    others = [
        printable(name)
        for name in dict.fromkeys(one.placement.name for one in firsts)
        if name != fault.weight
    ]
    if not others:
        return fault
    is_all = len(firsts) == len({one.name for one in judge.pieces if one.is_informative})
    words = (
        "Every other weight's gradient fails too."
        if is_all
        else f"The gradients of {counted(len(others), 'other weight')} fail too: {some_of(others, 3)}."
    )
    return replace(fault, details=[*fault.details, words])
