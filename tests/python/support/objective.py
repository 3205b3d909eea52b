"""Every per-row result and a loss that uses them all, from logitcheck and from float64."""

import torch

import logitcheck as lc
from support import truth

TOP_K = 5


def results(p, q, targets):
    return lc.token_stats(p, targets, top_k=TOP_K, rank=True), lc.kl_divergence(p, q)


def true_results(p, q, targets, **options):
    return truth.token_stats(p, targets, TOP_K, **options), truth.kl_divergence(p, q, options, options)


def weighted_sum(values):
    """Each value gets its own upstream gradient, so that one sent to the wrong place shows."""
    weights = torch.arange(values.numel(), device=values.device).cos().reshape(values.shape)
    return (values * weights).sum()


def stats_loss(stats):
    return sum(map(weighted_sum, (stats.logsumexp, stats.entropy, stats.logprob, stats.top_logprobs))) / 4


def loss(stats, kl):
    return stats_loss(stats) + weighted_sum(kl)


def assert_results(actual, expected):
    truth.assert_stats(actual[0], expected[0])
    truth.assert_kl(actual[1], expected[1])


def exact_head(rows, vocab_size, dtype=torch.float32, seed=0):
    """Hidden, weight and bias whose product no matmul rounds, even in bfloat16. It is full of ties."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(*rows, 12), (vocab_size, 12), (vocab_size,)]
    return [(torch.randint(-4, 5, shape, generator=generator) / 4).to(dtype) for shape in shapes]


def trainable(tensor, device):
    return tensor.detach().to(device, copy=True).requires_grad_()
