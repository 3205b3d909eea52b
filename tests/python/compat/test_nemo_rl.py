"""The NeMo-RL adapter on real process groups, against plain float64 torch on the whole tensor."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import pad

from logitcheck.compat import nemo_rl
from support import truth
from support.objective import trainable, weighted_sum
from support.ranks import assert_same_on_all_ranks, collectives, grid, on_ranks, own_group

V = 96
EDGES = {1: [0, V], 2: [0, 41, V], 3: [0, 2, 2, V]}  # by the group's size


def bounds(group):
    return EDGES[group.size()][group.rank() : group.rank() + 2]


def named_bounds(group):
    return dict(zip(("vocab_start_index", "vocab_end_index"), bounds(group), strict=True))


def columns(tensor, group):
    return tensor[..., slice(*bounds(group))]


def context_part(tensor, group, lengths):
    """Of each sequence's 2n pieces, rank r has number r and then number 2n - 1 - r."""
    if group is None:
        return tensor
    pieces = [sequence.tensor_split(2 * group.size(), 1) for sequence in tensor.split(lengths, 1)]
    return torch.cat([each[index] for each in pieces for index in (group.rank(), -1 - group.rank())], 1)


def at(values, ids):
    return values.gather(-1, ids.unsqueeze(-1)).squeeze(-1)


def check(function, reference, whole, group, device, context=None, lengths=None):
    """Values, gradients and the number of collectives. `function` takes this rank's part of `whole`."""

    def own(tensor):
        return context_part(columns(tensor, group), context, lengths or whole.shape[1])

    local, leaf = trainable(own(whole), device), truth.leaf(whole)
    with collectives() as in_forward:
        actual = function(local)
    expected = reference(leaf)
    truth.assert_values(actual, expected)
    assert_same_on_all_ranks(group, actual)
    with collectives() as in_backward:
        weighted_sum(actual).backward()
    weighted_sum(expected).backward()
    copies_of_the_loss = 1 if context is None else context.size()
    truth.assert_gradient(local.grad, copies_of_the_loss * own(leaf.grad))
    assert (len(in_forward), len(in_backward)) == ((1, 0) if copies_of_the_loss == 1 else (2, 1))


def groups(group, device):
    """The context-parallel group and the tensor-parallel one. Four ranks are two by two."""
    return grid(device) if group.size() == 4 else (None, group)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(1, 2, 3)
def test_the_classes(group, device, dtype):
    whole = truth.model_like(2, 7, V, dtype=dtype)
    target, ids = truth.random_ids(V, 2, 7), truth.random_ids(V, 2, 7, 3).repeat(1, 1, 2)
    target[0, :2] = torch.tensor([0, V - 1])
    placed = target.to(device)
    for function, reference in [
        (
            lambda x: nemo_rl.ChunkedDistributedEntropy.apply(x, 3, group),
            lambda x: (x.softmax(-1) * x.log_softmax(-1)).sum(-1),
        ),
        (
            lambda x: nemo_rl.DistributedLogprob.apply(x, placed, *bounds(group), group),
            lambda x: at(x.log_softmax(-1), target),
        ),
        (
            lambda x: nemo_rl.DistributedLogprob.apply(x[1], placed[1], *bounds(group), group, False),
            lambda x: at(x.log_softmax(-1), target)[1],
        ),
        (
            lambda x: nemo_rl.ChunkedDistributedLogprob.apply(x, placed, *bounds(group), 3, group),
            lambda x: at(x.log_softmax(-1), target),
        ),
        (
            lambda x: nemo_rl.ChunkedDistributedGatherLogprob.apply(
                x, ids.to(device), *bounds(group), 3, group
            ),
            lambda x: x.log_softmax(-1).gather(-1, ids),
        ),
    ]:
        check(function, reference, whole, group, device)


@on_ranks(2)
def test_masked_logits_padding_ids_and_inference_only(group, device):
    whole, target = truth.model_like(1, 4, V), torch.tensor([[3, -100, 40, 95]])
    whole[..., 38:44] = -torch.inf  # around the edge between the ranks
    expected = truth.token_stats(whole, target)
    local, target = trainable(columns(whole, group), device), target.to(device)

    minus_entropy = nemo_rl.ChunkedDistributedEntropy.apply(local, None, group, True)
    truth.assert_values(minus_entropy, -expected.entropy)
    assert not minus_entropy.requires_grad
    assert not nemo_rl.ChunkedDistributedLogprob.apply(
        local, target, *bounds(group), 2, group, True
    ).requires_grad

    logprobs = nemo_rl.DistributedLogprob.apply(local.double(), target, *bounds(group), group)
    truth.assert_values(logprobs, expected.logprob)
    logprobs.sum().backward()
    assert not local.grad[0, 1].any()
    raw = nemo_rl.gather_logits_at_global_indices(local, target[..., None], group, **named_bounds(group))
    assert raw.flatten().tolist() == [whole[0, 0, 3], 0, -torch.inf, whole[0, 3, 95]]


@on_ranks(1, 3)
def test_an_id_beyond_the_vocabulary_is_never_an_ordinary_value(group, device):
    local, ids = (
        columns(torch.zeros(1, 2, V, device=device), group),
        torch.tensor([[[V - 1], [V]]], device=device),
    )
    for call in [
        lambda: nemo_rl.ChunkedDistributedGatherLogprob.apply(local, ids, *bounds(group), None, group),
        lambda: nemo_rl.gather_logits_at_global_indices(local, ids, group, **named_bounds(group)),
    ]:
        if device == "cuda":
            assert call().isnan().flatten().tolist() == [False, True]
            continue
        with pytest.raises(IndexError, match="token id 96 is outside the vocabulary of 96"):
            call()


@pytest.mark.parametrize("second_start", [0, 9])
@on_ranks(2)
def test_columns_that_overlap_or_leave_a_gap_are_refused(group, device, second_start):
    local, start = torch.zeros(1, 2, 8, device=device), second_start * group.rank()
    target = torch.tensor([[0, 7]], device=device)
    for call in [
        lambda: nemo_rl.DistributedLogprob.apply(local, target, start, start + 8, group),
        lambda: nemo_rl.distributed_vocab_topk(
            local, 3, group, vocab_start_index=start, vocab_end_index=start + 8
        )[0],
    ]:
        if device == "cuda":
            assert call().isnan().all()
            continue
        with pytest.raises(ValueError, match="must follow each other from 0"):
            call()


@on_ranks(2)
def test_one_ranks_width_may_change_between_calls(group):
    for total in (10, 25):
        start, end = [0, 4, total][group.rank() : group.rank() + 2]
        actual = nemo_rl.DistributedLogprob.apply(
            torch.zeros(1, end - start), torch.tensor([9]), start, end, group
        )
        truth.assert_values(actual, -torch.tensor([total]).double().log())


@pytest.mark.parametrize("k", [1, 7, V + 4])
@on_ranks(1, 2, 3)
def test_top_k(group, device, k):
    whole = truth.model_like(2, 3, V).round().bfloat16()
    whole[0, 0, :-2] = -torch.inf
    whole[1, 2, 50] = torch.nan
    with collectives() as sent:
        local = trainable(columns(whole, group), device)
        values, ids = nemo_rl.distributed_vocab_topk(local, k, group, **named_bounds(group), chunk_size=2)
    assert (len(sent), values.dtype, ids.dtype, values.requires_grad) == (
        1,
        torch.float32,
        torch.int64,
        False,
    )
    assert_same_on_all_ranks(group, values, ids)
    expected = whole.float().flatten(0, 1)[:-1].sort(descending=True, stable=True)
    assert torch.equal(values.cpu().flatten(0, 1)[:-1], expected.values[:, :k])
    assert torch.equal(ids.cpu().flatten(0, 1)[:-1], expected.indices[:, :k])
    assert values[1, 2].isnan().all()
    assert 0 <= ids.min() <= ids.max() < V


@on_ranks(1, 3, 4)
def test_gathered_logits(group, device):
    context, group = groups(group, device)
    ids = truth.random_ids(V, 2, 6, 3).repeat(1, 1, 2)

    def function(x):
        return nemo_rl.gather_logits_at_global_indices(
            x, ids.to(device), group, context, **named_bounds(group)
        )

    check(function, lambda x: x[:, :6].gather(-1, ids), truth.model_like(2, 8, V), group, device, context)


def test_gathered_logits_without_a_group(device):
    logits, ids = (
        truth.model_like(2, 3, V, dtype=torch.bfloat16).to(device),
        truth.random_ids(V, 2, 3, 4).to(device),
    )
    actual = nemo_rl.gather_logits_at_global_indices(logits, ids, vocab_start_index=0, vocab_end_index=V)
    assert truth.same_bits(actual, logits.gather(-1, ids).float())


@pytest.mark.parametrize("length", [12, 9])
@on_ranks(1, 2, 4)
def test_next_token_logprobs(group, device, length):
    context, group = groups(group, device)
    target = truth.random_ids(V, 2, length)
    unused = SimpleNamespace(top_k=None, top_p=1.0, temperature=0.5)

    def function(x):
        arguments = (*bounds(group), group, False, context, 4, unused)
        return nemo_rl.from_parallel_logits_to_logprobs(x, target.to(device), *arguments)

    def reference(x):
        return at(x.log_softmax(-1)[:, : length - 1], target[:, 1:])

    check(function, reference, truth.model_like(2, 12, V), group, device, context)


@on_ranks(4)
def test_three_context_parallel_ranks(world):
    context, alone = own_group(((0, 1, 2),), "cpu"), own_group(((0,), (1,), (2,)), "cpu")
    if context is None:
        return
    target = truth.random_ids(V, 2, 11)
    check(
        lambda x: nemo_rl.from_parallel_logits_to_logprobs(x, target, 0, V, alone, cp_group=context),
        lambda x: at(x.log_softmax(-1)[:, :10], target[:, 1:]),
        truth.model_like(2, 12, V),
        alone,
        "cpu",
        context,
    )


@pytest.mark.parametrize("pre_rolled", [False, True])
@pytest.mark.parametrize("tail", [0, 4])
@on_ranks(1, 4)
def test_packed_sequences(group, device, tail, pre_rolled):
    context, group = groups(group, device)
    lengths, unpacked = [8, 4, 0, 12, tail], 10  # the longest is cut, and the tail belongs to no sequence
    offsets = torch.tensor([0, *lengths[:-1]]).cumsum(0).int().to(device)
    target = given = truth.random_ids(V, 1, sum(lengths))
    if pre_rolled:
        rolled = torch.cat([sequence.roll(-1, 1) for sequence in target.split(lengths, 1)], 1)
        given = context_part(rolled, context, lengths)

    def function(x):
        arguments = (offsets, unpacked, *bounds(group), group, False, context, None, None, pre_rolled)
        return nemo_rl.from_parallel_logits_to_logprobs_packed_sequences(x, given.to(device), *arguments)

    def reference(x):
        sequences = list(zip(x[0].log_softmax(-1).split(lengths), target[0].split(lengths), strict=True))
        return torch.stack(
            [pad(at(p[:-1], ids[1:]), (0, unpacked))[: unpacked - 1] for p, ids in sequences[:-1]]
        )

    check(function, reference, truth.model_like(1, sum(lengths), V), group, device, context, lengths)


@on_ranks(4)
def test_no_tensor_parallel_group_is_the_default_group(group):
    actual = nemo_rl.ChunkedDistributedEntropy.apply(torch.zeros(1, 1, 5), None, None)
    truth.assert_values(actual, -torch.tensor([[5.0 * group.size()]]).double().log())


@on_ranks(2)
def test_what_is_refused_before_any_collective(group):
    x, target = torch.zeros(1, 6, 8), torch.zeros(1, 6, dtype=torch.int64)
    own = (8 * group.rank(), 8 * group.rank() + 8, group)
    plain, packed = (
        nemo_rl.from_parallel_logits_to_logprobs,
        nemo_rl.from_parallel_logits_to_logprobs_packed_sequences,
    )
    top_p, top_k = SimpleNamespace(top_k=None, top_p=90), SimpleNamespace(top_k=-5, top_p=1.0)
    offsets = torch.tensor([0, 6])
    for call, error, message in [
        (lambda: plain(x, target, *own, sampling_params=top_p), ValueError, "top_p must be between"),
        (lambda: packed(x, target, offsets, 6, *own, sampling_params=top_k), ValueError, "top_k must be"),
        (lambda: plain(x, target, 0, 7, group), ValueError, "has 8 columns, but its ids run from 0 to 7"),
        (lambda: plain(x[:, :5], target, *own), ValueError, "cover 6 positions, but the logits only 5"),
        (lambda: plain(x[:, :3], target, *own, cp_group=group), ValueError, "multiple of 4, got 6"),
        (lambda: plain(x[0], target, *own), ValueError, "must have 3 axes"),
        (lambda: packed(x, target, offsets + 1, 6, *own), ValueError, "must rise from 0 to at most 6"),
        (lambda: packed(x, target[:, :4], offsets, 6, *own), ValueError, r"a target of shape \[1, 6\]"),
    ]:
        with collectives() as sent, pytest.raises(error, match=message):
            call()
        assert sent == [], message


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("distributed_vocab_topk", "L, k, tp_group, *, S, E, chunk_size=None"),
        (
            "gather_logits_at_global_indices",
            "L, global_indices, tp_group=None, cp_group=None, *, S, E, chunk_size=None",
        ),
        (
            "from_parallel_logits_to_logprobs",
            "L, target, S, E, tp_group, inference_only=False, cp_group=None, chunk_size=None, "
            "sampling_params=None",
        ),
        (
            "from_parallel_logits_to_logprobs_packed_sequences",
            "L, target, cu_seqlens_padded, unpacked_seqlen, S, E, group, inference_only=False, "
            "cp_group=None, chunk_size=None, sampling_params=None, target_is_pre_rolled=False",
        ),
    ],
)
def test_parameters_have_nemo_rls_names(name, expected):
    parameters = inspect.signature(getattr(nemo_rl, name)).parameters.values()
    actual = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    names = {"L": "vocab_parallel_logits", "S": "vocab_start_index", "E": "vocab_end_index"}
    assert str(actual) == f"({expected.translate(str.maketrans(names))})"
