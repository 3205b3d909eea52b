"""The verl and TRL adapters, against plain float64 torch."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from logitcheck.compat import trl, verl
from support import loss_truth, truth
from support.objective import trainable
from support.ranks import collectives, on_ranks

V = 90
ENTROPIES = [verl.entropy_from_logits, trl.entropy_from_logits]
LOGPROBS = [verl.logprobs_from_logits, verl.logprobs_from_logits_v2, trl.selective_log_softmax]


def true_entropy(x):
    return x.logsumexp(-1) - (x.softmax(-1) * x).sum(-1)


def true_logprobs(ids):
    return lambda x: x.log_softmax(-1).gather(-1, ids.view(*x.shape[:-1], -1)).view(ids.shape)


def check(function, reference, whole, device, dtype, own=slice(None)):
    local, leaf = trainable(whole[..., own], device), truth.leaf(whole)
    actual, expected = function(local), reference(leaf)
    assert actual.dtype == dtype
    rounding = max(torch.finfo(dtype).eps / 2, 1e-6)
    torch.testing.assert_close(actual.cpu().double(), expected, atol=1e-5, rtol=rounding)
    upstream = torch.linspace(-1, 1, actual.numel()).view(actual.shape).to(dtype)
    actual.backward(upstream.to(device))
    expected.backward(upstream.double())
    truth.assert_gradient(local.grad, leaf.grad[..., own])
    assert truth.same_bits(local, whole[..., own])


@pytest.mark.parametrize("dtype", truth.DTYPES, ids=str)
class TestWholeTensors:
    @pytest.mark.parametrize("function", ENTROPIES)
    def test_entropy(self, device, dtype, function):
        check(function, true_entropy, truth.model_like(2, 5, V, dtype=dtype), device, dtype)

    def test_chunked_entropy_is_float32(self, device, dtype):
        def function(x):
            return verl.entropy_from_logits_with_chunking(x, chunk_size=4)

        check(function, true_entropy, truth.model_like(9, V, dtype=dtype), device, torch.float32)

    @pytest.mark.parametrize(
        ("function", "shape"),
        [*((each, (2, 5)) for each in LOGPROBS), (trl.selective_log_softmax, (2, 5, 3))],
    )
    def test_logprobs(self, device, dtype, function, shape):
        whole, ids = truth.model_like(2, 5, V, dtype=dtype), truth.random_ids(V, *shape)
        check(lambda x: function(x, ids.to(device)), true_logprobs(ids), whole, device, dtype)


@pytest.mark.parametrize("function", ENTROPIES)
def test_a_masked_logit_is_no_nan(device, function):
    assert function(torch.tensor([1, 1, 1, -torch.inf], device=device)).item() == pytest.approx(1.098612)


@pytest.mark.parametrize("label", [-100, -1, V])
@pytest.mark.parametrize("function", LOGPROBS)
def test_a_label_outside_the_vocabulary(device, function, label):
    arguments = torch.zeros(2, V, device=device), torch.tensor([3, label], device=device)
    if (function, label) == (verl.logprobs_from_logits, -100):
        assert function(*arguments, inplace_backward=False)[1] == 0
    elif device == "cuda":
        assert function(*arguments).isnan().tolist() == [False, True]
    else:
        with pytest.raises(IndexError, match=f"token id {label} .*outside the vocabulary of {V}"):
            function(*arguments)


def test_autocast_gives_the_dtype_that_torchs_log_softmax_would(device):
    logits, ids = torch.zeros(2, V, dtype=torch.bfloat16, device=device), torch.tensor([0, 1], device=device)
    with torch.autocast(device, torch.bfloat16):
        assert trl.selective_log_softmax(logits, ids).dtype == logits.log_softmax(-1).dtype


@pytest.mark.slow
def test_compiled(device):
    def function(x):
        return trl.selective_log_softmax(x, placed) + verl.entropy_from_logits(x)

    ids = truth.random_ids(V, 4)
    placed, compiled = ids.to(device), torch.compile(function, backend="aot_eager", fullgraph=True)
    check(
        compiled,
        lambda x: true_logprobs(ids)(x) + true_entropy(x),
        truth.model_like(4, V),
        device,
        torch.float32,
    )


@on_ranks(1, 3)
def test_megatrons_group(group, device):
    whole, ids = truth.model_like(6, V, dtype=torch.bfloat16), truth.random_ids(V, 6)
    width = V // group.size()
    own = slice(group.rank() * width, (group.rank() + 1) * width)
    megatron = SimpleNamespace(get_tensor_model_parallel_group=lambda: group)

    def logprobs(x):
        return verl.vocab_parallel_log_probs_from_logits(x, ids.to(device))

    with pytest.MonkeyPatch.context() as patch, collectives() as sent:
        patch.setitem(sys.modules, "megatron.core.parallel_state", megatron)
        check(verl.vocab_parallel_entropy, true_entropy, whole, device, torch.bfloat16, own)
        check(logprobs, true_logprobs(ids), whole, device, torch.float32, own)
        check(verl.vocab_parallel_entropy_with_chunking, true_entropy, whole, device, torch.float32, own)
    assert len(sent) == 3


def test_without_megatron_the_error_says_what_to_use():
    missing = mock.patch.dict(sys.modules, {"megatron.core.parallel_state": None})
    with missing, pytest.raises(ImportError, match=r"megatron-core.*VocabShard"):
        verl.vocab_parallel_entropy(torch.zeros(2, V))


@pytest.mark.parametrize(
    ("name", "value", "slope"),
    [("k1", -1.609438, 1), ("k2", 1.295145, -1.609438), ("k3", 2.390562, -4), ("k3+", 2.390562, -1.609438)],
)
def test_worked_kl_estimates(name, value, slope):
    logprob = torch.tensor(0.1).log().requires_grad_()
    estimate = verl.kl_penalty(logprob, torch.tensor(0.5).log(), name)
    estimate.backward()
    assert (estimate.item(), logprob.grad.item()) == pytest.approx((value, slope), rel=1e-6)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_masked_columns_and_an_ignored_nan_give_trls_loss_no_nan(device, beta):
    p, q = truth.model_like(2, 1, 3, V)
    p[..., 80:] = q[..., 80:] = -torch.inf
    student, leaf = trainable(q, device), truth.leaf(q)
    expected = loss_truth.js(truth.log_softmax(p), truth.log_softmax(leaf), beta)[0, 1:].mean()
    p[0, 0, 0] = torch.nan
    actual = trl.generalized_jsd_loss(
        student, p.to(device), torch.tensor([[-100, 1, 2]], device=device), beta
    )
    truth.assert_kl(actual, expected)
    loss_truth.assert_gradients([actual], [expected], [student], [leaf])
