"""One step that uses every filter and loss, from logitcheck and from float64."""

import torch

import logitcheck as lc
from support import loss_truth, truth

FILTERS = {"top_k": 60, "top_p": 0.9, "min_p": 0.01, "temperature": 0.8}


def results(p, q, targets):
    """`p` and `q` make a `Logits` from its options."""
    both, top = lc.pair_stats(q(**FILTERS), p(), targets), lc.topk_logprobs(p(), 6)
    replayed = lc.entropy(q(support=top.indices))
    divergences = lc.js_divergence(p(), q(), 0.3), lc.total_variation(p(), q()), lc.kl_divergence(top, q())
    return [both.kl, both.p.entropy, both.q.logprob, replayed, *divergences]


def true_results(p, q, targets):
    logp, logq, of_p = truth.log_softmax(p), truth.log_softmax(q), truth.token_stats(p, targets, 6)
    return [
        loss_truth.kl(loss_truth.log_softmax(q, **FILTERS), logp),
        loss_truth.token_stats(q, **FILTERS).entropy,
        of_p.logprob,
        loss_truth.token_stats(q, support=of_p.top_ids).entropy,
        loss_truth.js(logp, logq, 0.3),
        loss_truth.total_variation(logp, logq),
        loss_truth.kl(*(loss_truth.on_list(each, of_p.top_ids, "bucket") for each in (logp, logq))),
    ]


def assert_results(actual, expected):
    truth.assert_values(torch.stack(actual), torch.stack(expected))
