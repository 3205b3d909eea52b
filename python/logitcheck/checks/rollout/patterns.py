"""What the places of a side's errors show, where no experiment has removed them."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from logitcheck.checks.rollout.hypotheses import Hypothesis, SideErrors
from logitcheck.logits.monitor.causes import SLIPPED, slip
from logitcheck.logits.monitor.totals import slipped_gaps
from logitcheck.report.text import counted, number
from logitcheck.verdict.gate import Cause
from logitcheck.verdict.noise import rms

_FEWEST_FIRSTS, _FEWEST_BEFORE = 4, 16  # tokens; each sequence has one first
_JUST_AFTER, _CONTRAST = 12, 5.0
_FEWEST_FOR_A_SLIP = 64


def fill_hypotheses(side: SideErrors) -> Iterator[Hypothesis]:
    """Some tokens' logprobs were never written."""
    clean, is_zero = side.expected, side.logprobs == 0
    if count := int((is_zero & (side.errors.abs() > side.clean.floors.width)).sum()):
        zeros, is_kept = torch.zeros_like(clean.logprob), torch.ones_like(is_zero)
        filled = clean._replace(logprob=zeros, low=zeros, high=zeros, may_keep=is_kept)
        message = (
            f"the {side.title} gives 0 for {counted(count, 'token')}, as for a tool's output or an "
            "appended EOS. Leave those out of the mask."
        )
        yield Hypothesis([Cause("fill", message, {"tokens": count})], filled.where(is_zero, clean))


def slipped(side: SideErrors) -> Cause | None:
    sample = side.clean.sample
    parts = [sample.tokens_of([sequence]) for sequence in side.wrong_sequences]
    if sum(map(len, parts)) < _FEWEST_FOR_A_SLIP:
        return None
    is_live = side.logprobs.isfinite() & side.expected.logprob.isfinite()
    ours, theirs, live = (
        pad_sequence([values.where(is_live, 0)[own] for own in parts], batch_first=True)
        for values in (side.logprobs, side.expected.logprob, is_live.double())
    )
    share = float(slipped_gaps(ours, theirs, live > 0).sum() / (ours - theirs).abs().sum())
    return slip(share) if share > SLIPPED else None


def onset(side: SideErrors) -> Cause | None:
    """A position before which all sequences are at the floor, and right after which most are not."""
    sample = side.clean.sample
    decoded = sample.places - torch.tensor([one.first for one in sample.rollouts])[sample.sequences]
    is_off = side.errors.abs() > 2 * side.clean.floors.factor * side.measured.floor.typical
    found = []
    for is_absolute, places in ((True, sample.places), (False, decoded)):
        starts = [1] * (not is_absolute) + places[is_off].unique()[:_JUST_AFTER].tolist()
        contrasts = ((_contrast(side, places, start), is_absolute, start) for start in starts)
        found += list(islice((one for one in contrasts if one[0] > _CONTRAST), 1))
    if not found:
        return None
    contrast, is_absolute, start = max(found)
    if not is_absolute and start == 1:
        where, advice = "the first decoded token", "the cache and the position ids of decoding"
    elif is_absolute:
        where, advice = f"position {start - 1}", "attention windows, chunked prefill and the length limit"
    else:
        where, advice = (
            f"token {start} of each completion",
            "the cache, and weights that change during a rollout",
        )
    message = (
        f"the {side.title} is right up to {where}, and {number(contrast)} times as far off from there "
        f"on. Look at {advice}."
    )
    return Cause("position", message, {"position": start - is_absolute, "is_absolute": is_absolute})


def _contrast(side: SideErrors, places: Tensor, start: int) -> float:
    """Of the errors just after `start` and just before it. It is 0 unless all before are at the floor."""
    sample, floors, floor = side.clean.sample, side.clean.floors, side.measured.floor
    sizes, before = side.errors.abs().clamp(max=1e3), places < start
    after = ~before & (places < start + _JUST_AFTER)
    last, reached = before & (places >= start - _JUST_AFTER), sample.sequences[after].unique()
    if last.sum() < (_FEWEST_FIRSTS if start == 1 else _FEWEST_BEFORE) or len(reached) < 2:
        return 0
    quiet = max(rms(sizes[last].numpy()), floor.least)
    loud = torch.tensor([rms(sizes[after & (sample.sequences == one)].numpy()) for one in reached])
    is_quiet = floors.ratio(side.errors[before], sample.tokens[before], floor) <= floors.factor
    is_quiet &= quiet < max(2 * floor.typical, float(loud.median()) / _CONTRAST**2)
    is_lasting = (
        after.sum() >= _FEWEST_FIRSTS * len(reached) and (sizes[~before] > quiet).double().mean() > 2 / 3
    )
    is_common = (loud > floors.factor * quiet).double().mean() >= 0.75
    return float(loud.median()) / quiet if is_quiet and is_common and is_lasting else 0


def unproven_hints(side: SideErrors, has_previous: bool) -> Iterator[str]:
    """Where to look next, for an error that has no proven cause."""
    clean, model = side.clean, side.clean.scorer.model
    is_padded = [one.is_padded for one in clean.sample.rollouts]
    is_wrong = [at in side.wrong_sequences for at in range(len(is_padded))]
    if 1 < sum(is_padded) < len(is_padded) - 1 and is_wrong == is_padded:
        yield "Only padded rows are wrong. Look at the attention mask and the position ids."
    if (
        side.measured.floor.dtype == torch.float32
        and clean.floors.ratio(side.errors, clean.sample.tokens, clean.floors.coarse) <= clean.floors.factor
    ):
        yield (
            f"The error is no larger than bfloat16's. If the {side.title} computes in that, give "
            "precision='bfloat16'."
        )
    if side.role == "trainer":
        if any(
            "drop" in name and isinstance(value, float) and value > 0
            for name, value in clean.scorer.runner.facts.settings.items()
        ):
            yield "The model's config has dropout, which the trainer may have left on."
        yield (
            "The trainer does not compute what its model does on one sequence. logitcheck.check_step finds "
            "where."
        )
        return
    if any(
        one.is_floating_point() and one.itemsize == 2 for name, one in model.named_buffers() if "freq" in name
    ):
        yield (
            "The model's rotary frequencies were cast to 16 bits with its weights, so the model itself may "
            "be at fault."
        )
    if not has_previous:
        yield (
            "To test for stale weights, give the earlier ones as previous=, or use logitcheck.check_weights."
        )
    yield (
        "The check scores with the trainer's own model code. If the engine computes another function, "
        "logitcheck.check_model names the module."
    )
