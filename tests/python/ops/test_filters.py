"""Top-k, top-p, min-p and a given support, against a sort in float64."""

import math

import pytest
import torch
from torch.nn.functional import linear

import logitcheck as lc
from logitcheck.ops import copies, filters, head
from logitcheck.ops.native import operators
from support import loss_truth, truth
from support.objective import exact_head, trainable

V = 2500
SETTINGS = [
    {"top_k": 40},
    {"top_p": 0.9},
    {"min_p": 0.02, "temperature": 1.3},
    {"top_k": 300, "top_p": 0.8, "min_p": 0.1, "temperature": 1.7},
    {"top_k": 300, "top_p": 0.8, "min_p": 0.1, "temperature": 1.7, "filter_order": "vllm"},
    {"top_k": 30, "top_p": 0.6, "min_p": 0.01, "filter_order": "sglang"},
    {"top_p": 0.7, "min_p": 0.05, "softcap": 9, "scale": 0.8, "vocab_size": V - 9},
]


def hard_rows(dtype, width=V):
    x = truth.model_like(5, width)
    x[1] = x[1].round()  # ties at every threshold
    x[2] = -x[2].abs() - 3  # a negative float's bits run the other way
    x[3, 7 : width // 2] = -math.inf
    x[4] = 0.3 * x[4] - 1  # the threshold is near 0, and both zeros occur
    x[4, :40] = torch.tensor([0.0, -0.0]).repeat(20)
    return x.to(dtype)


def kept_ids(logits):
    pieces = lc.log_softmax(logits)
    return (torch.cat(pieces, -1) if isinstance(pieces, list) else pieces).isfinite().cpu()


def check_stats(logits, whole, tensors, leaves, **options):
    # The best token, one that is likely dropped, and padding.
    best = loss_truth.log_softmax(whole, **options).argmax(-1)
    targets = torch.stack([best, torch.full_like(best, 5), torch.full_like(best, -100)], -1)
    actual = lc.token_stats(logits, targets.to(logits.device), top_k=3)
    expected = loss_truth.token_stats(whole, targets, 3, **options)
    truth.assert_stats(actual, expected)
    results = [(x.logprob, x.entropy, x.top_logprobs) for x in (actual, expected)]
    loss_truth.assert_gradients(*results, tensors, leaves)


@pytest.mark.parametrize(
    ("shares", "options", "counts"),
    [
        # The engines cut ties in the order of their sorts. Here all are kept.
        ([0.5, 0.25, 0.125, 0.125], {"top_k": 3}, [4, 4, 4]),
        ([0.25] * 4, {"top_p": 0.5}, [4, 4, 4]),
        ([0.4, 0.3, 0.2, 0.1], {"top_k": 2, "top_p": 0.55}, [1, 1, 2]),
        ([0.4, 0.3, 0.2, 0.1], {"top_p": 0.55, "min_p": 0.6}, [2, 1, 2]),
        ([0.4, 0.3, 0.2, 0.1], {"top_p": 0}, [1, 1, 1]),
        ([0.4, 0.3, 0.2, 0.1], {"min_p": 1}, [1, 1, 1]),
        ([0.4, 0.3, 0.2, 0.1], {"top_k": -1, "top_p": 1, "min_p": 0}, [4, 4, 4]),
        ([0.5, 0.5, 0, 0], {"top_k": 3, "top_p": 0.999}, [2, 2, 2]),
    ],
)
def test_worked_counts(backend, shares, options, counts):
    x = backend(torch.tensor(shares).log())
    assert [
        kept_ids(lc.Logits(x, filter_order=each, **options)).sum() for each in loss_truth.ORDERS
    ] == counts


def test_worked_replay(backend):
    x = backend(torch.tensor([0.1, 0.2, 0.3, 0.4]).log()).requires_grad_()
    logprob = lc.logprobs(lc.Logits(x, support=backend(torch.tensor([2, -1, 3]))), backend(torch.tensor(3)))
    logprob.backward()
    assert [logprob.item(), *x.grad.tolist()] == pytest.approx([-0.559616, 0, 0, -3 / 7, 3 / 7], abs=1e-6)


@pytest.mark.parametrize("dtype", truth.DTYPES, ids=str)
@pytest.mark.parametrize("options", SETTINGS, ids=lambda options: "-".join(options))
def test_values_and_gradients(backend, dtype, options):
    x = trainable(hard_rows(dtype), backend.device)
    leaf = truth.leaf(x)
    truth.assert_values(lc.log_softmax(lc.Logits(x, **options)), loss_truth.log_softmax(leaf, **options))
    check_stats(lc.Logits(x, **options), leaf, [x], [leaf], **options)


def test_unaligned_rows_of_several_chunks_with_a_temperature_each(backend):
    x = trainable(hard_rows(torch.bfloat16, 40011)[:2], backend.device)
    leaf, options = truth.leaf(x), {"top_p": 0.95, "temperature": backend(torch.tensor([0.6, 1.4]))}
    check_stats(lc.Logits(x, **options), leaf, [x], [leaf], **options)


@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.6}], ids=str)
def test_a_support_comes_before_the_filters(backend, options):
    support = truth.random_ids(V, 5, 9)
    support[:, :4] = torch.tensor([-1, 0, V - 1, V - 1])
    x = hard_rows(torch.float32)
    shards = [trainable(each, backend.device) for each in x.split([1, 0, 1000, V - 1001], -1)]
    leaves = list(map(truth.leaf, shards))
    logits = lc.Logits(shards, support=backend(support), **options)
    check_stats(logits, torch.cat(leaves, -1), shards, leaves, support=support, **options)


@pytest.mark.parametrize("options", SETTINGS[1::2], ids=lambda options: "-".join(options))
def test_no_sharding_batch_or_stride_changes_the_kept_set(backend, options, monkeypatch):
    x = backend(hard_rows(torch.bfloat16))
    expected = kept_ids(lc.Logits(x, **options))
    alone = lc.entropy(lc.Logits(x[1], **options))
    shards = list(x.split([3, 0, 1200, V - 1203], -1))
    for same in (shards, [shards[0].float(), *shards[1:]], x.T.contiguous().T):
        assert torch.equal(kept_ids(lc.Logits(same, **options)), expected)
    monkeypatch.setattr(filters, "_WORDS_HELD", 1)
    monkeypatch.setattr(copies, "_COPY_BYTES", dict.fromkeys(("cpu", "cuda"), 4 * V))
    assert torch.equal(kept_ids(lc.Logits(x, **options)), expected)
    assert truth.same_bits(lc.entropy(lc.Logits(x, **options))[1], alone)


def test_a_head(backend, monkeypatch):
    monkeypatch.setattr(head, "_SLICE_LIMITS", dict.fromkeys(("cpu", "cuda"), (4, 1024)))
    tensors = [trainable(each, backend.device) for each in exact_head((2, 3), 600)]
    leaves, options = list(map(truth.leaf, tensors)), {"top_k": 50, "top_p": 0.8, "temperature": 0.7}
    logits = lc.Logits.from_hidden(*tensors, **options)
    check_stats(logits, linear(*leaves), tensors, leaves, **options)
    rows = logits.read_rows(torch.tensor([5, 0])).log_softmax(-1)
    truth.assert_values(rows, loss_truth.log_softmax(linear(*leaves), **options).flatten(0, 1)[[5, 0]])


def test_a_dropped_token_is_a_constant_with_the_last_rank(backend):
    x = backend(torch.tensor([[3.0, 2, 1, 0]])).requires_grad_()
    logits = lc.Logits(x, top_k=2)
    stats = lc.token_stats(logits, backend(torch.tensor([3])), rank=True)
    assert (stats.logprob.item(), stats.rank.item()) == (-math.inf, 3)
    (stats.logprob + lc.log_softmax(logits)[:, 2]).backward()
    assert x.grad.tolist() == [[0, 0, 0, 0]]


@pytest.mark.parametrize("options", SETTINGS[:3], ids=lambda options: "-".join(options))
def test_no_filter_hides_a_broken_row(backend, options):
    x = truth.model_like(5, 300)
    x[0, 200], x[1, 200], x[2], x[3, 200] = math.nan, math.inf, -math.inf, -math.nan
    x = trainable(x, backend.device)
    entropy = lc.entropy(lc.Logits(x, **options))
    assert entropy[:4].isnan().all()
    truth.assert_values(entropy[4], loss_truth.token_stats(x[4], **options).entropy)
    entropy[4].backward()
    assert (x.grad[:4] == 0).all()


def test_the_kept_set_follows_a_change_to_the_logits_and_takes_no_rows(backend):
    x = backend(torch.tensor([[3.0, 2, 1, 0]]))
    logits = lc.Logits(x, top_p=0.5)
    assert kept_ids(logits).tolist() == [[True, False, False, False]]
    x.neg_()
    assert kept_ids(logits).tolist() == [[False, False, False, True]]
    assert lc.entropy(lc.Logits(x[:0], top_k=2, top_p=0.5)).shape == (0,)


def test_transformers_keeps_the_same_tokens():
    transformers = pytest.importorskip("transformers")
    x = scores = truth.model_like(16, V)
    for warper in (
        transformers.TemperatureLogitsWarper(1.5),
        transformers.TopKLogitsWarper(200),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.01),
    ):
        scores = warper(None, scores)
    ours = lc.log_softmax(lc.Logits(x, temperature=1.5, top_k=200, top_p=0.9, min_p=0.01))
    truth.assert_values(ours, scores.double().log_softmax(-1))


@pytest.mark.parametrize("form", ["tensor", "shards", "head"])
def test_every_check_sees_the_filter(backend, form):
    tensors, options = list(map(backend, exact_head((2, 4), 600))), {"top_p": 0.7}
    x = linear(*tensors)
    logits = lc.Logits(list(x.split(250, -1)) if form == "shards" else x, **options)
    logits = lc.Logits.from_hidden(*tensors, **options) if form == "head" else logits
    masked, targets = backend(loss_truth.filtered(x, **options)[0].float()), x.argmax(-1)

    assert lc.compare(logits, masked, targets=targets).passed
    assert lc.compare(masked, logits).passed
    assert lc.compare(masked, lc.fingerprint(logits)).passed
    assert lc.compare(logits, lc.fingerprint(masked)).passed
    assert not lc.compare(lc.fingerprint(logits), x).passed
    missed = lc.compare(logits, x)
    assert (missed.passed, missed.causes[0].kind) == (False, "filter")

    for trainer, passes in ((logits, True), (lc.Logits(x), False)):
        monitor, running = lc.MismatchMonitor(), lc.RunningComparison()
        monitor.update(trainer, lc.logprobs(masked, targets), targets=targets)
        running.add(trainer, masked)
        assert (monitor.result().passed, running.result().passed) == (passes, passes)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": -2}, ValueError, "top_k must be positive"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"top_p": 90}, ValueError, "top_p must be between 0 and 1, got 90"),
        ({"top_p": torch.ones(2)}, TypeError, "top_p must be a number"),
        ({"min_p": math.nan}, ValueError, "min_p must be between 0 and 1"),
        ({"filter_order": "tgi"}, ValueError, "filter_order must be"),
        ({"support": torch.tensor([1, 2])}, ValueError, "support needs a last axis"),
        ({"support": torch.tensor([[1], [8]])}, IndexError, "token id 8 is outside"),
        ({"support": torch.ones(2, 8, dtype=torch.bool)}, TypeError, "must be integers"),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        lc.Logits(torch.zeros(2, 8), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("softcap", [0.0, 9.0])
def test_a_wide_16_bit_row_has_the_very_histogram_of_its_float32_copy(backend, dtype, softcap):
    """The CPU counts the former's values, and weighs each of the latter's columns."""
    x = truth.model_like(3, 20011)
    x[1, 100:9000], x[1, 9000:12000:3] = -math.inf, torch.finfo(dtype).min
    x[2] = x[2].round() * x[2].sign()  # counts beyond a byte
    x, transform = backend(x.to(dtype)), (1.0, softcap, 1.5, None, None)
    (records,) = operators.scan(x, None, *transform, 0, 20011, None, 1, False, False)
    for has_window in (True, False):
        searches = operators.search_floors(records, None, *transform, 0.9, False, 13, has_window)[0]
        masses = [operators.mass_histogram(each, *transform, searches) for each in (x, x.float())]
        assert masses[0].sum(-1).min() >= 2**30
        assert torch.equal(*masses)
