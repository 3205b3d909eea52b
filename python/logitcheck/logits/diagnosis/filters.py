"""One side has been through a sampler's filter: it keeps the other's likeliest tokens, and nothing else."""

import math
from typing import Any

from torch import Tensor

from logitcheck.logits.diagnosis.evidence import Evidence
from logitcheck.logits.edges import MASKED
from logitcheck.logits.rows import TopTokens
from logitcheck.report.text import number
from logitcheck.verdict.gate import Cause

_MOST_ROWS = 0.75
_TOP_MASS = 0.9  # of the most that so many tokens could hold; rounding moves a filter's edge
_SLACK = 0.02
_MOST_LISTED_ROWS = 2048
_FEWEST_CUT_IDS = 5  # fewer may be banned ones


def sampling_filter(evidence: Evidence) -> Cause | None:
    for name, other in (("actual", "expected"), ("expected", "actual")):
        own, full = (getattr(evidence.sample, side).double().log_softmax(-1) for side in (name, other))
        if evidence.setting.is_lower_bound:
            rows = evidence.usable[:_MOST_LISTED_ROWS]
            tops, others = getattr(rows, name), getattr(rows, other)
            is_cut = (tops.target_logprob < MASKED) & (others.target_logprob > MASKED)
            cut_ids = rows.errors.gap_token[is_cut].unique() if name in evidence.setting.lists else None
            facts = _from_lists(tops, own > MASKED, full > MASKED, cut_ids)
        else:
            facts = _from_rows(own, full)
        if facts is not None:
            return Cause("filter", _message(name, other, facts), {"side": name, **facts})
    return None


def _from_rows(own: Tensor, full: Tensor) -> dict[str, Any] | None:
    kept = own > MASKED
    counts = kept.sum(-1)
    # Two sides with one filter differ by a token at its edge, in a few rows.
    if (counts < (full > MASKED).sum(-1)).double().mean() < _MOST_ROWS:
        return None
    mass, ordered = full.exp().where(kept, 0).sum(-1), full.exp().sort(descending=True).values
    best = ordered.cumsum(-1).gather(-1, counts[:, None] - 1)[:, 0]
    # Banned ids and padding are the same in every row, and need not be the least likely.
    is_fixed = len(kept) > 1 and bool((kept == kept[0]).all())
    is_top = full.where(kept, math.inf).amin(-1) >= full.where(~kept, -math.inf).amax(-1) - 1
    if is_fixed or ((mass >= _TOP_MASS * best) & is_top).double().mean() < _MOST_ROWS:
        return None
    facts: dict[str, Any] = {"kept_mass": float(mass.mean())}
    # Ties at the threshold are all kept.
    distinct = counts + 1 - (own == own.where(kept, math.inf).amin(-1, keepdim=True)).sum(-1)
    if distinct.max() <= counts.min():
        return facts | {"top_k": int(counts.min())}
    # Top-p keeps the token that crosses p, so p lies between the mass without it and the mass with it.
    last = ordered.gather(-1, counts[:, None] - 1)[:, 0]
    lower, upper = float((mass - last * (counts - distinct + 1)).quantile(0.9)), float(mass.quantile(0.1))
    if lower <= upper + _SLACK:
        return facts | {"top_p": round((lower + upper) / 2, 2)}
    ratios = last / ordered[:, 0]
    dropped = ordered.gather(-1, counts[:, None].clamp(max=ordered.shape[-1] - 1))[:, 0] / ordered[:, 0]
    if dropped.quantile(0.9) <= 1.2 * ratios.quantile(0.1):
        return facts | {"min_p": float(f"{ratios.quantile(0.1):.2g}")}
    return facts | {"most_kept": int(counts.max())}


def _from_lists(
    own: TopTokens, ranges: Tensor, full_ranges: Tensor, cut_ids: Tensor | None
) -> dict[str, Any] | None:
    """The side's list ends early, or its ranges have gaps that move. Its top tokens are the other's too.

    A bare list has no ranges, but `cut_ids`: the targets to which it gives no mass.
    """
    is_kept = (own.top_logprobs > MASKED) & (own.top_ids >= 0)
    known = is_kept & own.other_known & (own.other_logprobs > MASKED)
    is_short = ~is_kept.all(-1) & (own.top_logprobs.exp().sum(-1) > 1 - 1e-4)
    lost = full_ranges & ~ranges
    has_gaps = lost.any(-1).double().mean() >= 0.5 and not (lost == lost[0]).all()
    lifts = (own.top_logprobs - own.other_logprobs).double().where(known, math.nan)
    lift = lifts.nanmedian(-1).values  # renormalising lifts every kept token by the mass that is gone
    if cut_ids is not None:
        is_even = (lifts - lift[:, None]).abs().nanmean() < lift.nanmean() / 2
        if not (is_even and (len(cut_ids) >= _FEWEST_CUT_IDS or is_short.double().mean() >= _MOST_ROWS)):
            return None
    elif not (has_gaps or (is_short.double().mean() >= _MOST_ROWS and lost.any())):
        return None
    is_in_order = known[:, 0] & (
        own.other_logprobs[:, 0] >= own.other_logprobs.where(known, -math.inf).amax(-1) - 0.5
    )
    if is_in_order.double().mean() < _MOST_ROWS or known.sum() < _MOST_ROWS * is_kept.sum():
        return None
    listed = own.other_logprobs.double().exp().where(known, 0).sum(-1)
    mass, counts = listed.where(is_short, (-lift).exp())[is_in_order].clamp(max=1), is_kept.sum(-1)
    facts: dict[str, Any] = {"kept_mass": float(mass.mean())}
    if is_short.all() and counts.mode().values == counts.min() and counts.median() == counts.min() > 1:
        return facts | {"top_k": int(counts.min())}
    # Top-p leaves many rows just above p, where top-k leaves a long tail of masses.
    lowest, low, quartile = mass.quantile(mass.new_tensor([0.05, 0.1, 0.25])).tolist()
    if quartile - lowest < min(_SLACK, (1 - quartile) / 4):
        return facts | {"top_p": round(low, 2)}
    return facts | {"least_k": int(max(ranges.sum(-1).max(), counts.max()))}


def _message(name: str, other: str, facts: dict[str, Any]) -> str:
    settings = {
        "top_k": "top-k with k = {}",
        "top_p": "top-p with p = {}",
        "min_p": "min-p with p = {}",
        "most_kept": "several filters or a threshold, which keep at most {} tokens",
        "least_k": "top-k with a k of {} or more",
    }
    setting = next(text.format(facts[key]) for key, text in settings.items() if key in facts)
    return (
        f"{name} keeps only {other}'s likeliest tokens, with {number(100 * facts['kept_mass'])}% of its "
        f"mass, as under {setting}. Compare the logits from before the sampler."
    )
