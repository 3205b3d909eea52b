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

_UNEXPLAINED = (
    "This is neither a shift nor a one-sided bias, nor a slope between the sides. Compare their logits on "
    "one batch with logitcheck.compare, which can tell far more."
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


def diagnose(totals: Totals) -> tuple[list[Cause], list[str]]:
    """The causes of a gap, likeliest first, and hints."""
    if shift := _shift(totals):
        return [shift], []
    bias, scale = _one_sided_bias(totals), _scale(totals)
    is_clear = scale is not None and scale.evidence["explained"] >= _CLEAR_SLOPE
    found = (None if is_clear else _filter(totals, bias)) or scale or _position(totals)
    causes = [cause for cause in (found, bias) if cause]
    return causes, [] if causes else [_UNEXPLAINED]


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


def _filter(totals: Totals, bias: Cause | None) -> Cause | None:
    """On the rollout's side. A filter in the trainer alone would leave some sampled tokens at -inf."""
    mean, square = totals["gap"] / totals["tokens"], totals["log_ratio^2"] / totals["tokens"]
    if bias is None or bias.evidence["side"] != "rollout":
        return None
    if totals["max_gap"] > -math.log(_LEAST_KEPT_MASS) or square > _MOST_SPREAD * mean**2:
        return None
    kept = totals["weight"] / totals["tokens"]
    message = (
        f"the rollout's logprobs are renormalised over about {kept:.0%} of the trainer's mass, as by "
        "top-p or top-k on that side alone."
    )
    return Cause("filter", message, {"side": "rollout", "kept_mass": kept})


def _scale(totals: Totals) -> Cause | None:
    """The log-ratio d follows both logprobs, r and t = r + d, with one sign, which noise does not."""
    if (count := totals["tokens"]) < _TOKENS_FOR_A_SLOPE:
        return None
    r, d = totals["rollout"] / count, totals["log_ratio"] / count
    var_r, var_d = totals["rollout^2"] / count - r * r, totals["log_ratio^2"] / count - d * d
    cov_rd = totals["rollout*log_ratio"] / count - r * d
    var_t, cov_td, cov_rt = var_r + 2 * cov_rd + var_d, cov_rd + var_d, var_r + cov_rd
    if not (min(var_r, var_d, var_t) > 1e-12 and cov_rd * cov_td > 0 and cov_rt > 0):
        return None
    explained = min(cov_rd**2 / var_r, cov_td**2 / var_t) / var_d
    if explained < _SLOPE:
        return None
    slope = math.sqrt(var_t / var_r)
    message = (
        f"the trainer's logprobs vary {slope:.3g} times as much as the rollout's, which explains "
        f"{explained:.0%} of the gap's variance: the {'trainer' if slope > 1 else 'rollout'} is at about "
        f"{min(slope, 1 / slope):.2g} times the other's temperature."
    )
    return Cause("scale", message, {"slope": slope, "explained": explained})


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
