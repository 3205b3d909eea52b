"""Logits shaped like a trained model's, and float64 truths, for the tests of verdicts."""

import torch


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def peaked_logits(*shape, seed=0):
    return 3 * noise(*shape, seed=seed)


def model_like(*shape, seed=0):
    """Peaked rows: low ids are common, as with a real tokenizer, and each row has favourites of its own."""
    frequency = -0.7 * torch.arange(1, shape[-1] + 1).log()
    return 6 + frequency + 2.5 * noise(*shape, seed=seed)


def noisy(logits, size, seed=1):
    return logits + size * noise(*logits.shape, seed=seed)


def true_kl(expected, actual):
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (p.exp() * (p - q)).where(p > -torch.inf, 0).sum(-1)


def failed_gates(comparison):
    return {gate.name for gate in comparison.gates if not gate.passed}


def kinds(comparison):
    return [cause.kind for cause in comparison.causes]


def top_k(logits, k):
    return logits.where(logits >= logits.topk(k).values[..., -1:], -torch.inf)


def top_p(logits, p):
    probs, order = logits.float().softmax(-1).sort(descending=True)
    return logits.where((probs.cumsum(-1) - probs < p).gather(-1, order.argsort(-1)), -torch.inf)
