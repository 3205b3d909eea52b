"""The sums that a monitor keeps, and the metrics that follow from them. Nothing here waits for a device."""

import math
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

Totals = Mapping[str, float]

SIDES = ("trainer", "rollout")
SHIFTS = (-2, -1, 1, 2)
POSITION_STEPS = (4, 16, 64, 256, 1024, 4096)  # the gap is also summed before each of these

SENTINEL = -9000.0  # servers write -9999 for "unknown", which is -9984 in bfloat16
MASKED = -1e30  # finfo.min and -inf
_NO_LOGPROB = 2.0  # rounding may lift a logprob above 0, but never this far
_WHOLE_SEQUENCE = 4  # the fewest tokens from which a sequence's values say what they are
# By its length, the share of a stretch's gap that a shift may leave. Chance leaves less of a shorter one.
_STRETCHES = {8: 0.3, 16: 0.55}
_CERTAIN = -0.05  # a mean logprob that a greedy sampler might round to 0


def batch_totals(
    trainer: Tensor, rollout: Tensor, mask: Tensor, is_other_id: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor], Tensor]:
    """One batch's sums and maxima, and each sequence's mean gap. Only a `live` token adds to the means."""
    trainer, rollout, mask, is_other_id = (
        torch.atleast_2d(one).flatten(0, -2) for one in (trainer, rollout, mask, is_other_id)
    )
    trainer, rollout, chosen = trainer.double(), rollout.double(), mask != 0
    # The rollout drew the token, so only the trainer's filter can have left it out.
    outside = chosen & (trainer <= MASKED) & rollout.isfinite() & (rollout > SENTINEL)
    finite = chosen & trainer.isfinite() & rollout.isfinite() & ~outside
    live = finite & (torch.minimum(trainer, rollout) > SENTINEL)
    trainer, rollout = trainer.where(live, 0), rollout.where(live, 0)
    log_ratio = trainer - rollout
    gap, k3, prob_gap = log_ratio.abs(), _k3(log_ratio), (trainer.exp() - rollout.exp()).abs()
    lengths = live.sum(-1, keepdim=True)
    share = lengths.clamp(min=1).double().reciprocal()
    terms = {
        "chosen": chosen,
        "tokens": live,
        "sequences": lengths > 0,
        "outside_support": outside,
        "sentinels": finite & ~live,
        "non_finite": chosen & ~finite & ~outside,
        "stray_mask": chosen & (mask != 1),
        "other_tokens": chosen & is_other_id,
        "other_sequences": (chosen & is_other_id).any(-1),
        "log_ratio": log_ratio,
        "gap": gap,
        "prob_gap": prob_gap,
        "k3": k3,
        "reverse_k3": _k3(-log_ratio),
        "excess_error": gap.expm1(),
        "excess_square": (2 * log_ratio).expm1(),
        "weight": log_ratio.exp() * live,
        "square_weight": (2 * log_ratio).exp() * live,
        "sequence_log_ratio": log_ratio * share,
        "sequence_gap": gap * share,
        "sequence_k3": k3 * share,
        "above": log_ratio > 0,
        "below": log_ratio < 0,
        "rollout": rollout,
        "rollout^2": rollout.square(),
        "log_ratio^2": log_ratio.square(),
        "rollout*log_ratio": rollout * log_ratio,
    }
    terms |= _kinds_of_value("trainer", trainer, rollout, lengths)
    terms |= _kinds_of_value("rollout", rollout, trainer, lengths)
    for by in SHIFTS:
        mine, theirs = slice(abs(by), None), slice(None, -abs(by))
        if by < 0:
            mine, theirs = theirs, mine
        both = live[:, mine] & live[:, theirs]
        terms[f"pairs {by}"] = both
        terms[f"gap {by}"] = (trainer[:, mine] - rollout[:, theirs]).abs() * both
    terms["slipped gap"] = slipped_gaps(trainer, rollout, live)
    for step in POSITION_STEPS:
        terms[f"tokens before {step}"], terms[f"gap before {step}"] = live[:, :step], gap[:, :step]
    sums = {name: term.sum(dtype=torch.float64) for name, term in terms.items()}
    return sums, {"max_gap": gap.amax(), "max_prob_gap": prob_gap.amax()}, (gap * share).sum(-1)


def slipped_gaps(trainer: Tensor, rollout: Tensor, live: Tensor) -> Tensor:
    """The gaps in each short stretch that agrees once it is moved by a token or two, and 0 elsewhere."""

    def summed(values: Tensor, size: int) -> Tensor:
        return pad(values, (0, -values.shape[-1] % size)).unflatten(-1, (-1, size)).sum(-1)

    reach, length, gaps = max(SHIFTS), live.shape[-1], (trainer - rollout).abs() * live
    moved, is_moved = (pad(one, (reach, reach)).unfold(-1, length, 1) for one in (rollout, live))
    both = is_moved & live[:, None]
    terms = torch.stack([(trainer[:, None] - moved).abs() * both, gaps[:, None] * both, both.to(gaps.dtype)])
    has_slipped = torch.zeros_like(live)
    for size, most_left in _STRETCHES.items():
        left, unmoved, count = summed(terms, size)
        is_better = ((left < most_left * unmoved) & (count > size // 2)).any(1)
        has_slipped = has_slipped | is_better.repeat_interleave(size, -1)[:, :length]
    return gaps * has_slipped


@cache
def no_totals() -> Totals:
    """The totals of no tokens, in the order in which they are kept."""
    nothing = torch.zeros(1, device="cpu")
    sums, maxima, _ = batch_totals(nothing, nothing, nothing, nothing.bool())
    return dict.fromkeys([*sums, *maxima], 0.0)


def metrics_of(totals: Totals) -> dict[str, float]:
    def mean(name: str, over: str = "tokens") -> float:
        return totals[name] / totals[over] if totals[over] else math.nan

    return {
        "token_count": totals["tokens"],
        "sequence_count": totals["sequences"],
        "non_finite_count": totals["non_finite"],
        "outside_support_count": totals["outside_support"],
        "outside_support_share": mean("outside_support", "chosen"),
        "sentinel_count": totals["sentinels"],
        "sentinel_share": mean("sentinels", "chosen"),
        "kl": -mean("log_ratio"),
        "k3_kl": mean("k3"),
        "weight_bias": mean("weight") - 1,
        "chi2_token": mean("excess_square"),
        "rollout_probs_diff_mean": mean("prob_gap"),
        "rollout_probs_diff_max": totals["max_prob_gap"] if totals["tokens"] else math.nan,
        "rollout_is_eff_sample_size": mean("weight") * mean("weight", "square_weight"),
        "token_mult_prob_error": 1 + mean("excess_error"),
        "gen_kl_error": mean("k3"),
        "policy_kl_error": mean("reverse_k3"),
        "logprob_abs_diff_mean": mean("gap"),
        "logprob_abs_diff_max": totals["max_gap"] if totals["tokens"] else math.nan,
        "train_rollout_logprob_abs_diff": mean("sequence_gap", "sequences"),
        "sequence_kl": -mean("sequence_log_ratio", "sequences"),
        "sequence_k3_kl": mean("sequence_k3", "sequences"),
    }


def _kinds_of_value(side: str, own: Tensor, other: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    """Counts of what cannot be logprobs: positive values, and sequences that hold only zeros."""
    lowest, highest = own.aminmax(dim=-1, keepdim=True)
    is_unsigned = (lengths >= _WHOLE_SEQUENCE) & (lowest >= 0)
    is_filled = is_unsigned & (highest == 0) & (other.sum(-1, keepdim=True) < _CERTAIN * lengths)
    return {
        f"{side} probabilities": (is_unsigned & (highest > 0) & (highest <= 1)) * lengths,
        f"{side} positive": torch.where(is_unsigned & (highest > 1), own > 0, own > _NO_LOGPROB),
        f"{side} filled": is_filled,
    }


def _k3(log_ratio: Tensor) -> Tensor:
    return (log_ratio.expm1() - log_ratio).clamp(min=0)
