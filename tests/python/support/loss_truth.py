"""The filters and the losses in float64, written as their definitions read."""

import math

import torch

from support import truth

FILTERS = ("top_k", "top_p", "min_p", "filter_order", "support")
ORDERS = {
    "transformers": ("top_k", "top_p", "min_p"),
    "vllm": ("min_p", "top_k", "top_p"),
    "sglang": ("top_k", "top_p", "min_p"),
}


def filtered(x, filter_order="transformers", support=None, **options):
    """The raw logits with -inf for the dropped tokens, and the options that are left."""
    transform = {name: value for name, value in options.items() if name not in FILTERS}
    x = x.cpu().double()[..., : options.get("vocab_size")]
    if support is not None:
        x = x.masked_fill(
            (torch.arange(x.shape[-1])[:, None] != support.cpu()[..., None, :]).all(-1), -math.inf
        )
    result = x
    for name in ORDERS[filter_order]:
        if options.get(name) is not None:
            seen = (x if filter_order == "sglang" else result).detach()
            shares = truth.log_softmax(seen, **transform).exp()
            is_kept = _is_kept(name, options[name], seen, shares, filter_order == "sglang")
            result = result.masked_fill(~is_kept, -math.inf)
    return result, transform


def _is_kept(name, limit, raw, shares, is_inclusive):
    if name == "min_p":
        return shares >= limit * shares.amax(-1, keepdim=True)
    falling, order = raw.sort(descending=True)
    larger = torch.searchsorted(-falling.contiguous(), -raw.contiguous())
    if name == "top_k":
        return larger < limit
    before = torch.nn.functional.pad(shares.gather(-1, order).cumsum(-1), (1, 0)).gather(-1, larger)
    return (larger == 0) | (before <= limit if is_inclusive else before < limit)


def log_softmax(x, **options):
    raw, transform = filtered(x, **options)
    return truth.log_softmax(raw, **transform)


def token_stats(x, targets=None, k=0, **options):
    raw, transform = filtered(x, **options)
    stats = truth.token_stats(raw, targets, k, **transform)
    for name in ("logprob", "top_logprobs"):
        if (values := getattr(stats, name)) is not None:
            setattr(stats, name, values.masked_fill(values.isneginf(), -math.inf))  # a constant
    return stats


def kl(logp, logq):
    """From logprobs, as a sum of non-negative terms."""
    p, q = logp.exp(), logq.exp()
    gap = logq.masked_fill((p == 0) | logq.isneginf(), 0) - logp.masked_fill(p == 0, 0)
    small = gap.clamp(-0.5, 0.5)
    terms = torch.where(gap.abs() < 0.5, p * (small.expm1() - small), q - p - p * gap)
    return torch.where(p == 0, q, terms.masked_fill(logq.isneginf(), math.inf)).sum(-1)


def js(logp, logq, beta=0.5):
    if beta in (0, 1):
        return kl(logq, logp) if beta else kl(logp, logq)
    mixture = beta * logp.exp() + (1 - beta) * logq.exp()
    logm = mixture.masked_fill(mixture == 0, 1).log().masked_fill(mixture == 0, -math.inf)
    return beta * kl(logp, logm) + (1 - beta) * kl(logq, logm)


def total_variation(logp, logq):
    return (logp.exp() - logq.exp()).abs().sum(-1) / 2


def on_list(logprobs, ids, tail):
    """A distribution over the ids alone, or over them and one outcome for the rest."""
    listed = logprobs.gather(-1, ids.clamp(min=0)).masked_fill(ids < 0, -math.inf)
    if tail == "renormalize":
        return listed.log_softmax(-1)
    is_listed = (torch.arange(logprobs.shape[-1])[:, None] == ids[..., None, :]).any(-1)
    rest = logprobs.exp().masked_fill(is_listed, 0).sum(-1, keepdim=True)
    return torch.cat([listed, rest.masked_fill(rest == 0, 1).log().masked_fill(rest == 0, -math.inf)], -1)


def assert_gradients(actual, expected, tensors, leaves):
    """Of a loss in which each finite value of the results has its own weight."""
    for results in (actual, expected):
        values = torch.cat([each.flatten() for each in results])
        weights = torch.arange(len(values), device=values.device).cos()
        (values * weights).where(values.isfinite(), 0).sum().backward()
    for tensor, leaf in zip(tensors, leaves, strict=True):
        truth.assert_gradient(tensor.grad, leaf.grad)
