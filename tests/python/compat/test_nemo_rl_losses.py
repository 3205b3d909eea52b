"""NeMo-RL's filtered logprobs, its distillation and its fused head, and Liger's loss, against float64."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import linear

from logitcheck.compat import liger, nemo_rl
from support import loss_truth, truth
from support.objective import exact_head, trainable, weighted_sum
from support.ranks import on_ranks

V = 96
P, Q = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4]]).log()


def own(tensor, group, axis=-1):
    return tensor.chunk(group.size(), axis)[group.rank()]


def bounds(group):
    return V // group.size() * group.rank(), V // group.size() * (group.rank() + 1)


def check(function, reference, whole, group, device):
    local, leaf = trainable(own(whole, group), device), truth.leaf(whole)
    actual, expected = function(local), reference(leaf)
    truth.assert_values(actual, expected)
    for values in (actual, expected):
        weighted_sum(values.where(values.isfinite(), 0)).backward()
    truth.assert_gradient(local.grad, own(leaf.grad, group))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 0.9), (60, 1.0), (20, 0.7), (V + 5, 0.9), (-1, 1.0)])
@on_ranks(2)
def test_filtered_logprobs(group, device, top_k, top_p):
    whole, tokens = truth.model_like(1, 7, V, dtype=torch.bfloat16), truth.random_ids(V, 1, 7)
    tokens[0, 1:4] = whole[0, :3].argmax(-1)
    placed, params = tokens.to(device), SimpleNamespace(top_k=top_k, top_p=top_p, temperature=0.5)
    options = {"top_k": None if top_k == -1 else top_k, "top_p": top_p}
    for function in (
        lambda x: nemo_rl.DistributedLogprobWithSampling.apply(x[:, :-1], placed[:, 1:], group, top_k, top_p),
        lambda x: nemo_rl.from_parallel_logits_to_logprobs(
            x, placed, *bounds(group), group, sampling_params=params
        ),
        lambda x: nemo_rl.from_parallel_logits_to_logprobs_packed_sequences(
            x, placed, torch.tensor([0, 7]), 7, *bounds(group), group, sampling_params=params
        ),
    ):
        check(
            function,
            lambda x: loss_truth.token_stats(x[:, :-1], tokens[:, 1:], **options).logprob,
            whole,
            group,
            device,
        )


@on_ranks(2)
def test_cross_entropy_and_global_indices(group, device):
    whole, teacher = truth.model_like(2, 2, 3, V).double()
    target, ids = trainable(own(teacher, group), device), truth.random_ids(V, 2, 3, 4)
    check(
        lambda x: nemo_rl.DistributedCrossEntropy.apply(x, target, group),
        lambda x: -(teacher.softmax(-1) * x.log_softmax(-1)).sum(-1),
        whole.float(),
        group,
        device,
    )
    assert target.grad is None
    rest = dict(zip(("vocab_start_index", "vocab_end_index"), bounds(group), strict=True))
    rest |= {"chunk_size": 2, "tp_group": group}
    for named in ({"global_indices": ids.to(device)}, {"target": ids.to(device)}):
        values = nemo_rl.ChunkedDistributedGatherLogprob.apply(target, **named, **rest)
        truth.assert_values(values, teacher.log_softmax(-1).gather(-1, ids))


@pytest.mark.parametrize(
    ("forward_weight", "zero_outside", "expected"),
    [
        (0.5, False, [0.175579, -0.279608, 0.279608, 0, 0]),
        (1, True, [1.381092, -0.525, -0.175, 0.3, 0.4]),
        (0, True, [68.963312, -7.079589, -13.918384, 8.949815, 12.048159]),
    ],
)
def test_worked_distillation_losses(forward_weight, zero_outside, expected):
    student, ids = trainable(Q, "cpu"), torch.tensor([0, 1])
    given = (each.expand(1, 2, -1) for each in (student, P[ids], ids))
    q, p, minus_entropy = nemo_rl.get_distillation_topk_logprobs_from_logits(
        *given, zero_outside, zero_outside
    )
    forward, reverse = (p.exp() * (p - q)).sum(), (q.exp() * (q - p)).sum()
    if zero_outside:  # where the teacher's logprob is -100
        reverse = reverse + minus_entropy.sum() - (q.exp() * q).sum() + 100 * (1 - q.exp().sum())
    loss = forward_weight * forward + (1 - forward_weight) * reverse
    loss.backward()
    assert [loss.item(), *student.grad.tolist()] == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("zero_outside", [False, True])
@on_ranks(2, nccl_only=True)
def test_sharded_distillation(group, device, zero_outside):
    whole, top = truth.model_like(2, 4, V), truth.model_like(2, 4, V, seed=1).topk(5)

    def ours(x, *parallel):
        flags = zero_outside, zero_outside
        q, p, minus_entropy = nemo_rl.get_distillation_topk_logprobs_from_logits(x, *top, *flags, *parallel)
        truth.assert_values(p, top.values.double().log_softmax(-1)[:, :-1])
        return q + minus_entropy[..., None] if zero_outside else q

    def exact(x):
        stats = truth.token_stats(x, top.indices)
        return (stats.logprob - stats.entropy[..., None] if zero_outside else stats.logprob.log_softmax(-1))[
            :, :-1
        ]

    check(lambda x: ours(x, group.rank(), group), exact, whole, group, device)
    mesh = DeviceMesh.from_group(group, device, mesh_dim_names=("tp",))
    truth.assert_values(ours(distribute_tensor(whole, mesh, [Shard(2)], src_data_rank=None)), exact(whole))


@on_ranks(1, 2)
def test_logprobs_from_hidden_states(group, device):
    given, tokens = exact_head((6, 2), V)[:2], truth.random_ids(V, 2, 6)
    tensors, leaves = [trainable(own(each, group, 0), device) for each in given], list(map(truth.leaf, given))
    actual = nemo_rl.from_parallel_hidden_states_to_logprobs(
        *tensors, False, tokens.to(device), *bounds(group), group
    )
    expected = truth.token_stats(linear(*leaves).transpose(0, 1)[:, :-1], tokens[:, 1:]).logprob
    truth.assert_values(actual, expected)
    for values in (actual, expected):
        weighted_sum(values).backward()
    for tensor, leaf in zip(tensors, leaves, strict=True):
        truth.assert_gradient(tensor.grad, own(leaf.grad, group, 0))


@pytest.mark.parametrize("labels", [None, [4, -1, -1, 0, 2], [-1] * 5])
@pytest.mark.parametrize("beta", [0, 0.1, 1])
def test_ligers_fused_jsd(device, beta, labels):
    given = [*(each[:, :7] for each in exact_head((5,), V)[:2]), *exact_head((5,), V, seed=1)[:2]]
    tensors, leaves = [trainable(each, device) for each in given], list(map(truth.leaf, given))
    labels = labels and torch.tensor(labels, device=device)
    actual = liger.LigerFusedLinearJSD(beta, ignore_index=-1, temperature=2)(*tensors, labels)
    logq, logp = (truth.log_softmax(linear(*head), temperature=2) for head in (leaves[:2], leaves[2:]))
    rows = loss_truth.js(logp, logq, beta)[slice(None) if labels is None else labels.cpu() >= 0]
    expected = rows.sum() / max(len(rows), 1)
    truth.assert_kl(actual, expected)
    loss_truth.assert_gradients([actual], [expected], tensors[:2], leaves[:2])
    assert tensors[2].grad is tensors[3].grad is None
