"""What each operator asks of a device: its launches, torch's included, and its waits."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import logitcheck as lc
from logitcheck import ops
from logitcheck.logits import losses
from logitcheck.ops import TopK
from logitcheck.ops.difference import difference
from support import stand_in_device
from support.device_process import on_the_device, process_with_operators

V = 151936
# A scan and its merge are two kernels, and a comparison has a third.
KERNELS = {"scan": 2, "scan_pair": 2, "scan_plain": 2, "compare_pair": 3, "sort": 2, "constant_pad_nd": 2}


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        tensors = torch.utils._pytree.tree_leaves((args, result))
        is_on_host = all(one.is_cpu for one in tensors if isinstance(one, torch.Tensor))
        if not (
            is_on_host or operator.is_view or "empty" in name or name in ("_unsafe_view", "scalar_tensor")
        ):
            self.names += [name] * KERNELS.get(name, 1)
        return result


def sampled(**options):
    return lambda x: lc.logprobs(lc.Logits(x.p, **options), x.ids)


def head(x, mask=None):
    return lc.logprobs(lc.Logits.from_hidden(x.p[:, :8], x.weight, mask=mask), x.ids)


# Each with its launches forward, and with the backward pass too. The name starts with the operator's.
CALLS = {
    "token_stats": (lambda x: lc.token_stats(x.p, x.ids, top_k=20, rank=True).logprob, 2, 8),
    "logprobs": (lambda x: lc.logprobs(x.p, x.ids), 2, 8),
    "entropy": (lambda x: lc.entropy(x.p), 2, 4),
    "topk_logprobs": (lambda x: lc.topk_logprobs(x.p, 20).values, 2, 11),
    "log_softmax": (lambda x: lc.log_softmax(x.p), 3, 7),
    "range_logprobs": (lambda x: ops.range_logprobs(x.p, [0, 1000, V]), 14, None),
    "kl_divergence": (lambda x: lc.kl_divergence(x.q, x.p), 2, 4),
    "js_divergence": (lambda x: lc.js_divergence(x.q, x.p), 6, 7),
    "total_variation": (lambda x: lc.total_variation(x.q, x.p), 6, 7),
    "pair_stats": (lambda x: lc.pair_stats(x.q, x.p, x.ids).kl, 2, 5),
    "pair_stats with top-k": (lambda x: lc.pair_stats(x.q, x.p, top_k=20).q_at_p_top, 3, 13),
    "logprobs at top-p": (sampled(top_p=0.9), 11, 20),
    "logprobs at top-k": (sampled(top_k=50), 11, 20),
    "logprobs under all filters": (sampled(top_k=50, top_p=0.9, min_p=0.01), 32, 41),
    "logprobs with a support": (lambda x: sampled(support=x.top.indices)(x), 20, 41),
    "logprobs with temperatures": (lambda x: sampled(temperature=x.temperatures)(x), 2, 8),
    "logprobs of two shards": (lambda x: lc.logprobs(list(x.p.chunk(2, -1)), x.ids), 7, 15),
    "kl_divergence from a list": (lambda x: lc.kl_divergence(x.top, x.p), 3, 19),
    "js_divergence to a list": (lambda x: lc.js_divergence(x.p, x.top, tail="renormalize"), 3, 19),
    "total_variation to a list": (lambda x: lc.total_variation(x.p, x.top), 3, 19),
    "kl_divergence from a list on the host": (lambda x: lc.kl_divergence(x.top_on_host, x.p), 5, 21),
}
# A head's launches grow with its slices.
HEADS = {
    "a head": (head, 4, 16),
    "a head with a mask on the host": (lambda x: head(x, x.mask_on_host), 13, 28),
}


@pytest.fixture(scope="module")
def worker():
    with process_with_operators() as process:
        yield process


def inputs(device, rows):
    p, q = (torch.zeros(rows, V, dtype=torch.bfloat16, device=device) for _ in range(2))
    top = TopK(torch.full((rows, 64), -5.0), torch.arange(64).repeat(rows, 1))
    return SimpleNamespace(
        p=p,
        q=q,
        weight=q.new_zeros((V, 8)),
        ids=top.indices[:, 0].contiguous().to(device),
        temperatures=torch.ones(rows, device=device),
        top=TopK(*(each.to(device) for each in top)),
        top_on_host=top,
        mask_on_host=torch.arange(rows) > 0,
    )


def launches_and_waits(call, x, backward=False):
    x.p.requires_grad_(backward)
    stand_in_device.waits.clear()
    with Launches() as seen:
        result = call(x)
        if backward:
            torch.autograd.grad(result, x.p, torch.empty_like(result))
    return seen.names, list(stand_in_device.waits)


def test_every_public_operator_has_a_budget():
    public = {name for one in (ops, losses) for name in one.__all__ if inspect.isfunction(getattr(one, name))}
    assert public - {name.split()[0] for name in CALLS} == {"as_logits", "build_info"}


@pytest.mark.parametrize("name", CALLS | HEADS)
@on_the_device
def test_the_launches_are_few_and_none_waits(name):
    call, *budgets = (CALLS | HEADS)[name]
    for backward, budget in zip((False, True), budgets, strict=True):
        if budget is not None:
            launches, waits = launches_and_waits(call, inputs(stand_in_device.NAME, 3), backward)
            assert len(launches) <= budget, launches
            assert waits == []


@on_the_device
def test_what_must_wait_waits_once():
    x = inputs(stand_in_device.NAME, 3)
    mask = x.mask_on_host.to(x.p.device)
    assert launches_and_waits(lambda _: difference(x.p, x.q), x)[1] == ["aten::copy_"]
    assert launches_and_waits(lambda _: head(x, mask), x, backward=True)[1] == ["aten::nonzero"]


@pytest.mark.parametrize("name", CALLS)
def test_the_launches_are_the_same_at_any_number_of_rows(name):
    call, _, backward = CALLS[name]
    few, many = (launches_and_waits(call, inputs("meta", rows), bool(backward))[0] for rows in (8, 32768))
    assert few == many
