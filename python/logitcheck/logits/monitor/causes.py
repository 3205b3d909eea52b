"""What a monitor's sums can show about why the two sides differ."""

import math

from logitcheck.logits.monitor.totals import POSITION_STEPS, SHIFTS, SIDES, Totals
from logitcheck.report.text import counted, number
from logitcheck.verdict.gate import Cause

_TOKENS_FOR_A_CAUSE, _TOKENS_FOR_A_SLOPE = 8, 64
_MOST_LEFT_BY_SHIFT = 0.2
_ONE_SIDED = 0.9
# Shares of the log-ratio's variance that a line through the logprobs explains. Each row's own normaliser
# makes up the rest, so a temperature seldom explains all.
_SLOPE, _CLEAR_SLOPE = 0.3, 0.9
# A filter's log-ratio is the log of the mass that it keeps: never far below 0, and much alike for all tokens.
_LEAST_KEPT_MASS, _MOST_SPREAD = 0.1, 2.0
_POSITION_CONTRAST = 5.0
WRONG_VALUES = ("probabilities", "positive", "fill")
SLIPPED = 0.4  # of the gap; the stretch in which a row slips stays unexplained

_UNEXPLAINED = (
    "This is neither a shift nor a one-sided bias, nor a slope between the sides. Give one batch and the "
    "trainer's model to logitcheck.check_rollout, which can tell far more."
)


def wrong_values(totals: Totals) -> list[Cause]:
    """Values that are no logprobs at all. They fail whatever the limits."""
    causes = []
    for side in SIDES:
        if count := int(totals[f"{side} probabilities"]):
            message = f"the {side} gave probabilities for {counted(count, 'token')}: take their log."
            causes.append(Cause("probabilities", message, {"side": side, "tokens": count}))
        if count := int(totals[f"{side} positive"]):
            message = (
                f"the {side} gave {counted(count, 'positive value')}: logits or losses, and not logprobs."
            )
            causes.append(Cause("positive", message, {"side": side, "tokens": count}))
        if count := int(totals[f"{side} filled"]):
            message = (
                f"the {side}'s logprobs are all zero in {counted(count, 'sequence')}, as if never written."
            )
            causes.append(Cause("fill", message, {"side": side, "sequences": count}))
    return causes


def other_tokens(totals: Totals) -> Cause:
    message = (
        f"the sides scored other ids at {counted(int(totals['other_tokens']), 'token')} of "
        f"{counted(int(totals['other_sequences']), 'sequence')}. Train on the sampled ids, and not on their "
        "text encoded again."
    )
    return Cause("tokenization", message, {"sequences": int(totals["other_sequences"])})


def slip(share: float) -> Cause:
    message = (
        f"rows slip by a token or two, each from its own point on, which explains {share:.0%} of the gap. So "
        "the sides scored other tokens, as when a completion's text is encoded again."
    )
    return Cause("tokenization", message, {"share": share})


def diagnose(totals: Totals, *, is_biased: bool) -> tuple[list[Cause], list[str]]:
    """The causes of a gap, likeliest first, and hints."""
    if shift := _shift(totals):
        return [shift], []
    if totals["tokens"] >= _TOKENS_FOR_A_SLOPE and totals["slipped gap"] > SLIPPED * totals["gap"]:
        return [slip(totals["slipped gap"] / totals["gap"])], []
    bias, (explained, slope) = _one_sided_bias(totals), _slope(totals)
    found = None if explained >= _CLEAR_SLOPE else _filter(totals, bias, is_biased)
    hints = [] if found or explained < _SLOPE else [_two_readings(explained, slope)]
    causes = [cause for cause in (found or (None if hints else _position(totals)), bias) if cause]
    return causes, hints or ([] if causes else [_UNEXPLAINED])


def trainers_filter(totals: Totals) -> Cause:
    share = totals["outside_support"] / totals["chosen"]
    message = (
        f"the trainer gives no probability to {share:.1%} of the sampled tokens, too many for rounding "
        "at the edge of a filter that both sides apply: its top-p or top-k is the narrower, or the only one."
    )
    return Cause("filter", message, {"side": "trainer", "share": share})


def _shift(totals: Totals) -> Cause | None:
    gap, enough = totals["gap"] / totals["tokens"], max(_TOKENS_FOR_A_CAUSE, totals["tokens"] / 4)
    left = {
        by: totals[f"gap {by}"] / totals[f"pairs {by}"] for by in SHIFTS if totals[f"pairs {by}"] >= enough
    }
    by = min(left, key=left.__getitem__, default=0)
    if not (by and left[by] < _MOST_LEFT_BY_SHIFT * gap):
        return None
    message = (
        f"the trainer's logprobs are {counted(abs(by), 'position')} {'late' if by > 0 else 'early'}; undoing "
        f"that takes the mean gap from {number(gap)} to {number(left[by])}. Check the labels."
    )
    return Cause("shift", message, {"shift": by, "gap_before": gap, "gap_after": left[by]})


def _one_sided_bias(totals: Totals) -> Cause | None:
    higher = "rollout" if totals["log_ratio"] < 0 else "trainer"
    agreeing, differing = (
        totals["below" if higher == "rollout" else "above"],
        totals["below"] + totals["above"],
    )
    if abs(totals["log_ratio"]) < _ONE_SIDED * totals["gap"]:
        return None
    if agreeing < max(_TOKENS_FOR_A_CAUSE, _ONE_SIDED**2 * differing):
        return None
    share = agreeing / differing
    message = f"the {higher}'s logprob is the higher one for {share:.0%} of the tokens that differ."
    return Cause("one-sided bias", message, {"side": higher, "share": share})


def _filter(totals: Totals, bias: Cause | None, is_biased: bool) -> Cause | None:
    """On the rollout's side. A filter in the trainer alone would leave some sampled tokens at -inf."""
    mean, square = totals["gap"] / totals["tokens"], totals["log_ratio^2"] / totals["tokens"]
    is_steady = bias is not None and bias.evidence["side"] == "rollout" and square <= _MOST_SPREAD * mean**2
    # Under rounding the signs are mixed, but mass is still missing.
    is_short = is_biased and totals["weight"] < totals["tokens"] and _slope(totals)[0] < _SLOPE
    if not (is_steady or is_short) or totals["max_gap"] > -math.log(_LEAST_KEPT_MASS):
        return None
    kept = totals["weight"] / totals["tokens"]
    message = (
        f"the rollout's logprobs are renormalised over about {kept:.1%} of the trainer's mass, as by "
        "top-p or top-k on that side alone."
    )
    return Cause("filter", message, {"side": "rollout", "kept_mass": kept})


def _slope(totals: Totals) -> tuple[float, float]:
    """How much of the gap a line explains, and its slope. Noise does not follow both sides with one sign."""
    if (count := totals["tokens"]) < _TOKENS_FOR_A_SLOPE:
        return 0, 1
    r, d = totals["rollout"] / count, totals["log_ratio"] / count
    var_r, var_d = totals["rollout^2"] / count - r * r, totals["log_ratio^2"] / count - d * d
    cov_rd = totals["rollout*log_ratio"] / count - r * d
    var_t, cov_td, cov_rt = var_r + 2 * cov_rd + var_d, cov_rd + var_d, var_r + cov_rd
    if not (min(var_r, var_d, var_t) > 1e-12 and cov_rd * cov_td > 0 and cov_rt > 0):
        return 0, 1
    return min(cov_rd**2 / var_r, cov_td**2 / var_t) / var_d, math.sqrt(var_t / var_r)


def _two_readings(explained: float, slope: float) -> str:
    sharper = "trainer" if slope > 1 else "rollout"
    return (
        f"The trainer's logprobs vary {slope:.3g} times as much as the rollout's, which explains "
        f"{explained:.0%} of the gap's variance. The {sharper} may be at about {min(slope, 1 / slope):.2g} "
        "times the other's temperature, or may lack a softcap. logitcheck.check_rollout tells which."
    )


def _position(totals: Totals) -> Cause | None:
    for step in reversed(POSITION_STEPS):
        early, early_gap = totals[f"tokens before {step}"], totals[f"gap before {step}"]
        late, late_gap = totals["tokens"] - early, totals["gap"] - early_gap
        if (
            min(early, late) >= _TOKENS_FOR_A_SLOPE
            and late_gap / late > _POSITION_CONTRAST * early_gap / early
        ):
            before, after = early_gap / early, late_gap / late
            message = (
                f"the mean gap is {number(before)} before position {step} and {number(after)} from there on. "
                "Look at rotary embeddings, attention windows and the cache."
            )
            return Cause("position", message, {"position": step, "gap_before": before, "gap_after": after})
    return None
