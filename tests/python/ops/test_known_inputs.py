"""Inputs that broke similar tools, with values worked out in float64."""

import math

import pytest
import torch

import logitcheck as lc
from support import truth

INF = math.inf


def near(*values):
    return pytest.approx(list(values), abs=2e-6)


def test_a_masked_column_has_no_entropy(backend):
    assert [lc.entropy(backend(torch.tensor([1, 1, 1, -INF]))).item()] == near(1.098612)


def test_float16_extremes(backend):
    assert lc.entropy(backend(torch.tensor([60000, -60000], dtype=torch.float16))).item() == 0


@pytest.mark.parametrize("column", [0, 65536, 131071])
def test_one_live_column(backend, column):
    x = torch.full((131072,), -INF, dtype=torch.bfloat16)
    x[column] = -3
    x, target = backend(x), backend(torch.tensor(column))
    for logits in (x, list(x.split(50000))):
        stats = lc.token_stats(logits, target, top_k=2, rank=True)
        assert (stats.logprob.item(), stats.entropy.item(), stats.rank.item()) == (0, 0, 1)
        assert stats.top_ids.tolist() == [column, int(column == 0)]


def test_padding_columns_do_not_exist(backend):
    logits = lc.Logits(backend(torch.tensor([-20.0] * 1001 + [0.0] * 23)), vocab_size=1001)
    stats = lc.token_stats(logits, backend(torch.tensor(5)), top_k=1)
    assert [stats.logprob.item(), stats.entropy.item()] == near(-6.908755, 6.908755)
    assert stats.top_ids.tolist() == [0]
    assert lc.log_softmax(logits).shape == (1001,)


def test_bfloat16_zeros_are_summed_in_float32(backend):
    logprob = lc.logprobs(backend(torch.zeros(151936, dtype=torch.bfloat16)), backend(torch.tensor(7)))
    assert logprob.dtype == torch.float32
    assert [logprob.item()] == near(-11.931215)


def test_a_peaked_tensor_against_itself(backend):
    x = backend((5 * truth.model_like(4, 250000)).bfloat16())
    assert x.max() > 55
    assert lc.kl_divergence(x, x.clone()).tolist() == [0, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.large
def test_more_than_two_to_the_31_elements(backend):
    # Rows that are never written cost a CPU no memory.
    x = torch.empty(14135, 151936, dtype=torch.bfloat16, device=backend.device)
    assert x.numel() > 2**31
    if backend.device == "cuda":
        x.normal_()
    x[-1] = backend(truth.model_like(151936))
    targets = backend(truth.random_ids(151936, 14135))
    whole, alone = (lc.token_stats(x[i:], targets[i:], top_k=5, rank=True) for i in (0, -1))
    assert all(truth.same_bits(a[-1:], b) for a, b in zip(whole, alone, strict=True))
    truth.assert_stats(alone, truth.token_stats(x[-1:], targets[-1:], 5))


@pytest.mark.parametrize(
    "view", [lambda x: x.transpose(0, 1), lambda x: x[:, :-1], lambda x: x[..., :7], lambda x: x[..., ::2]]
)
def test_views_match_contiguous_copies(backend, view):
    x, twin = (backend(truth.model_like(5, 3, 11)).requires_grad_() for _ in range(2))
    targets = backend(truth.random_ids(6, *view(x).shape[:-1]))
    results = (
        lc.token_stats(view(x), targets, top_k=3),
        lc.token_stats(view(twin).contiguous(), targets, top_k=3),
    )
    for stats in results:
        (stats.logprob + stats.entropy).sum().backward()
    assert all(a is None or truth.same_bits(a, b) for a, b in zip(*results, strict=True))
    assert truth.same_bits(x.grad, twin.grad)


def test_the_order_of_calls_does_not_matter(backend):
    original, targets = (
        backend(truth.model_like(3, 500, dtype=torch.bfloat16)),
        backend(truth.random_ids(500, 3)),
    )
    calls = [lambda x: lc.logprobs(x, targets), lc.entropy]
    outcomes = []
    for order in ((0, 1), (1, 0)):
        x = original.clone().requires_grad_()
        results = {index: calls[index](x) for index in order}
        gradients = {index: torch.autograd.grad(results[index].sum(), x)[0] for index in order}
        assert x._version == 0
        assert truth.same_bits(x, original)
        outcomes.append([results[0], results[1], gradients[0], gradients[1]])
    assert all(map(truth.same_bits, *outcomes))


@pytest.mark.parametrize("widths", [(4, 3), (7, 0), (0, 7)])
def test_uneven_and_empty_shards(backend, widths):
    shards = list(backend(torch.arange(7.0)).split(widths))
    assert [lc.logprobs(shards, backend(torch.tensor(6))).item()] == near(-0.457763)
    assert lc.topk_logprobs(shards, 5).indices.tolist() == [6, 5, 4, 3, 2]


def test_temperature(backend):
    logits = lc.Logits(backend(torch.tensor([1.0, 0.0])), temperature=0.5)
    assert lc.log_softmax(logits).tolist() == near(-0.126928, -2.126928)


def test_sides_padded_to_different_widths(backend):
    wide, narrow = backend(truth.model_like(2, 152064)), backend(truth.model_like(2, 151936, seed=1))
    narrow[:, :151665] = wide[:, :151665]
    kl = lc.kl_divergence(lc.Logits(wide, vocab_size=151665), lc.Logits(narrow, vocab_size=151665))
    assert kl.tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"152064.*151936.*vocab_size"):
        lc.kl_divergence(wide, narrow)
