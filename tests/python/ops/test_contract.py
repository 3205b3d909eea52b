"""The rows of the numerical contract that the property tests do not draw."""

import math

import pytest
import torch

import logitcheck as lc
from logitcheck.ops import pair_stats, range_logprobs
from support import truth

WIDTH = 50257


@pytest.mark.parametrize("dtype", truth.DTYPES)
@pytest.mark.parametrize("width", [50257, 151936])
def test_real_widths(backend, dtype, width):
    x, targets = backend(truth.model_like(3, width, dtype=dtype)), backend(truth.random_ids(width, 3))
    truth.assert_stats(lc.token_stats(x, targets, top_k=20, rank=True), truth.token_stats(x, targets, 20))
    truth.assert_values(lc.log_softmax(x), truth.log_softmax(x))


@pytest.mark.parametrize("constant", [1e4, -1e7, 1e30, -3e38])
def test_a_constant_costs_no_accuracy(backend, constant):
    x, options = backend(truth.model_like(2, 9000) + constant), {"scale": 1.7, "temperature": 0.3}
    truth.assert_stats(
        lc.token_stats(lc.Logits(x, **options), top_k=3), truth.token_stats(x, None, 3, **options)
    )
    truth.assert_values(lc.log_softmax(lc.Logits(x, **options)), truth.log_softmax(x, **options))


@pytest.mark.parametrize("dtype", truth.DTYPES)
def test_finite_values_stay_finite(backend, dtype):
    limit = torch.finfo(dtype).max
    logits = lc.Logits(backend(torch.tensor([limit, -limit, 0], dtype=dtype)), temperature=0.25)
    stats = lc.token_stats(logits, top_k=3)
    flat = backend(torch.zeros(3))
    for result in (stats.logsumexp, stats.top_logprobs, lc.kl_divergence(flat, logits)):
        assert result.isfinite().all()
    assert lc.log_softmax(logits, dtype=dtype).tolist() == [0, -limit, -limit]


@pytest.mark.parametrize("noise", [1.5e-6, 1e-4, 1e-2, 1, 100])
def test_kl_has_no_cancellation(backend, noise):
    p = truth.model_like(2, 151936)
    q = p + noise * torch.randn(p.shape, generator=torch.Generator().manual_seed(1))
    truth.assert_kl(lc.kl_divergence(backend(p), backend(q)), truth.kl_divergence(p, q))


@pytest.mark.parametrize("outlier", [0.01, 0.7, 1.2, 3, 200])
def test_kl_with_an_outlier_at_the_pivot_of_a_flat_row(backend, outlier):
    flat, peaked = torch.zeros(2, 40000)
    peaked[12345] = outlier
    p, q = torch.stack([flat, peaked]), torch.stack([peaked, flat])
    truth.assert_kl(lc.kl_divergence(backend(p), backend(q)), truth.kl_divergence(p, q))


def test_kl_is_infinite_only_where_q_masks_what_p_has(backend):
    lowest = torch.finfo(torch.float32).min
    p = torch.tensor([[0, 1, -math.inf], [0, 1, lowest], [0, 1, 2], [0, 1, 2], [0, 1, -300]])
    q = torch.tensor([[0, 1, 2], [0, 1, -math.inf], [0, 1, lowest], [0, 1, -math.inf], [0, 1, -math.inf]])
    kl = lc.kl_divergence(backend(p), backend(q))
    assert kl.isinf().tolist() == [False, False, False, True, True]
    truth.assert_kl(kl, truth.kl_divergence(p, q))


def test_a_fully_masked_row_does_not_equal_an_ordinary_one(backend):
    p, q = torch.full((1, 3000), torch.finfo(torch.float32).min), truth.model_like(1, 3000) / 20
    truth.assert_kl(lc.kl_divergence(backend(p), backend(q)), truth.kl_divergence(p, q))


@pytest.mark.parametrize("k", [256, 257, 1500])
def test_top_k_is_exact_with_ties_under_any_sharding(backend, k):
    x = backend(torch.stack([torch.arange(1500.0) // 7, torch.zeros(1500), -torch.zeros(1500)]).bfloat16())
    x[2, ::2] = 0
    expected = truth.token_stats(x, None, k).top_ids
    for logits in (x, list(x.split([3, 0, 1000, 497], -1))):
        assert torch.equal(lc.topk_logprobs(logits, k).indices.cpu(), expected)


def test_top_k_is_chosen_before_a_softcap_makes_ties(backend):
    logits = lc.Logits(backend(torch.tensor([500.0, 900.0, 700.0])), softcap=5)
    assert lc.topk_logprobs(logits, 3).indices.tolist() == [1, 2, 0]
    assert lc.token_stats(logits, backend(torch.tensor(0)), rank=True).rank.item() == 3


@pytest.mark.parametrize("softcap", [None, 30])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_and_infinity_spoil_only_their_row(backend, bad, softcap):
    clean, targets = backend(truth.model_like(3, 20000)), backend(truth.random_ids(20000, 3))
    spoiled = clean.clone()
    spoiled[1, 17001] = bad

    def results(x):
        logits = lc.Logits(x, softcap=softcap)
        stats = lc.token_stats(logits, targets, top_k=5, rank=True)
        pairs = [(logits, clean), (clean, logits), (logits, logits)]
        return [*stats, lc.log_softmax(logits), *(lc.kl_divergence(*pair) for pair in pairs)]

    for before, after in zip(results(clean), results(spoiled), strict=True):
        assert truth.same_bits(before[::2], after[::2])
        in_range = (after[1] >= 0) & (after[1] <= 20000)
        assert (after[1].isnan() if after.is_floating_point() else in_range).all()


def test_a_row_of_only_minus_infinity(backend):
    x = backend(torch.full((1, 20000), -math.inf))
    stats = lc.token_stats(x, backend(torch.tensor([3])), top_k=2)
    assert stats.logsumexp.item() == -math.inf
    assert stats.top_ids.tolist() == [[0, 1]]
    flat = torch.zeros_like(x)
    kls = lc.kl_divergence(x, flat), lc.kl_divergence(flat, x)
    assert all(each.isnan().all() for each in (stats.entropy, stats.logprob, stats.top_logprobs, *kls))
    assert lc.log_softmax(x).isnan().all()


@pytest.mark.parametrize("dtype", truth.DTYPES)
def test_same_bits_alone_in_a_batch_and_at_any_address(backend, dtype):
    p, q = (backend(truth.model_like(5, WIDTH, dtype=dtype, seed=seed)) for seed in (0, 1))

    def results(a, b):
        stats = lc.token_stats(a, top_k=20)
        return stats.logsumexp, stats.entropy, stats.top_logprobs, lc.kl_divergence(a, b), lc.log_softmax(a)

    batch = results(p, q)
    for row in (1, 4):
        alone = results(p[row].clone(), q[row].clone())
        assert all(truth.same_bits(a, b[row]) for a, b in zip(alone, batch, strict=True))


@pytest.mark.large
def test_same_bits_with_any_thread_count_or_launch_plan(backend):
    rows = 9000 if backend.device == "cuda" else 40
    p, q = (backend(truth.model_like(1, WIDTH, dtype=torch.bfloat16, seed=seed)) for seed in (0, 1))
    threads, outcomes = torch.get_num_threads(), []
    try:
        for count, repeats in ((1, 1), (3, 1), (2, rows)):
            torch.set_num_threads(count)
            a, b = p.expand(repeats, -1), q.expand(repeats, -1)
            both = pair_stats(a, b, top_k=256)
            stats = lc.token_stats(a, top_k=20)
            results = (stats.entropy, stats.top_ids, lc.kl_divergence(a, b), both.kl, both.q.top_logprobs)
            assert all((each == each[:1]).all() for each in results)
            outcomes.append([each[-1] for each in results])
    finally:
        torch.set_num_threads(threads)
    assert all(all(map(truth.same_bits, outcomes[0], other)) for other in outcomes[1:])


@pytest.mark.parametrize("leading", [(0,), (3, 0), (0, 2)])
def test_zero_rows(backend, leading):
    x = backend(torch.zeros(*leading, 9)).requires_grad_()
    stats = lc.token_stats(x, backend(torch.zeros(leading, dtype=torch.int64)), top_k=2, rank=True)
    assert stats.rank.shape == leading
    assert stats.top_ids.shape == (*leading, 2)
    (
        stats.logprob.sum() + lc.kl_divergence(x, list(x.split(4, -1))).sum() + lc.log_softmax(x).sum()
    ).backward()
    assert x.grad.shape == x.shape


def test_results_that_were_not_asked_for_are_none(backend):
    stats = lc.token_stats(backend(torch.zeros(2, 3)))
    assert stats[2:] == (None, None, None, None)
    values, indices = lc.topk_logprobs(backend(torch.zeros(2, 3)), 0)
    assert (values.shape, indices.shape, indices.dtype) == ((2, 0), (2, 0), torch.int64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_written_exactly(backend, dtype):
    values = torch.arange(-32768, 32768).to(torch.int16).view(dtype)
    values = backend(values[values.isfinite() & (values < -200)])
    # Beside a 0, each of these is its own logprob.
    row = torch.cat([values.new_zeros(1), values])
    assert truth.same_bits(lc.log_softmax(row, dtype=dtype)[1:], values)
    x = backend(truth.model_like(2, 3000) * torch.tensor([[1e-6], [9.0]]))
    assert truth.same_bits(lc.log_softmax(x, dtype=dtype), lc.log_softmax(x).to(dtype))


def test_range_logprobs_and_read_rows(backend):
    x = backend(truth.model_like(2, 3, 5000))
    options = {"vocab_size": 4990, "softcap": 8.0, "temperature": backend(torch.rand(2, 3) + 0.5)}
    logits, edges = lc.Logits(list(x.split(1200, -1)), **options), [0, 1, 1, 3000, 4990]
    parts = truth.log_softmax(x, **options).tensor_split(edges[1:-1], -1)
    truth.assert_values(
        range_logprobs(logits, edges), torch.stack([each.logsumexp(-1) for each in parts], -1)
    )
    truth.assert_values(
        logits.read_rows(torch.tensor([4, 0])), truth.transformed(x, **options)[[1, 0], [1, 0]]
    )


@pytest.mark.large
def test_extra_memory_is_small_and_backward_allocates_one_gradient(backend):
    x = torch.zeros(256, 2, 40000, dtype=torch.bfloat16, device=backend.device).requires_grad_()
    targets = backend(truth.random_ids(39000, 2, 256))

    def allocated_mib(call):
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as run:
            call()
        sizes = [
            event.nbytes() for event in run.profiler.kineto_results.events() if event.name() == "[memory]"
        ]
        assert sizes
        return sum(size for size in sizes if size > 0) / 2**20

    logits = lc.Logits(x.transpose(0, 1), vocab_size=39000)
    strided = x.detach()[..., ::2]
    assert allocated_mib(lambda: lc.token_stats(logits, targets, top_k=256, rank=True)) < 16
    assert allocated_mib(lambda: lc.kl_divergence(strided, strided)) < 1
    loss = lc.token_stats(logits, targets).logprob.sum()
    assert allocated_mib(loss.backward) < x.nbytes / 2**20 + 1
