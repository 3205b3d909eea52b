"""What the top tokens show of a pair of rows without a baseline: rounding, a temperature, and flatness.

`row_terms` never waits for the device, and its terms add up over rows, so a running comparison has them too.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitcheck.formats.arrays import LOGIT_DTYPES
from logitcheck.logits.rows import TopTokens
from logitcheck.ops.comparing import NO_MASS

_LEAST_TAIL = 0.01  # the mean of a smaller rest has too few digits
ENTROPY_ACCURACY = 1e-5
_LOGSUMEXP_ROUNDING = 2e-6
_CHUNK_ROWS = 2**14
_STANDARD_ERRORS, _FEWEST_ROWS = 4.0, 4


class Terms(NamedTuple):
    """For each row, or summed over rows. x and y are expected's and actual's centred logits."""

    rows: Any
    rounding: Any  # the KL that rounding to one significant bit would give
    sharpness: Any  # expected's KL from uniform
    constant: Any  # all of expected's logits are equal
    ordered: Any  # expected's logits fall from id to id
    probabilities: Any  # expected's logits look like the output of a softmax
    fitted: Any  # the row has two values to fit a line to
    xx: Any
    xd: Any  # d is y - x
    dd: Any
    xx_xx: Any
    xx_xd: Any
    xd_xd: Any


def row_terms(p: Any, known: Tensor | None, kl: Tensor | None, vocab_size: int | None) -> Tensor:
    """`[terms, rows]`. `p` has expected's top tokens with both sides' logprobs, of which some are `known`.

    `kl` is given where it is exact.
    """
    x, y = p.top_logprobs.clamp(min=NO_MASS), p.other_logprobs.clamp(min=NO_MASS)
    mass = x.exp()
    tail = (1 - mass.sum(-1)).clamp(min=0)
    # The entropy gives the mean logprob of all other tokens, under actual too given the KL: one more point.
    x_tail = ((-p.entropy - (mass * x).sum(-1)) / tail).where(tail > _LEAST_TAIL, x[:, -1])
    y_tail = torch.full_like(x_tail, NO_MASS)
    if kl is not None:
        y_tail = ((-p.entropy - kl - (mass * y).sum(-1)) / tail).where(tail > _LEAST_TAIL, NO_MASS)
    y = y if known is None else y.where(known, NO_MASS)
    x, y = torch.cat([x, x_tail[:, None]], -1), torch.cat([y, y_tail[:, None]], -1)

    # Independent errors of variance s^2 / 12 give KL = sum p (1 - p) s^2 / 24.
    steps = (x + p.logsumexp[:, None]).abs().log2().floor().mul(2).exp2()
    rounding = (torch.cat([mass * (1 - mass), tail[:, None]], -1) * steps).nansum(-1) / 24

    is_point = torch.minimum(x, y) > NO_MASS
    count = is_point.sum(-1, keepdim=True)
    both = torch.stack([x, y - x]).where(is_point, 0)
    centred, change = (both - both.sum(-1, keepdim=True) / count).where(is_point, 0)
    xx, xd, dd = torch.stack([centred * centred, centred * change, change * change]).sum(-1)

    uniform = math.log(vocab_size or math.inf)
    is_constant = x[:, 0] < ENTROPY_ACCURACY - uniform
    in_order = (p.top_ids == torch.arange(p.top_ids.shape[-1], device=x.device)).all(-1) & ~is_constant
    are_probabilities = _are_probabilities(x[:, 0], p.logsumexp, vocab_size or math.inf) & ~is_constant
    facts = (
        torch.ones_like(xx),
        rounding,
        uniform - p.entropy,
        is_constant,
        in_order,
        are_probabilities,
        xx > 0,
    )
    return torch.stack(Terms(*facts, xx, xd, dd, xx * xx, xx * xd, xd * xd))


def _are_probabilities(top_logprob: Tensor, logsumexp: Tensor, vocab_size: float) -> Tensor:
    """The exponentials of V probabilities add up to between V + 1 and V + e - 1."""
    least, most = (math.log(vocab_size + excess) for excess in (0.9, 1.8))
    is_in_range = (logsumexp > least - _LOGSUMEXP_ROUNDING) & (logsumexp < most + _LOGSUMEXP_ROUNDING)
    return is_in_range & (top_logprob + logsumexp < 1 + ENTROPY_ACCURACY)


def summed_terms(expected: TopTokens, kl: Tensor | None, vocab_size: int | None) -> Terms:
    total = torch.zeros(len(Terms._fields), dtype=torch.float64)
    for start in range(0, len(expected.entropy), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        p = expected[rows]
        terms = row_terms(p, p.other_known, None if kl is None else kl[rows], vocab_size)
        total += terms.sum(-1, dtype=torch.float64)
    return Terms(*total.tolist())


class Scale(NamedTuple):
    """Actual's logits are between `low` and `high` times expected's."""

    low: float
    high: float

    @classmethod
    def of(cls, sums: Terms) -> "Scale":
        """Noise flattens a fitted line, so the true one lies between those fitted to either side."""
        if sums.fitted < _FEWEST_ROWS or not sums.xx + sums.xd > 0:
            return cls(-math.inf, math.inf)
        excess = sums.xd / sums.xx
        reverse = (sums.xx + 2 * sums.xd + sums.dd) / (sums.xx + sums.xd)
        # The values of one row are not independent, so the standard error goes by rows.
        scatter = max(sums.xd_xd - 2 * excess * sums.xx_xd + excess**2 * sums.xx_xx, 0)
        margin = _STANDARD_ERRORS * (1 + 2 * _FEWEST_ROWS / (sums.fitted - 1)) * math.sqrt(scatter) / sums.xx
        return cls(1 + excess - margin, reverse + margin)

    @property
    def least_error(self) -> float:
        return max(self.low - 1, 1 - self.high, 0.0)


def rounding_kl(sums: Terms, dtype: str) -> float:
    """The mean KL between expected and its own rounding to `dtype`."""
    return sums.rounding / sums.rows * torch.finfo(LOGIT_DTYPES[dtype]).eps ** 2
