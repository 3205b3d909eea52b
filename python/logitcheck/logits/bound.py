"""A lower bound on KL(p || q) from top tokens and the mass in ranges of ids.

KL is the sum over ids of f(p, q) = p log(p / q) - p + q. No term is negative, and merging ids never raises
the sum, so whatever is known about a set of ids bounds that set's share from below.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.formats.side import Sketch, look_up

# The error of a stored logprob is at most _ATOL + _RTOL * |logprob|; docs/numerics.md promises that.
_ATOL, _RTOL = 1e-5, 1e-6
_LOWEST_LOG = -700.0  # exp() of it is still a normal float64
_LARGEST_RATIO = 30.0
_GUESSES = 3
_SMALL_REST = 0.01


class _Rest(NamedTuple):
    """A mass that lies between `least` and `most`, but for the `slack` of float32."""

    least: Tensor
    most: Tensor
    slack: Tensor

    def extreme(self, is_high: Tensor) -> Tensor:
        return torch.where(is_high, self.most + self.slack, (self.least - self.slack).clamp(min=0))


class Bound(NamedTuple):
    kl: Tensor
    covered_mass: Tensor
    q_at_p_top: Tensor  # unknown values are replaced by the nearest to p's that they could be
    p_at_q_top: Tensor
    known: tuple[Tensor, Tensor]  # which of those two are not replaced


def kl_lower_bound(p: Sketch, q: Sketch, edges: Tensor) -> Bound:
    k, ids = p.top_ids.shape[-1], torch.cat([p.top_ids, q.top_ids], -1)
    ranges = torch.bucketize(ids.clamp(min=0), edges, right=True) - 1
    repeated = ~look_up(q.top_ids, p.top_ids, torch.zeros_like(p.top_logprobs)).isnan()
    distinct = torch.cat([torch.ones_like(p.top_ids, dtype=torch.bool), ~repeated], -1) & (ids >= 0)
    log_p = torch.cat([p.top_logprobs, _known_at(p, q)], -1).double()
    log_q = torch.cat([_known_at(q, p), q.top_logprobs], -1).double()
    known = ~log_p.isnan() & ~log_q.isnan() & (ids >= 0)
    shared = distinct & known

    def per_range(values: Tensor, chosen: Tensor) -> Tensor:
        sums = torch.zeros_like(p.range_logprobs, dtype=torch.float64)
        return sums.scatter_add_(-1, ranges, values.where(chosen, 0))

    def remainder(side: Sketch, logprobs: Tensor) -> tuple[_Rest, Tensor]:
        """The mass in each range beside the shared ids, and the most that an unlisted id can have."""
        log_total = side.range_logprobs.double()
        total = log_total.clamp(min=_LOWEST_LOG).exp().where(log_total > -math.inf, 0)
        slack = total * (_ATOL - _RTOL * log_total.clamp(min=_LOWEST_LOG))
        error = 0 if side.mass_error is None else side.mass_error[:, None]
        unseen = (total - per_range(logprobs.exp(), distinct & ~logprobs.isnan())).clamp(min=0)
        ceiling = torch.minimum(
            (unseen + slack + error).log().gather(-1, ranges), side.ceiling[:, None].double()
        )
        rest = (total - per_range(logprobs.exp(), shared)).clamp(min=0)
        # What is left of a much larger mass has few digits of its own.
        error = error + slack.where(rest < _SMALL_REST * total, 0)
        return _Rest((rest - error).clamp(min=0), rest + error, slack), ceiling

    (p_rest, p_ceiling), (q_rest, q_ceiling) = remainder(p, log_p), remainder(q, log_q)
    only_p, only_q = distinct & log_q.isnan(), distinct & log_p.isnan()
    most_p, most_q = log_p.where(~log_p.isnan(), p_ceiling), log_q.where(~log_q.isnan(), q_ceiling)

    def tightened(ratio: Tensor) -> tuple[Tensor, Tensor]:
        """A bound on each range's remainder, true for any guess at its log(p / q), and a better guess.

        f(p, q) is the largest value of p t - q (e^t - 1). All ids take the guess for t, except those whose
        ceiling on the other side keeps them from that ratio: they add what their own ratio gains.
        """
        scaled_q = most_q + ratio.gather(-1, ranges)
        is_held = (only_p & (most_p > scaled_q)) | (only_q & (most_p < scaled_q))
        at_guess = p_rest.extreme(ratio < 0) * ratio - q_rest.extreme(ratio > 0) * ratio.expm1()
        p_free, q_free = (
            (rest.most + rest.slack - per_range(most.exp(), is_held)).clamp(min=math.exp(_LOWEST_LOG))
            for rest, most in ((p_rest, most_p), (q_rest, most_q))
        )
        better = (p_free / q_free).log().clamp(-_LARGEST_RATIO, _LARGEST_RATIO)
        return at_guess + per_range(_divergence(most_p, scaled_q), is_held), better

    rest = _merged(p_rest, q_rest)
    ratio = torch.zeros_like(rest)
    for _ in range(_GUESSES):
        found, ratio = tightened(ratio)
        rest = torch.maximum(rest, found)

    log_p = log_p.where(~log_p.isnan(), torch.minimum(log_q, p_ceiling))
    log_q = log_q.where(~log_q.isnan(), torch.minimum(log_p, q_ceiling))
    terms = _divergence(log_p, log_q)
    return Bound(
        kl=(terms.where(shared, 0).sum(-1) + rest.sum(-1)).float(),
        covered_mass=log_p.exp().where(shared, 0).sum(-1).clamp(max=1).float(),
        q_at_p_top=log_q[:, :k].float(),
        p_at_q_top=log_p[:, k:].float(),
        known=(known[:, :k], known[:, k:]),
    )


def kl_from_entropy(p_entropy: Tensor, q_entropy: Tensor, vocab_size: int) -> Tensor:
    """The least KL that can change the entropy this much. It sees damage that stays inside a range.

    The variance of log p is at most n below, for any distribution, which limits how fast entropy can move.
    """
    n = math.log(max(vocab_size - 1, 1)) ** 2 / 4 + 1
    change = torch.nn.functional.softshrink(p_entropy.double() - q_entropy.double(), 5 * _ATOL) / n
    return (n * (change.expm1() - change)).float()


def top_token_kl(p_ids: Tensor, p_logprobs: Tensor, q_ids: Tensor, q_logprobs: Tensor) -> Tensor:
    """The bound from top tokens alone, for trying out other pairings of rows or ids."""
    whole = p_logprobs.new_zeros(len(p_ids), 1)
    p, q = (
        Sketch(ids.long(), logprobs, logprobs[:, -1].where((ids >= 0).all(-1), 0), whole, whole[:, 0])
        for ids, logprobs in ((p_ids, p_logprobs), (q_ids, q_logprobs))
    )
    return kl_lower_bound(p, q, torch.tensor([0, torch.iinfo(torch.int64).max])).kl


def _merged(p: _Rest, q: _Rest) -> Tensor:
    """The remainders as one id each, moved towards each other as far as they could be."""
    p_near = q.most.clamp(p.least, p.most)
    p_near, q_near = p_near.maximum(p.slack), p_near.clamp(q.least, q.most).maximum(q.slack)
    # A remainder is a difference of rounded numbers, so a gap within their error is no evidence.
    is_apart = (p_near - q_near).abs() > p.slack + q.slack + 2 * math.exp(_LOWEST_LOG)
    return _divergence(p_near.log(), q_near.log()).where(is_apart, 0)


def _known_at(side: Sketch, other: Sketch) -> Tensor:
    """The side's logprobs at the other's top ids; NaN where unknown."""
    return look_up(other.top_ids, side.top_ids, side.top_logprobs) if side.probed is None else side.probed


def _divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """f(p, q), without cancellation where the two are close."""
    p, q, change = log_p.exp(), log_q.exp(), log_q - log_p
    terms = torch.where(change.abs() < 1, p * (change.expm1() - change), q - p - p * change)
    return terms.where(p > 0, q).clamp(min=0)
