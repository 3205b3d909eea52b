"""DTensors as logits, ids and LM heads, against float64 on the whole tensor."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.functional import linear

import logitcheck as lc
from logitcheck.ops.comparing import comparison_table
from support import objective, truth
from support.objective import exact_head, weighted_sum
from support.ranks import assert_same_on_all_ranks, collectives, grid, on_ranks

ROWS = (4, 3)


def spread(tensor, mesh, *placements):
    local = tensor.detach().to(mesh.device_type, copy=True).requires_grad_(tensor.is_floating_point())
    return distribute_tensor(local, mesh, placements, src_data_rank=None)


def square_mesh(device):
    return DeviceMesh.from_group(list(grid(device)), device, [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))


def assert_gradients(dtensors, leaves):
    for dtensor, leaf in zip(dtensors, leaves, strict=True):
        truth.assert_gradient(dtensor.grad.full_tensor(), leaf.grad)


def check_logits(mesh, placement, width, step=objective.results):
    wholes = [truth.model_like(*ROWS, width, seed=seed) for seed in (0, 1)]
    sides, leaves = [spread(whole, mesh, placement) for whole in wholes], list(map(truth.leaf, wholes))
    targets = truth.random_ids(width, *ROWS)
    actual = step(*sides, spread(targets, mesh, Replicate()))
    expected = objective.true_results(*leaves, targets)
    objective.assert_results(actual, expected)
    assert_same_on_all_ranks(mesh.get_group(), *actual[0], actual[1])
    objective.loss(*actual).backward()
    objective.loss(*expected).backward()
    assert_gradients(sides, leaves)


# Over four ranks, 5 columns are split 2 + 2 + 1 + 0.
@pytest.mark.parametrize(
    ("placement", "width"), [(Shard(2), 101), (Shard(-1), 5), (Replicate(), 101)], ids=str
)
@on_ranks(1, 2, 3, 4, nccl_only=True)
def test_values_and_gradients(group, device, placement, width):
    check_logits(DeviceMesh.from_group(group, device), placement, width)


@pytest.mark.slow
@on_ranks(1, 2, nccl_only=True)
def test_compiled(group, device):
    torch.compiler.reset()
    step = torch.compile(objective.results, backend="aot_eager", fullgraph=True)
    check_logits(DeviceMesh.from_group(group, device), Shard(2), 101, step)


@on_ranks(1, 3, nccl_only=True)
def test_log_softmax_is_a_dtensor_with_minus_infinity_for_padding(group, device):
    whole = truth.model_like(*ROWS, 101)
    logits, leaf = spread(whole, DeviceMesh.from_group(group, device), Shard(2)), truth.leaf(whole)
    with collectives() as sent:
        result = lc.log_softmax(lc.Logits(logits, vocab_size=60))
    assert (len(sent), result.placements, result.shape) == (1, logits.placements, whole.shape)
    actual, expected = result.full_tensor(), truth.log_softmax(leaf, vocab_size=60)
    truth.assert_values(actual[..., :60], expected)
    assert actual[..., 60:].isneginf().all()
    weighted_sum(actual[..., :60]).backward()
    weighted_sum(expected).backward()
    assert_gradients([logits], [leaf])


@on_ranks(4, nccl_only=True)
def test_a_mesh_that_also_splits_the_rows_gives_each_rank_its_own(world, device):
    mesh = square_mesh(device)
    whole, targets = truth.model_like(*ROWS, 101), truth.random_ids(101, *ROWS)
    temperature = torch.linspace(0.6, 2, 12).view(ROWS)
    logits, leaf = spread(whole, mesh, Shard(0), Shard(2)), truth.leaf(whole)
    own_temperature, own_targets = (
        spread(x, mesh, Shard(0), Replicate()).detach() for x in (temperature, targets)
    )
    actual = lc.logprobs(lc.Logits(logits, temperature=own_temperature), own_targets)
    expected = truth.token_stats(leaf, targets, temperature=temperature).logprob
    truth.assert_values(actual, expected.chunk(2)[mesh.get_local_rank("dp")])
    actual.sum().backward()
    expected.sum().backward()
    assert_gradients([logits], [leaf])


@pytest.mark.parametrize("hidden_is_plain", [True, False])
@on_ranks(1, 3, nccl_only=True)
def test_a_head(group, device, hidden_is_plain):
    mesh, wholes = DeviceMesh.from_group(group, device), exact_head(ROWS, 101)
    hidden = (
        objective.trainable(wholes[0], device) if hidden_is_plain else spread(wholes[0], mesh, Replicate())
    )
    parameters, leaves = (
        [spread(whole, mesh, Shard(0)) for whole in wholes[1:]],
        list(map(truth.leaf, wholes)),
    )
    actual = lc.entropy(lc.Logits.from_hidden(hidden, *parameters))
    expected = truth.token_stats(linear(*leaves)).entropy
    truth.assert_values(actual, expected)
    weighted_sum(actual).backward()
    weighted_sum(expected).backward()
    assert_gradients(parameters, leaves[1:])
    truth.assert_gradient(hidden.grad if hidden_is_plain else hidden.grad.full_tensor(), leaves[0].grad)


@pytest.mark.parametrize("vocabulary", [Shard(0), Replicate()], ids=str)
@on_ranks(4, nccl_only=True)
def test_a_head_sums_its_gradient_over_the_ranks_that_split_the_rows(world, device, vocabulary):
    mesh, wholes = square_mesh(device), exact_head(ROWS, 101)
    tensors = [spread(wholes[0], mesh, Shard(0), Replicate())]
    tensors += [spread(whole, mesh, Replicate(), vocabulary) for whole in wholes[1:]]
    leaves = list(map(truth.leaf, wholes))
    actual = lc.entropy(lc.Logits.from_hidden(*tensors))
    expected = truth.token_stats(linear(*leaves)).entropy
    truth.assert_values(actual, expected.chunk(2)[mesh.get_local_rank("dp")])
    actual.sum().backward()
    expected.sum().backward()
    assert_gradients(tensors, leaves)


@on_ranks(4)
def test_placements_that_would_give_wrong_numbers_are_refused(world):
    mesh, (hidden, weight, _) = square_mesh("cpu"), exact_head(ROWS, 100)
    tp, dp, logits = mesh["tp"], mesh["dp"], linear(hidden, weight)
    shard, head = lc.VocabShard(tp.get_group(), 50), lc.Logits.from_hidden
    for call, message in [
        (lambda: lc.entropy(DTensor.from_local(logits, tp, [Partial()])), "sharded or replicated"),
        (lambda: lc.entropy(spread(logits, mesh, Shard(2), Shard(2))), "only one mesh axis"),
        (lambda: lc.Logits(spread(logits, tp, Shard(2)), shard=shard), "leave shard= out"),
        (
            lambda: lc.kl_divergence(*[spread(logits, each, Shard(2)) for each in (tp, dp)]),
            "one process group",
        ),
        (lambda: head(hidden, spread(weight, tp, Shard(1))), "first axis only"),
        (lambda: head(spread(hidden, tp, Shard(0)), spread(weight, tp, Shard(0))), "same whole rows"),
        (lambda: head(spread(hidden, tp, Shard(0)), weight[:50], shard=shard), "same whole rows"),
        (lambda: head(spread(hidden, dp, Shard(2)), weight[:, :6]), "same whole rows"),
    ]:
        with collectives() as sent, pytest.raises(ValueError, match=message):
            call()
        assert sent == [], message


@on_ranks(2)
def test_ranks_with_different_rows_of_hidden_are_refused(group, device):
    hidden, weight, _ = (each.to(device) for each in exact_head(ROWS, 101))
    sharded = spread(weight, DeviceMesh.from_group(group, device), Shard(0))
    rank, whole = group.rank(), linear(hidden, weight)
    rounded = lc.Logits.from_hidden(hidden * (1 + rank / 256), sharded)
    assert lc.entropy(rounded).isfinite().all()
    own = hidden.clone()
    own[2, 1] = hidden[2 + rank, 1]
    logits = lc.Logits.from_hidden(own, sharded)
    for call in (lambda: lc.entropy(logits), lambda: lc.kl_divergence(whole, logits)):
        if device == "cpu":
            with pytest.raises(ValueError, match="different rows of hidden"):
                call()
        else:
            assert call().isnan().all()


@on_ranks(2)
def test_forward_mode_over_ranks(group, device):
    x, tangent = (truth.model_like(*ROWS, 100, seed=seed) for seed in (0, 1))
    shard, ids = lc.VocabShard(group, 50), truth.random_ids(100, *ROWS)
    local = [(each.chunk(2, -1)[group.rank()].to(device),) for each in (x, tangent)]
    pushed = torch.func.jvp(lambda z: lc.logprobs(lc.Logits(z, shard=shard), ids.to(device)), *local)[1]
    expected = torch.func.jvp(
        lambda z: truth.token_stats(z, ids).logprob, (x.double(),), (tangent.double(),)
    )[1]
    truth.assert_gradient(pushed, expected)


@on_ranks(3)
def test_a_comparison_takes_one_collective(group, device):
    p, q = (truth.model_like(*ROWS, 101, seed=seed).to(device) for seed in (0, 1))
    sharded = lc.Logits(spread(p, DeviceMesh.from_group(group, device), Shard(2)).detach())
    with collectives() as made:
        found = comparison_table(sharded, lc.Logits(q), None, 40, 40, 0)
    assert len(made) == 1
    whole = comparison_table(lc.Logits(p), lc.Logits(q), None, 40, 40, 0)
    torch.testing.assert_close(found, whole, atol=1e-5, rtol=1e-4)
