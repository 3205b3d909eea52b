"""The divergences token by token, for peers that clamp each term. -inf gets no gradient."""

import math

import torch
from torch import Tensor


def kl_terms(p: Tensor, q: Tensor) -> Tensor:
    is_infinite = q.isneginf() & (p.exp() > 0)
    return (p.exp() * (_finite(p) - _finite(q))).masked_fill(is_infinite, math.inf)


def js_terms(p: Tensor, q: Tensor, beta: float) -> Tensor:
    if beta in (0, 1):
        return kl_terms(q, p) if beta else kl_terms(p, q)
    is_empty = p.isneginf() & q.isneginf()
    mixture = torch.logaddexp(p.masked_fill(is_empty, 0) + math.log(beta), q + math.log1p(-beta))
    return beta * kl_terms(p, mixture) + (1 - beta) * kl_terms(q, mixture)


def _finite(logprobs: Tensor) -> Tensor:
    return logprobs.masked_fill(logprobs.isneginf(), 0)
