"""The filters and the losses over process groups, against float64 on the whole tensor."""

from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import linear

import logitcheck as lc
from support import distillation, loss_truth, truth
from support.objective import exact_head, trainable, weighted_sum
from support.ranks import assert_same_on_all_ranks, collectives, on_ranks, own_part

V, ROWS = 301, (2, 3)
WIDTHS = {2: [40, V - 40], 3: [2, 0, V - 2]}


def whole_pair():
    p, q = truth.model_like(2, *ROWS, V)
    q[0] = q[0].round()  # ties across the ranks
    p[1, 0, :60] = q[1, 0, :60] = -torch.inf  # all of one rank's columns
    return p, q


def check(group, actual, expected):
    distillation.assert_results(actual, expected)
    assert_same_on_all_ranks(group, *actual)
    for results in (actual, expected):
        weighted_sum(torch.stack(results)).backward()


def check_shards(group, device, wrap):
    def step(p, q, targets):
        return distillation.results(*(partial(lc.Logits, x, shard=shard) for x in (p, q)), targets)

    widths, targets = WIDTHS[group.size()], 60 + truth.random_ids(V - 60, *ROWS)
    shard, leaves = lc.VocabShard.from_widths(group, widths), list(map(truth.leaf, whole_pair()))
    sides = [trainable(own_part(each, widths, group), device) for each in whole_pair()]
    check(group, wrap(step)(*sides, targets.to(device)), distillation.true_results(*leaves, targets))
    for side, leaf in zip(sides, leaves, strict=True):
        truth.assert_gradient(side.grad, own_part(leaf.grad, widths, group))


@on_ranks(2, 3)
def test_uneven_shards(group, device):
    check_shards(group, device, lambda step: step)


@pytest.mark.slow
@on_ranks(2, nccl_only=True)
def test_compiled(group, device):
    torch.compiler.reset()
    check_shards(group, device, partial(torch.compile, backend="aot_eager", fullgraph=True))


@on_ranks(2, nccl_only=True)
def test_dtensors(group, device):
    mesh, targets = DeviceMesh.from_group(group, device), 60 + truth.random_ids(V - 60, *ROWS)
    sides = [
        distribute_tensor(trainable(x, device), mesh, [Shard(2)], src_data_rank=None) for x in whole_pair()
    ]
    leaves = list(map(truth.leaf, whole_pair()))
    actual = distillation.results(*(partial(lc.Logits, each) for each in sides), targets.to(device))
    check(group, actual, distillation.true_results(*leaves, targets))
    for side, leaf in zip(sides, leaves, strict=True):
        truth.assert_gradient(side.grad.full_tensor(), leaf.grad)


@on_ranks(2)
def test_masked_heads(group, device):
    widths, targets, mask = WIDTHS[2], truth.random_ids(V, *ROWS), torch.tensor([[1, 0, 1], [0, 1, 1]])
    teacher, student = exact_head(ROWS, V, seed=1)[:2], exact_head(ROWS, V)[:2]
    given = [*teacher, *(each[..., :7] for each in student)]

    def own(tensors):
        return [own_part(each, widths, group, 0) if each.ndim == 2 else each for each in tensors]

    tensors, leaves = [trainable(each, device) for each in own(given)], list(map(truth.leaf, given))
    head = partial(lc.Logits.from_hidden, mask=mask, shard=lc.VocabShard.from_widths(group, widths))
    actual = distillation.results(
        partial(head, *tensors[:2]), partial(head, *tensors[2:]), targets.to(device)
    )
    expected = distillation.true_results(linear(*leaves[:2]), linear(*leaves[2:]), targets)
    check(group, actual, [each * mask for each in expected])
    for tensor, gradient in zip(tensors, own([leaf.grad for leaf in leaves]), strict=True):
        truth.assert_gradient(tensor.grad, gradient)


@on_ranks(2)
def test_the_collectives_and_the_kept_set(group, device):
    whole, top = whole_pair()[1].bfloat16(), lc.topk_logprobs(whole_pair()[0].to(device), 5)
    local = trainable(own_part(whole, WIDTHS[2], group), device)
    logits = partial(lc.Logits, local, shard=lc.VocabShard.from_widths(group, WIDTHS[2]))
    for count, call in [
        (1, lambda: lc.entropy(logits(support=top.indices))),
        (1, lambda: lc.kl_divergence(top, logits())),
        (1, lambda: lc.pair_stats(logits(), logits(), top.indices).kl),
        (2, lambda: lc.js_divergence(logits(), logits())),
        (2, lambda: lc.entropy(logits(top_k=9, min_p=0.1))),
        (4, lambda: lc.entropy(logits(top_p=0.9))),
    ]:
        with collectives() as sent:
            call().sum().backward()
        assert len(sent) == count
    masked = loss_truth.filtered(whole, top_p=0.9)[0].to(device, torch.bfloat16)
    assert torch.equal(lc.log_softmax(logits(top_p=0.9)).isinf(), own_part(masked, WIDTHS[2], group).isinf())
    assert lc.compare(logits(top_p=0.9), masked).passed
    assert lc.compare(logits(top_p=0.9), whole.to(device)).causes[0].kind == "filter"
