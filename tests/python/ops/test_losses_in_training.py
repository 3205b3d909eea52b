"""The filters and the losses under torch.compile and torch.func, their memory, and what a card can show."""

from functools import partial

import pytest
import torch
from torch.nn.functional import linear

import logitcheck as lc
from support import distillation, loss_truth, truth
from support.objective import exact_head, trainable

V = 300


def step(p, q, targets):
    return distillation.results(partial(lc.Logits, p), partial(lc.Logits, q), targets)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_serves_any_number_of_rows(device):
    def with_a_head(p, hidden, weight, targets):
        q = partial(lc.Logits.from_hidden, hidden, weight)
        return distillation.results(partial(lc.Logits, p), q, targets)

    compiled = torch.compile(with_a_head, backend="aot_eager", fullgraph=True)
    for rows, stance in ((5, "default"), (7, "fail_on_recompile")):
        given, targets = [truth.model_like(rows, V), *exact_head((rows,), V)[:2]], truth.random_ids(V, rows)
        tensors, leaves = [trainable(each, device) for each in given], list(map(truth.leaf, given))
        inputs = [*tensors, targets.to(device)]
        for index in (0, 1, 3):
            torch._dynamo.mark_dynamic(inputs[index], 0)
        with torch.compiler.set_stance(stance):
            actual = compiled(*inputs)
        expected = distillation.true_results(leaves[0], linear(*leaves[1:]), targets)
        distillation.assert_results(actual, expected)
        loss_truth.assert_gradients(actual, expected, tensors, leaves)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_masked_head_compiles(device):
    def loss(p, hidden, weight, mask):
        return lc.js_divergence(p, lc.Logits.from_hidden(hidden, weight, mask=mask))

    given, mask = [truth.model_like(4, V), *exact_head((4,), V)[:2]], torch.tensor([True, False, True, True])
    tensors, leaves = [trainable(each, device) for each in given], list(map(truth.leaf, given))
    actual = torch.compile(loss, backend="aot_eager", fullgraph=True)(*tensors, mask.to(device))
    expected = mask * loss_truth.js(truth.log_softmax(leaves[0]), truth.log_softmax(linear(*leaves[1:])))
    truth.assert_kl(actual, expected)
    loss_truth.assert_gradients([actual], [expected], tensors, leaves)


def test_torch_func(device):
    def ours(p, q):
        return torch.stack(step(p, q, targets.to(device)))

    def exact(p, q):
        return torch.stack(distillation.true_results(p, q, targets))

    inputs, targets = truth.model_like(4, 3, V).unbind(), truth.random_ids(V, 3)
    placed, doubles = [each.to(device) for each in inputs], [each.double() for each in inputs]
    for transform in (
        lambda f, x: torch.func.jvp(f, (*x[:2],), (*x[2:],))[1],
        lambda f, x: torch.stack(torch.func.grad(lambda *both: f(*both).sum(), (0, 1))(*x[:2])),
    ):
        truth.assert_gradient(transform(ours, placed), transform(exact, doubles))
    mapped = torch.func.vmap(lambda *row: torch.stack(step(*row)), out_dims=1)(
        *placed[:2], targets.to(device)
    )
    truth.assert_values(mapped, exact(*doubles[:2]))


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, q, ids: lc.logprobs(lc.Logits(q, top_p=0.9), ids[:, 0]),
        lambda p, q, ids: lc.logprobs(lc.Logits(q, support=ids), ids[:, 0]),
        lambda p, q, ids: lc.js_divergence(p, q),
        lambda p, q, ids: lc.kl_divergence(lc.topk_logprobs(p, 8), q),
        lambda p, q, ids: lc.pair_stats(q, p, ids).kl,
    ],
)
def test_a_step_holds_the_gradient_and_8_mib(loss):
    q = torch.zeros(256, 40000, dtype=torch.bfloat16).requires_grad_()
    ids = truth.random_ids(40000, 256, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        loss(q.detach(), q, ids).sum().backward()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = torch.tensor([event.nbytes() for event in sorted(events, key=lambda x: x.start_ns())]).cumsum(0)
    assert q.nbytes <= held.max() < q.nbytes + (8 << 20)


@pytest.mark.gpu
def test_nothing_waits_for_the_card():
    def everything():
        results = [*step(p, q, targets), lc.kl_divergence(on_host, q)]
        return [*results, *torch.autograd.grad(sum(results).sum(), q)]

    p, q = truth.model_like(2, 6, 50257, dtype=torch.bfloat16).cuda()
    q, targets = q.requires_grad_(), truth.random_ids(50257, 6).cuda()
    on_host = lc.topk_logprobs(p.cpu(), 8)
    expected = everything()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = everything()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(truth.same_bits, results, expected))
