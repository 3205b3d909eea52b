"""What a comparison did not see, which makes it incomplete, and how small a difference it could show."""

import math
from collections.abc import Collection, Iterator, Mapping

import torch

from logitcheck.formats.arrays import LOGIT_DTYPES
from logitcheck.logits.diagnosis.precision import holds_only
from logitcheck.logits.edges import edge_bias
from logitcheck.logits.gates import MOST_EDGE_BIAS, ChosenLimits, error_gates
from logitcheck.logits.measure import Setting
from logitcheck.logits.noise import ENOUGH_ROWS
from logitcheck.logits.rows import Errors, Rows
from logitcheck.logits.terms import Scale, Terms, rounding_kl
from logitcheck.report.text import counted, number
from logitcheck.verdict.limits import PROFILES, STATISTICS, USELESS_FLOOR, Limits, least_precise
from logitcheck.verdict.noise import NOISE_FACTOR

SKIPS = ("baseline", "ids", "filters")
_FLAT_SHARPNESS = 0.1  # of log(V)
_ORDERED_IDS = 5  # so many do not fall into order by chance
_LIMITS_IN_WORDS = {
    "mean_kl": "a mean KL of {}",
    "max_kl": "a KL of {} in one row",
    "logprob_gap": "a gap of {} in a top token's logprob",
}


def of_any_logits(sums: Terms, vocab_size: int, top_k: int, skip: Collection[str]) -> Iterator[str]:
    """The gaps that expected's own values leave. `top_k` is how many of its top tokens went into `sums`."""
    if vocab_size < _ORDERED_IDS:
        return
    if sums.rows and sums.constant == sums.rows:
        yield (
            "Within each row all of expected's logits are equal, as if they were never written. Give the "
            "logits of a model that has weights."
        )
    if sums.probabilities == sums.rows > 0:
        yield (
            "Expected holds probabilities, which read as logits are so flat that almost anything would pass. "
            "Give both sides' logits, or the log of their probabilities."
        )
    is_telling = top_k >= _ORDERED_IDS or sums.rows >= ENOUGH_ROWS
    if is_telling and sums.ordered == sums.rows > 0 and "ids" not in skip:
        yield (
            "Every row is in falling order, as top-k values are, and without their ids swapped tokens would "
            'pass. Give the logits, fingerprints or TopLogprobs, or skip="ids" to compare only the values.'
        )


def gaps(setting: Setting, usable: Rows, sums: Terms, limits: Limits, skip: Collection[str]) -> Iterator[str]:
    if "expected" not in setting.lists:
        yield from of_any_logits(sums, setting.vocab_size or 0, usable.expected.top_ids.shape[-1], skip)
    elif _are_all_zero(usable):
        yield "Every logprob is 0 on both sides, as if never written. Give lists with a top_k of 2 or more."
    if usable.baseline is not None and len(usable.counted) and "baseline" not in skip:
        has_own_limits = any(name in limits for name in ("profile", *STATISTICS))
        if not has_own_limits and not _needs_no_baseline(setting, usable, sums):
            yield from _of_the_baseline(setting, usable, usable.baseline)
    if (edges := usable.edges) is not None and "filters" not in skip:
        if unsure := int(edges.is_unsure.sum()):
            yield (
                f"In {counted(unsure, 'row')} both sides are filtered, and their filters end beyond the "
                "tokens that are listed. So rounding at that edge cannot be told from another filter. "
                "Compare the logits from before the sampler, raise top_k above the number of tokens kept, "
                'or give skip="filters".'
            )
        elif edges.is_moved.any() and edge_bias(edges)[0] > limits.get("edge_bias", MOST_EDGE_BIAS):
            yield (
                "One side's filter keeps more tokens, in too few rows to tell another filter from rounding. "
                'Compare more rows, or the logits from before the sampler, or give skip="filters".'
            )


def _are_all_zero(usable: Rows) -> bool:
    sides = usable.expected, usable.actual
    return len(usable.counted) > 1 and not any(x.top_logprobs[x.top_ids >= 0].any() for x in sides)


def _needs_no_baseline(setting: Setting, usable: Rows, sums: Terms) -> bool:
    """Actual is within float32's noise, or is as near as rounding expected leaves it."""
    if all(gate.passed for gate in error_gates(usable.errors, PROFILES["float32"])):
        return True
    floor = 0.0 if setting.lists else rounding_kl(sums, setting.dtypes["actual"])
    return usable.errors.statistics["mean_kl"] <= NOISE_FACTOR * floor


def _of_the_baseline(setting: Setting, usable: Rows, baseline: Errors) -> Iterator[str]:
    dtypes, coarse = setting.dtypes, setting.dtypes["baseline"]
    if torch.equal(baseline.kl, usable.errors.kl):
        yield (
            "The baseline equals actual, so it would excuse any fault that the two share. Give a baseline "
            'from other code, or skip="baseline" if it is a separate run that you trust.'
        )
    is_coarser = least_precise(dtypes.values()) not in (dtypes["actual"], dtypes["expected"])
    if is_coarser and "baseline" not in setting.lists and not holds_only(usable.actual, LOGIT_DTYPES[coarse]):
        yield (
            f"The baseline is {coarse} and actual {dtypes['actual']}, so a bug as large as {coarse}'s "
            "rounding would pass. Give a baseline at actual's precision, state that precision with dtypes=, "
            'or give skip="baseline".'
        )


def smallest_fault(limits: Mapping[str, float], sums: Terms, vocab_size: int | None) -> Iterator[str]:
    """The resolution of any comparison of logits under these limits."""
    sizes = [words.format(number(limits[name])) for name, words in _LIMITS_IN_WORDS.items() if name in limits]
    if sizes:
        yield f"On {counted(int(sums.rows), 'row')}, a fault shows from {', or '.join(sizes)}."
    if "scale_error" in limits:
        scale = Scale.of(sums)
        size = limits["scale_error"] + scale.high - scale.low
        yield (
            f"A wrong temperature shows from about {number(100 * size)}%."
            if size < 1
            else "These rows are too few to show a wrong temperature that is within those limits."
        )
    sharpness = sums.sharpness / sums.rows if sums.rows else math.nan
    if 0 < sharpness < _FLAT_SHARPNESS * math.log(vocab_size or 1) and "mean_kl" in limits:
        yield (
            "Expected is nearly flat, as an untrained model is, so an error of "
            f"{number(100 * math.sqrt(limits['mean_kl'] / sharpness))}% of the logits' spread would pass."
        )


def resolution(setting: Setting, usable: Rows, sums: Terms, chosen: ChosenLimits) -> Iterator[str]:
    yield from smallest_fault(chosen.limits, sums, setting.vocab_size)
    if usable.covered_mass is not None:
        yield (
            f"The KL is a lower bound. The tokens that both sides know hold {usable.covered_mass.mean():.1%} "
            "of the mass, and a fault that moves mass among the others may not show."
        )
    if chosen.profile == "bfloat16" and any(setting.dtypes[side] == "bfloat16" for side in setting.lists):
        yield "A list is taken to come from bfloat16. Its real dtype, or a baseline, gives sharper limits."
    if chosen.excused:
        yield (
            f"Actual has {counted(len(chosen.excused), 'outlier')}, held to the limits on one row and left "
            "out of the mean, as when a mixture of experts routes a token otherwise."
        )
    if usable.edges is not None and (moved := int(usable.edges.is_moved.sum())):
        yield (
            f"In {counted(moved, 'row')} the two sides' filters end at different tokens, as near as noise "
            "puts them. Those rows were compared on the tokens that both keep."
        )


def of_a_far_baseline(usable: Rows, limits: Limits) -> list[str]:
    """The hint for a failure of the gate baseline_mean_kl."""
    floor = 0.0 if usable.baseline is None else usable.baseline.statistics["mean_kl"]
    if not floor > limits.get("baseline_mean_kl", USELESS_FLOOR):
        return []
    return [
        f"The baseline is itself far from expected (mean KL {floor:.2g}) and would excuse almost "
        "anything, so it cannot give a pass. Check that it is the same model on the same input. If it "
        "is, as with 4-bit weights, raise baseline_mean_kl."
    ]
