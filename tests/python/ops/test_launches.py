"""What each operator asks of a device. Meta tensors hold no values, so a call that would wait raises."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import logitcheck as lc
from logitcheck.ops import TopK

V = 151936
# A scan and its merge are two kernels, and a comparison has a third.
KERNELS = {"scan": 2, "scan_pair": 2, "scan_plain": 2, "compare_pair": 3, "sort": 2, "constant_pad_nd": 2}


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name or name in ("_unsafe_view", "scalar_tensor")):
            self.names += [name] * KERNELS.get(name, 1)
        return result


def filtered(**options):
    return lambda p, q, ids, top: lc.logprobs(lc.Logits(p, **options), ids)


# Each with its budget forward, and with the backward pass too.
CALLS = {
    "token_stats": (lambda p, q, ids, top: lc.token_stats(p, ids, top_k=20, rank=True).logprob, 2, 8),
    "logprobs": (lambda p, q, ids, top: lc.logprobs(p, ids), 2, 8),
    "entropy": (lambda p, q, ids, top: lc.entropy(p), 2, 4),
    "topk_logprobs": (lambda p, q, ids, top: lc.topk_logprobs(p, 20).values, 2, 11),
    "log_softmax": (lambda p, q, ids, top: lc.log_softmax(p), 3, 7),
    "kl_divergence": (lambda p, q, ids, top: lc.kl_divergence(q, p), 2, 4),
    "js_divergence": (lambda p, q, ids, top: lc.js_divergence(q, p), 6, 7),
    "total_variation": (lambda p, q, ids, top: lc.total_variation(q, p), 6, 7),
    "pair_stats": (lambda p, q, ids, top: lc.pair_stats(q, p, ids).kl, 2, 5),
    "top_p": (filtered(top_p=0.9), 11, 20),
    "top_k": (filtered(top_k=50), 11, 20),
    "all filters": (filtered(top_k=50, top_p=0.9, min_p=0.01), 32, 41),
    "support": (lambda p, q, ids, top: lc.logprobs(lc.Logits(p, support=top.indices), ids), 20, 41),
    "top-k teacher": (lambda p, q, ids, top: lc.kl_divergence(top, p), 83, 109),
}


def launches(call, rows, backward):
    with torch.device("meta"):
        p, q = torch.empty(2, rows, V, dtype=torch.bfloat16)
        ids = torch.empty(rows, 64, dtype=torch.int64)
        inputs = p.requires_grad_(backward), q, ids[:, 0].contiguous(), TopK(ids.float(), ids)
    with Launches() as seen:
        result = call(*inputs)
        if backward:
            torch.autograd.grad(result, p, torch.empty_like(result))
    return seen.names


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_the_launches_are_few_at_any_number_of_rows_and_none_waits(name, backward):
    call, *budgets = CALLS[name]
    few, many = (launches(call, rows, backward) for rows in (8, 32768))
    assert few == many
    assert len(many) <= budgets[backward], many
