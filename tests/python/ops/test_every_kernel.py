"""Small cases that reach every kernel instance. `make gpu-check` runs them under compute-sanitizer."""

import pytest
import torch

import logitcheck as lc
from logitcheck.ops import TopK, pair_stats
from logitcheck.ops.checking import stats_and_ranges
from logitcheck.ops.difference import difference
from support import loss_truth, truth

WIDTH = 20011  # two segments, unaligned rows and a ragged last tile


def rows(dtype):
    x = truth.model_like(4, WIDTH)
    x[1] = torch.linspace(-9, 9, WIDTH)
    x[2] = 1
    x[3, 100:9000] = -torch.inf
    return x.to(dtype)


@pytest.mark.parametrize("dtype", truth.DTYPES)
@pytest.mark.parametrize(("k", "softcap"), [(0, None), (20, None), (256, None), (300, None), (0, 9), (5, 9)])
def test_token_stats_and_gradient(backend, dtype, k, softcap):
    x, targets = backend(rows(dtype)).requires_grad_(), backend(torch.tensor([0, WIDTH - 1, -100, 9000]))
    exact = truth.leaf(x)
    stats = lc.token_stats(lc.Logits(x, softcap=softcap), targets, top_k=k, rank=True)
    expected = truth.token_stats(exact, targets, k, softcap=softcap)
    truth.assert_stats(stats, expected)
    for each in (stats, expected):
        (each.entropy + each.logprob).sum().backward()
    truth.assert_gradient(x.grad, exact.grad)


@pytest.mark.parametrize("dtype", truth.DTYPES)
def test_pairs_and_gradient(backend, dtype):
    p = rows(dtype)
    q = (p + 0.01 * truth.model_like(4, WIDTH, seed=1)).to(dtype)
    q[2], q[2, 7] = 1, 1.5  # an outlier at the pivot takes the float64 merge
    p, q = backend(p).requires_grad_(), backend(q).requires_grad_()
    exact_p, exact_q = truth.leaf(p), truth.leaf(q)
    kl, expected = lc.kl_divergence(p, q), truth.kl_divergence(exact_p, exact_q)
    truth.assert_kl(kl, expected)
    (kl.sum() + expected.sum().to(kl.device)).backward()
    truth.assert_gradient(p.grad, exact_p.grad)
    truth.assert_gradient(q.grad, exact_q.grad)
    both = pair_stats(list(p.split(17000, -1)), q, top_k=20)
    truth.assert_kl(both.kl, expected)
    truth.assert_stats(both.q, truth.token_stats(q, top_k=20))
    truth.assert_kl(lc.kl_divergence(p[:1], q[3:]), truth.kl_divergence(p[:1], q[3:]))


def test_log_softmax_and_gradient(backend):
    x = backend(rows(torch.bfloat16)).requires_grad_()
    exact, upstream = truth.leaf(x), torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(0)) / 10
    result, expected = lc.log_softmax(x), truth.log_softmax(exact)
    truth.assert_values(result, expected)
    result.backward(backend(upstream))
    expected.backward(upstream.double())
    truth.assert_gradient(x.grad, exact.grad)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_filters_and_losses(backend, dtype):
    x, y = rows(dtype), (rows(dtype) + truth.model_like(4, WIDTH, seed=1) / 4).to(dtype)
    truth.assert_values(
        lc.log_softmax(lc.Logits(backend(x), top_p=0.9)), loss_truth.log_softmax(x, top_p=0.9)
    )
    for ours, exact in (
        (lc.js_divergence, loss_truth.js),
        (lc.total_variation, loss_truth.total_variation),
        (lambda p, q: lc.pair_stats(p, q).kl, loss_truth.kl),
    ):
        sides = [backend(each).clone().requires_grad_() for each in (x, y)]
        leaves = [truth.leaf(each) for each in sides]
        actual, expected = ours(*sides), exact(*map(truth.log_softmax, leaves))
        truth.assert_kl(actual, expected)
        loss_truth.assert_gradients([actual], [expected], sides, leaves)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_list_of_logprobs(backend, dtype):
    x = rows(dtype)[[0, 3]]
    teacher = truth.log_softmax(x.flip(0))
    logprobs, ids = teacher.topk(40)
    student = backend(x).requires_grad_()
    exact = truth.leaf(student)
    kl = lc.kl_divergence(TopK(backend(logprobs), backend(ids)), student)
    expected = loss_truth.kl(
        *(loss_truth.on_list(one, ids, "bucket") for one in (teacher, truth.log_softmax(exact)))
    )
    truth.assert_kl(kl, expected)
    loss_truth.assert_gradients([kl], [expected], [student], [exact])


def test_difference(backend):
    x = backend(rows(torch.bfloat16)[:3])
    gap = (x.double() - x.flip(0).double()).abs().max().item()
    assert difference(x, x.flip(0)).max_gap == gap


@pytest.mark.parametrize(
    ("dtype", "softcap"), [(torch.bfloat16, None), (torch.bfloat16, 9), (torch.float32, None)]
)
def test_ranges_and_comparisons(backend, dtype, softcap):
    x, options = backend(rows(dtype)), {"softcap": softcap}
    ids = backend(torch.zeros(4, 1, dtype=torch.int64))
    ranges = stats_and_ranges(lc.Logits(x, **options), ids, 20, 128)[1]
    truth.assert_values(
        ranges[:, 1], truth.log_softmax(x, **options)[:, WIDTH // 128 : WIDTH // 64].logsumexp(-1)
    )
    p, q = (lc.Logits(side, **options) for side in (x, x.flip(0)))
    expected = truth.kl_divergence(x, x.flip(0), options, options)
    for kl in (lc.kl_divergence(p, q), pair_stats(p, q, top_k=20).kl, pair_stats(p, q, top_k=300).kl):
        truth.assert_kl(kl, expected)


@pytest.mark.large
def test_spans_of_several_segments(backend):
    """With this many rows, a card gives a block a whole row."""
    x = backend(rows(torch.bfloat16)[[0, 3]])
    many = x.expand(600, *x.shape)
    both = pair_stats(many, x.flip(0).expand(many.shape), top_k=20)
    truth.assert_kl(both.kl[-1], truth.kl_divergence(x, x.flip(0)))
    stats = stats_and_ranges(lc.Logits(many), both.p.top_ids, 20, 128)[0]
    for found in (both.p, stats, lc.token_stats(many, top_k=20)):
        assert torch.equal(found.top_ids[-1].cpu(), truth.token_stats(x, top_k=20).top_ids)
