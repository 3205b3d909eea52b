"""The functions that users call. Each gives a float32 value for every row, the same on every rank."""

from typing import Any

from torch import Tensor

from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.logits.losses.lists import against_list
from logitcheck.ops import LogitsLike, TopK, as_logits
from logitcheck.ops.arguments import share
from logitcheck.ops.counted import CountedRows
from logitcheck.ops.pairs import divergence_of

Distribution = LogitsLike | TopLogprobs | TopK

_LEAST_BETA = 1e-12


def kl_divergence(p: Distribution, q: Distribution, *, tail: str = "bucket") -> Tensor:
    """KL(p || q) for each row, in nats, from one read of the raw logits.

    It is accurate down to 1e-12, never negative, and +inf only where q rules out a token that p does not.

    Args:
        p: Logits `[..., V]` in any form that `token_stats` takes, or a list of logprobs: a `TopLogprobs`, or
            what `topk_logprobs` returns. In a list, negative ids are padding, and no id may occur twice.
        q: The same. At most one side may be a list. The dtypes may differ, but nothing broadcasts.
        tail: What becomes of the tokens that a list lacks. With "bucket" they count as one token, whose
            probability in the list is at least 1e-7. With "renormalize" both sides leave them out.

    Returns:
        A float32 value for each row, with gradients for both sides. A row that holds NaN or +inf gives NaN.

    Raises:
        ValueError: If the sides differ in shape or device, or an option is out of range.
        TypeError: If both sides are lists.

    Examples:
        >>> teacher, student = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4]]).log()
        >>> lc.kl_divergence(teacher, student)
        tensor(0.7184)
        >>> lc.kl_divergence(lc.topk_logprobs(teacher, 2), student)
        tensor(0.6758)
    """
    return _divergence(p, q, 0.0, tail)


def js_divergence(p: Distribution, q: Distribution, beta: float = 0.5, *, tail: str = "bucket") -> Tensor:
    """The Jensen-Shannon divergence of each row, in nats.

    It is beta KL(p || m) + (1 - beta) KL(q || m), where m = beta p + (1 - beta) q.

    Args:
        p: Logits `[..., V]` in any form that `token_stats` takes, or a list of logprobs: a `TopLogprobs`, or
            what `topk_logprobs` returns. In a list, negative ids are padding, and no id may occur twice.
        q: The same. At most one side may be a list. The dtypes may differ, but nothing broadcasts.
        beta: The weight of p, from 0 to 1. The formula is 0 at both ends, so, as in TRL and Liger, 0 gives
            KL(p || q) instead, and 1 gives KL(q || p). Other values must be at least 1e-12 from both.
        tail: What becomes of the tokens that a list lacks. With "bucket" they count as one token, whose
            probability in the list is at least 1e-7. With "renormalize" both sides leave them out.

    Returns:
        A float32 value for each row, with gradients for both sides. A row that holds NaN or +inf gives NaN.

    Raises:
        ValueError: If the sides differ in shape or device, or an option is out of range.
        TypeError: If both sides are lists.

    Examples:
        >>> teacher, student = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4]]).log()
        >>> lc.js_divergence(teacher, student, beta=0.1)
        tensor(0.0625)
    """
    beta = share("beta", beta)
    if beta == 1:
        return _divergence(q, p, 0.0, tail)
    if beta != 0 and min(beta, 1 - beta) < _LEAST_BETA:
        raise ValueError(f"beta must be 0, 1, or at least {_LEAST_BETA} away from both, got {beta}")
    return _divergence(p, q, beta, tail)


def total_variation(p: Distribution, q: Distribution, *, tail: str = "bucket") -> Tensor:
    """Half the sum of abs(p - q) for each row: how often the two sides must draw different tokens.

    Args:
        p: Logits `[..., V]` in any form that `token_stats` takes, or a list of logprobs: a `TopLogprobs`, or
            what `topk_logprobs` returns. In a list, negative ids are padding, and no id may occur twice.
        q: The same. At most one side may be a list. The dtypes may differ, but nothing broadcasts.
        tail: What becomes of the tokens that a list lacks. With "bucket" they count as one token, whose
            probability in the list is at least 1e-7. With "renormalize" both sides leave them out.

    Returns:
        A float32 value for each row, with gradients for both sides. A row that holds NaN or +inf gives NaN.

    Raises:
        ValueError: If the sides differ in shape or device, or an option is out of range.
        TypeError: If both sides are lists.

    Examples:
        >>> lc.total_variation(torch.tensor([0.5, 0.5]).log(), torch.tensor([0.2, 0.8]).log())
        tensor(0.3000)
    """
    return _divergence(p, q, None, tail)


def _divergence(p: Any, q: Any, beta: float | None, tail: str) -> Tensor:
    """KL for a beta of 0, total variation for None, and otherwise Jensen-Shannon."""
    if tail != "bucket" and tail != "renormalize":
        raise ValueError(f"tail must be 'bucket' or 'renormalize', got {tail!r}")
    p_is_list, q_is_list = isinstance(p, (TopLogprobs, TopK)), isinstance(q, (TopLogprobs, TopK))
    if p_is_list and q_is_list:
        raise TypeError("one side must be logits; compare() gives a bound for two lists of logprobs")
    if p_is_list or q_is_list:
        given, logits = (p, q) if p_is_list else (q, p)
        return against_list(as_logits(logits), given, beta, p_is_list, tail == "bucket")
    p, q = as_logits(p), as_logits(q)
    if p.mask is None and q.mask is None:
        return divergence_of(p, q, beta)
    rows = CountedRows(p, q)
    return rows.spread(divergence_of(rows.of(p), rows.of(q), beta))
