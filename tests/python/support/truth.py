"""The numerical contract: float64 arithmetic on the same input values, and how far results may be from it."""

from types import SimpleNamespace

import torch

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def model_like(*shape, dtype=torch.float32, seed=0):
    """Peaked rows: a wide bulk, and a few tokens that hold most of the mass."""
    generator = torch.Generator().manual_seed(seed)
    bulk = 2 * torch.randn(shape, generator=generator)
    return (bulk - 0.8 * torch.rand(shape, generator=generator).clamp_min(1e-9).log()).to(dtype)


def random_ids(vocab_size, *shape, seed=0):
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(seed))


def leaf(x):
    """A float64 copy on CPU that collects the true gradient."""
    return x.detach().cpu().double().requires_grad_()


def transformed(x, *, vocab_size=None, scale=1.0, softcap=None, temperature=1.0):
    x = x.cpu().double()[..., :vocab_size]
    special = ~x.isfinite()
    z = scale * x.masked_fill(special, 0)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    if isinstance(temperature, torch.Tensor):
        temperature = temperature.cpu().double().unsqueeze(-1)
    return torch.where(special, x.detach(), z / temperature)


def log_softmax(x, **options):
    z = transformed(x, **options)
    return (z - z.amax(-1, keepdim=True).detach()).log_softmax(-1)


def token_stats(x, targets=None, top_k=0, **options):
    raw = x.detach().cpu().double()[..., : options.get("vocab_size")]
    logp = log_softmax(x, **options)
    stats = SimpleNamespace(logprob=None, rank=None, top_logprobs=None, top_ids=None)
    stats.logsumexp = transformed(x, **options).logsumexp(-1)
    stats.entropy = -(logp.exp() * logp.masked_fill(logp.isneginf(), 0)).sum(-1)
    if targets is not None:
        one_a_row = targets.ndim < raw.ndim
        ids = targets.cpu().unsqueeze(-1) if one_a_row else targets.cpu()
        stats.logprob = logp.gather(-1, ids.clamp_min(0)).masked_fill(ids < 0, 0)
        if one_a_row:
            above = (raw > raw.gather(-1, ids.clamp_min(0))).sum(-1, keepdim=True)
            stats.rank = (above + 1).masked_fill(ids < 0, 0).squeeze(-1)
            stats.logprob = stats.logprob.squeeze(-1)
    if top_k:
        stats.top_ids = raw.sort(dim=-1, descending=True, stable=True).indices[..., :top_k]
        stats.top_logprobs = logp.gather(-1, stats.top_ids)
    return stats


def kl_divergence(p, q, p_options=None, q_options=None):
    """As a sum of non-negative terms: even in float64, sum p * (log p - log q) is noise near 1e-15."""
    logp, logq = log_softmax(p, **p_options or {}), log_softmax(q, **q_options or {})
    p_share, q_share = logp.exp(), logq.exp()
    gap = torch.where(p_share > 0, logq - logp, 1.0)
    small = gap.clamp(-0.5, 0.5)
    terms = torch.where(gap.abs() < 0.5, p_share * (small.expm1() - small), q_share - p_share - p_share * gap)
    return terms.sum(-1)


def _assert_within(actual, truth, atol, rtol, dtype=torch.float32):
    assert actual.dtype == dtype
    truth = truth.detach()
    limit = torch.finfo(dtype).max
    truth = torch.where(truth.isfinite(), truth.clamp(-limit, limit), truth)
    torch.testing.assert_close(actual.detach().cpu().double(), truth, atol=atol, rtol=rtol, equal_nan=True)


def assert_values(actual, truth, floor=0.0):
    """For logprobs, logsumexp and entropy. `floor` is the rounding of capped values, where there are any."""
    _assert_within(actual, truth, 1e-5 + floor, 1e-6)


def assert_kl(actual, truth, floor=0.0):
    assert not (actual < 0).any()
    _assert_within(actual, truth, 1e-15 + floor, 1e-4)


def assert_gradient(actual, truth):
    """Within 2e-5, and then rounded to the input's dtype."""
    half_ulp = 0 if actual.dtype == torch.float32 else torch.finfo(actual.dtype).eps / 2
    _assert_within(actual, truth, 2e-5, half_ulp, actual.dtype)


def assert_stats(actual, truth, floor=0.0):
    """Checks every field of a TokenStats that is not None."""
    assert (actual.logprob is None) == (truth.logprob is None)
    assert (actual.top_ids is None) == (truth.top_ids is None)
    for name, value in actual._asdict().items():
        if value is None:
            continue
        if name in ("rank", "top_ids"):
            torch.testing.assert_close(value.cpu(), getattr(truth, name), atol=0, rtol=0)
        else:
            assert_values(value, getattr(truth, name), floor)


def same_bits(a, b):
    def bits(x):
        return x.detach().cpu().contiguous().view(-1).view(torch.uint8)

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))
