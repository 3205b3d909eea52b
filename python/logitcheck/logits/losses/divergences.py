"""The functions that users call. Each gives a float32 value for every row, the same on every rank."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from logitcheck import ops
from logitcheck.formats.top_logprobs import TopLogprobs
from logitcheck.logits.losses.lists import List, against_list
from logitcheck.logits.losses.terms import js_terms, kl_terms, total_variation_terms
from logitcheck.ops import LogitsLike, TopK, as_logits
from logitcheck.ops.arguments import share
from logitcheck.ops.counted import CountedRows
from logitcheck.ops.functional import differentiable_pair, kl_of
from logitcheck.ops.pairs import divergence_of

Side = LogitsLike | List

_LEAST_BETA = 1e-12


def kl_divergence(p: Side, q: Side, *, tail: str = "bucket") -> Tensor:
    """KL(p || q) for each row, in nats, from raw logits. Accurate down to 1e-12, and never negative.

    Either side may be a list of logprobs: a `TopLogprobs`, or what `topk_logprobs` returns. With
    `tail="bucket"` the unlisted tokens count as one, and with `"renormalize"` both sides leave them out.

    >>> teacher, student = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4]]).log()
    >>> lc.kl_divergence(teacher, student)
    tensor(0.7184)
    >>> lc.kl_divergence(lc.topk_logprobs(teacher, 2), student)
    tensor(0.6758)
    """
    return _divergence(p, q, tail, kl_of, kl_terms)


def js_divergence(p: Side, q: Side, beta: float = 0.5, *, tail: str = "bucket") -> Tensor:
    """beta KL(p || m) + (1 - beta) KL(q || m), where m = beta p + (1 - beta) q. The sides are as for KL.

    That formula is 0 at both ends. As in TRL and Liger, a beta of 0 gives KL(p || q), and 1 gives KL(q || p).

    >>> teacher, student = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4]]).log()
    >>> lc.js_divergence(teacher, student, beta=0.1)
    tensor(0.0625)
    """
    beta = share("beta", beta)
    if beta == 0 or beta == 1:
        return kl_divergence(q, p, tail=tail) if beta else kl_divergence(p, q, tail=tail)
    if min(beta, 1 - beta) < _LEAST_BETA:
        raise ValueError(f"beta must be 0, 1, or at least {_LEAST_BETA} away from both, got {beta}")
    return _divergence(p, q, tail, partial(_fused, beta=beta), partial(js_terms, beta=beta))


def total_variation(p: Side, q: Side, *, tail: str = "bucket") -> Tensor:
    """Half the sum of abs(p - q): how often the two must draw different tokens. The sides are as for KL.

    >>> lc.total_variation(torch.tensor([0.5, 0.5]).log(), torch.tensor([0.2, 0.8]).log())
    tensor(0.3000)
    """
    return _divergence(p, q, tail, partial(_fused, beta=None), total_variation_terms)


def _divergence(
    p: Any, q: Any, tail: str, of_logits: Callable[..., Tensor], terms: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    if tail != "bucket" and tail != "renormalize":
        raise ValueError(f"tail must be 'bucket' or 'renormalize', got {tail!r}")
    if isinstance(p, (TopLogprobs, TopK)):
        if isinstance(q, (TopLogprobs, TopK)):
            raise TypeError("one side must be logits; compare() gives a bound for two lists of logprobs")
        return against_list(as_logits(q), p, tail, lambda own, listed: terms(listed, own))
    if isinstance(q, (TopLogprobs, TopK)):
        return against_list(as_logits(p), q, tail, terms)
    p, q = as_logits(p), as_logits(q)
    if p.mask is None and q.mask is None:
        return of_logits(p, q)
    rows = CountedRows(p, q)
    return rows.spread(of_logits(rows.of(p), rows.of(q)))


def _fused(p: ops.Logits, q: ops.Logits, beta: float | None) -> Tensor:
    return divergence_of(differentiable_pair(p, q), beta)
