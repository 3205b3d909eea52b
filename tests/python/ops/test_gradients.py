"""Gradients where a rule of their own applies. test_properties.py covers the ordinary cases."""

import math

import pytest
import torch

import logitcheck as lc
from support import truth


@pytest.mark.parametrize("softcap", [None, 20])
def test_an_ignored_row_gets_exactly_zero_even_if_it_holds_nan(backend, softcap):
    x = backend(truth.model_like(3, 3000))
    x[1, 5], x[2] = math.nan, -math.inf
    logits, used = lc.Logits(x.requires_grad_(), softcap=softcap), backend(torch.tensor([1.0, 0, 0]))
    logprobs = lc.logprobs(logits, backend(torch.tensor([4, -100, -1])))
    assert logprobs[1:].tolist() == [0, 0]
    other = torch.zeros_like(x)
    for result, upstream in (
        (logprobs, torch.ones_like(used)),
        (lc.entropy(logits), used),
        (lc.kl_divergence(logits, other), used),
        (lc.kl_divergence(other, logits), used),
        (lc.log_softmax(logits), used[:, None].expand(x.shape)),
    ):
        (gradient,) = torch.autograd.grad(result, x, upstream)
        assert gradient[0].isfinite().all()
        assert gradient[0].any()
        assert not gradient[1:].any()


def test_a_nan_row_that_counts_gets_a_nan_gradient(backend):
    x = backend(torch.tensor([[0, math.nan, 1]])).requires_grad_()
    lc.entropy(x).sum().backward()
    assert x.grad.isnan().all()


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_and_padding_columns_get_exactly_zero(backend, mask):
    x = backend(truth.model_like(2, 3000))
    x[:, 100:2500], x[:, 2990:] = mask, math.nan
    logits = lc.Logits(x.requires_grad_(), vocab_size=2990, temperature=0.5)
    stats = lc.token_stats(logits, backend(torch.tensor([1, 2600])), top_k=3)
    other = lc.Logits(x * 1.0, vocab_size=2990)
    loss = stats.entropy + stats.logprob + stats.top_logprobs.sum(-1) + lc.kl_divergence(logits, other)
    loss.sum().backward()
    assert not x.grad[:, 100:2500].any()
    assert not x.grad[:, 2990:].any()
    assert x.grad[:, :100].isfinite().all()


def test_a_likely_targets_gradient_is_rounded_only_once(backend):
    x = backend(torch.tensor([[9.0, 0, 1]], dtype=torch.bfloat16)).requires_grad_()
    exact, ids = truth.leaf(x), torch.tensor([[0, 0, 0]])
    lc.logprobs(x, backend(ids)).sum().backward()
    truth.token_stats(exact, ids).logprob.sum().backward()
    torch.testing.assert_close(x.grad.cpu(), exact.grad.bfloat16(), atol=0, rtol=2**-7)


def test_kl_gradients_pass_through_unequal_transforms(backend):
    p, q = (backend(truth.model_like(2, 5000, seed=seed)).requires_grad_() for seed in (0, 1))
    exact_p, exact_q = truth.leaf(p), truth.leaf(q)
    p_options, q_options = {"softcap": 6, "scale": 1.5}, {"softcap": 30, "temperature": 0.8}
    lc.kl_divergence(lc.Logits(p, **p_options), lc.Logits(q, **q_options)).sum().backward()
    truth.kl_divergence(exact_p, exact_q, p_options, q_options).sum().backward()
    truth.assert_gradient(p.grad, exact_p.grad)
    truth.assert_gradient(q.grad, exact_q.grad)


def test_changing_the_logits_before_backward_is_an_error(backend):
    x = backend(torch.zeros(2, 5)).requires_grad_() * 2
    entropy = lc.entropy(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        entropy.sum().backward()
