"""What only a real card can show."""

import pytest
import torch

import logitcheck as lc
from logitcheck.ops import pair_stats
from support import truth

pytestmark = pytest.mark.gpu


@pytest.fixture
def inputs():
    p, q = (truth.model_like(6, 50257, dtype=torch.bfloat16, seed=seed).cuda() for seed in (0, 1))
    return p, q, truth.random_ids(50257, 6).cuda(), torch.linspace(0.5, 2, 6).cuda()


def everything(p, q, targets, temperature):
    leaf = p.detach().requires_grad_()
    logits = lc.Logits(leaf, temperature=temperature)
    stats = lc.token_stats(logits, targets, top_k=20, rank=True)
    kl, logprobs = lc.kl_divergence(logits, q), lc.log_softmax(logits)
    loss = stats.logprob.sum() + stats.entropy.sum() + kl.sum() + logprobs[:, 3].sum()
    sharded = pair_stats(list(p.split(20000, -1)), q, targets, top_k=300, rank=True)
    return [*stats, kl, logprobs, *torch.autograd.grad(loss, leaf), sharded.kl, sharded.q_at_p_top]


def test_nothing_waits_for_the_card(inputs):
    expected = everything(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        # The debug mode sees torch's own waits; a busy stream shows any of ours.
        torch.cuda._sleep(2_000_000_000)
        results = everything(*inputs)
        assert not torch.cuda.current_stream().query()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(truth.same_bits, results, expected))


def test_the_current_stream_is_used(inputs):
    expected, late = everything(*inputs), torch.zeros_like(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        late.copy_(inputs[0])
        results = everything(late, *inputs[1:])
    torch.cuda.synchronize()
    assert all(map(truth.same_bits, results, expected))


def test_a_captured_graph_follows_new_inputs(inputs):
    expected, static = everything(*inputs), torch.zeros_like(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = everything(static, *inputs[1:])
    graph.replay()
    static.copy_(inputs[0])
    graph.replay()
    assert all(map(truth.same_bits, results, expected))


def test_gradients_and_kl_beyond_two_to_the_31_elements():
    x = torch.randn(14135, 151936, dtype=torch.bfloat16, device="cuda").requires_grad_()
    last = x.detach()[-1:].clone().requires_grad_()
    for each in (x, last):
        other = x.detach()[:1].expand(each.shape)
        (lc.entropy(each) + lc.kl_divergence(each, other)).sum().backward()
    assert truth.same_bits(x.grad[-1:], last.grad)


def test_shards_on_different_devices():
    x, targets = truth.model_like(3, 9000), truth.random_ids(9000, 3)
    devices = [f"cuda:{torch.cuda.device_count() - 1}", "cpu", "cuda:0"]
    shards = [part.to(device).requires_grad_() for part, device in zip(x.chunk(3, -1), devices, strict=True)]
    exact = truth.leaf(x)
    stats = lc.token_stats(shards, targets.to(devices[0]), top_k=7, rank=True)
    expected = truth.token_stats(exact, targets, 7)
    truth.assert_stats(stats, expected)
    for each in (stats, expected):
        (each.logprob + each.entropy).sum().backward()
    truth.assert_gradient(torch.cat([shard.grad.cpu() for shard in shards], -1), exact.grad)


def test_tensors_on_the_wrong_device_are_named(inputs):
    p, q, targets, _ = inputs
    with pytest.raises(ValueError, match=r"on cpu.*on cuda:0"):
        lc.logprobs(p, targets.cpu())
    with pytest.raises(ValueError, match="cuda:0 and cpu"):
        lc.kl_divergence(p, q.cpu())
