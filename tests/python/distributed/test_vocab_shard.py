"""`VocabShard` on real process groups, against float64 on the whole tensor."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import linear

import logitcheck as lc
from logitcheck import ops
from logitcheck.ops import head
from support import objective, truth
from support.objective import exact_head, trainable, weighted_sum
from support.ranks import assert_same_on_all_ranks, collectives, grid, on_ranks, own_part

ROWS, V = (2, 5), 600

# The columns at which the second and third ranks start, and the size of the real vocabulary.
LAYOUTS = {
    "uneven": ((257, 411), V),
    "first empty": ((0, 300), V),
    "last empty": ((V, V), V),
    "narrower than k": ((2, 3), V),
    "all padding": ((420, 500), 400),
}


def layout(group, name="uneven"):
    """Every rank's width, this rank's shard, and the vocabulary's size."""
    cuts, vocab_size = LAYOUTS[name]
    widths = torch.tensor([0, *cuts[: group.size() - 1], V]).diff().tolist()
    return widths, lc.VocabShard(group, widths[group.rank()]), vocab_size


def small_slices():
    return mock.patch.object(head, "_SLICE_LIMITS", {"cpu": (4, 1024), "cuda": (4, 1024)})


def check_step(group, device, p, q, widths, shard, step=objective.results, **options):
    targets = truth.random_ids(options.get("vocab_size", V), *p.shape[:-1])
    targets.view(-1)[1::4] = -100
    local = [trainable(own_part(whole, widths, group), device) for whole in (p, q)]
    leaves = [truth.leaf(whole) for whole in (p, q)]
    actual = step(*[lc.Logits(tensor, shard=shard, **options) for tensor in local], targets.to(device))
    expected = objective.true_results(*leaves, targets, **options)
    objective.assert_results(actual, expected)
    assert_same_on_all_ranks(group, *actual[0], actual[1])
    objective.loss(*actual).backward()
    objective.loss(*expected).backward()
    for tensor, leaf in zip(local, leaves, strict=True):
        truth.assert_gradient(tensor.grad, own_part(leaf.grad, widths, group))


@pytest.mark.parametrize("name", LAYOUTS)
@on_ranks(1, 2, 3)
def test_values_and_gradients(group, device, name):
    widths, shard, vocab_size = layout(group, name)
    # Rounded, so that the top k holds ties between ranks.
    p, q = truth.model_like(*ROWS, V).round(), truth.model_like(*ROWS, V, seed=1)
    p[..., vocab_size:] = torch.nan
    temperature = torch.linspace(0.6, 2, 10, device=device).view(ROWS)
    check_step(group, device, p, q, widths, shard, vocab_size=vocab_size, scale=0.7, temperature=temperature)


@pytest.mark.parametrize("rows", [(), (0, 3)])
@on_ranks(2)
def test_one_row_and_none(group, device, rows):
    p, q = (truth.model_like(*rows, V, seed=seed) for seed in (0, 1))
    check_step(group, device, p, q, *layout(group)[:2], softcap=12.0)


@on_ranks(2, 3)
def test_a_shard_that_is_all_masked(group, device):
    widths, shard, _ = layout(group)
    p, q = (truth.model_like(*ROWS, V, seed=seed) for seed in (0, 1))
    p[..., : widths[0]] = -torch.inf
    q[0, :, : widths[0]] = -torch.inf
    check_step(group, device, p, q, widths, shard)


@pytest.mark.parametrize("widths", [(4, 3), (7, 0)])
@on_ranks(2)
def test_seven_logits(group, device, widths):
    local = own_part(torch.arange(7.0, device=device), widths, group)
    logits = lc.Logits(local, shard=lc.VocabShard.from_widths(group, widths))
    assert lc.logprobs(logits, torch.tensor(6, device=device)).item() == pytest.approx(-0.457763, abs=1e-6)


@on_ranks(3)
def test_a_nan_on_one_rank_spoils_its_row_on_all(group, device):
    widths, shard, _ = layout(group)
    whole = truth.model_like(4, V)
    whole[2, 300] = torch.nan
    logits = lc.Logits(own_part(whole, widths, group).to(device), shard=shard)
    stats, kl = objective.results(logits, logits, torch.zeros(4, dtype=torch.int64, device=device))
    for values in (stats.logsumexp, stats.entropy, stats.logprob, stats.top_logprobs[:, -1], kl):
        assert values.isnan().tolist() == [False, False, True, False]
    assert_same_on_all_ranks(group, *stats, kl)


@on_ranks(2)
def test_close_distributions_in_two_dtypes_and_a_large_k(group, device):
    widths, shard, _ = layout(group)
    p = truth.model_like(*ROWS, V, dtype=torch.bfloat16)
    q = p.float() + 1e-5 * truth.model_like(*ROWS, V, seed=1)
    sides = [lc.Logits(own_part(whole, widths, group).to(device), shard=shard) for whole in (p, q)]
    truth.assert_kl(lc.kl_divergence(*sides), truth.kl_divergence(p, q))
    assert not lc.kl_divergence(sides[0], sides[0]).any()
    truth.assert_stats(lc.token_stats(sides[0], top_k=400), truth.token_stats(p, top_k=400))


@pytest.mark.parametrize("name", ["uneven", "first empty", "all padding"])
@on_ranks(1, 3)
def test_log_softmax(group, device, name):
    widths, shard, vocab_size = layout(group, name)
    whole, upstream = truth.model_like(*ROWS, V), truth.model_like(*ROWS, V, seed=1) / V
    local, leaf = trainable(own_part(whole, widths, group), device), truth.leaf(whole)
    actual = lc.log_softmax(lc.Logits(local, shard=shard, vocab_size=vocab_size))
    expected = truth.log_softmax(leaf, vocab_size=vocab_size)
    own = slice(shard.offset, min(shard.offset + shard.width, vocab_size))
    truth.assert_values(actual, expected[..., own])
    actual.backward(upstream[..., own].to(device))
    expected.backward(upstream[..., :vocab_size].double())
    truth.assert_gradient(local.grad, own_part(leaf.grad, widths, group))


@on_ranks(2)
def test_a_list_of_shards_on_each_rank_against_a_whole_tensor(group, device):
    widths, shard, _ = layout(group)
    p, q = (truth.model_like(*ROWS, V, seed=seed) for seed in (0, 1))
    local, leaf = trainable(own_part(q, widths, group), device), truth.leaf(q)
    kl = lc.kl_divergence(p.to(device), lc.Logits(local.split(100, -1), shard=shard))
    expected = truth.kl_divergence(p, leaf)
    truth.assert_kl(kl, expected)
    weighted_sum(kl).backward()
    weighted_sum(expected).backward()
    truth.assert_gradient(local.grad, own_part(leaf.grad, widths, group))


def check_head_step(group, device, rows, name, results=objective.results):
    widths, shard, vocab_size = layout(group, name)
    heads = [exact_head(rows, V, seed=seed) for seed in (0, 1)]
    leaves = [[truth.leaf(tensor) for tensor in tensors] for tensors in heads]

    def own(hidden, *parameters):
        return [hidden, *(own_part(parameter, widths, group, 0) for parameter in parameters)]

    local = [[trainable(tensor, device) for tensor in own(*tensors)] for tensors in heads]
    targets = truth.random_ids(vocab_size, *rows)
    sides = [lc.Logits.from_hidden(*tensors, shard=shard, vocab_size=vocab_size) for tensors in local]
    expected = objective.true_results(*[linear(*each) for each in leaves], targets, vocab_size=vocab_size)
    objective.loss(*expected).backward()
    with small_slices():
        actual = results(*sides, targets.to(device))
        objective.loss(*actual).backward()
    objective.assert_results(actual, expected)
    assert_same_on_all_ranks(group, *actual[0], actual[1], local[0][0].grad, local[1][0].grad)
    for tensors, side_leaves in zip(local, leaves, strict=True):
        for tensor, gradient in zip(tensors, own(*(leaf.grad for leaf in side_leaves)), strict=True):
            truth.assert_gradient(tensor.grad, gradient)


@pytest.mark.parametrize("name", ["uneven", "first empty", "all padding"])
@on_ranks(1, 2, 3)
def test_a_sharded_head(group, device, name):
    check_head_step(group, device, ROWS, name)


@on_ranks(4)
def test_two_vocabulary_groups_that_split_the_sequence(world, device):
    context_group, group = grid(device)
    p, q = (truth.model_like(2, 8, V, seed=seed).chunk(2, 1)[context_group.rank()] for seed in (0, 1))
    check_step(group, device, p, q, *layout(group)[:2])


@on_ranks(4)
def test_no_group_is_the_default_group(world):
    shard = lc.VocabShard(None, 150)
    assert (shard.group, shard.offset, shard.total_width) == (dist.group.WORLD, 150 * dist.get_rank(), V)
    p, q = (truth.model_like(*ROWS, V, seed=seed) for seed in (0, 1))
    check_step(dist.group.WORLD, "cpu", p, q, [150] * 4, shard)


@pytest.mark.parametrize("rows", [1, 3000])
@on_ranks(2)
def test_collectives_are_few_and_carry_only_records(group, device, rows):
    _, shard, _ = layout(group)
    x, y = (trainable(truth.model_like(rows, shard.width, seed=seed), device) for seed in (0, 1))
    hidden, weight, _ = (trainable(tensor, device) for tensor in exact_head((rows,), shard.width))
    p, q = lc.Logits(x, shard=shard), lc.Logits(y, shard=shard)
    targets = truth.random_ids(V, rows).to(device)
    # The bytes that a row adds to each collective, in forward and in backward.
    for call, forward, backward in [
        (lambda: lc.entropy(p), [32], []),
        (lambda: lc.token_stats(p, targets, top_k=5).logprob, [32 + 8 + 5 * 8], []),
        (lambda: lc.token_stats(p, targets, rank=True).logprob, [4, 32 + 8], []),
        (lambda: lc.kl_divergence(p, q), [80], []),
        (lambda: lc.log_softmax(p), [32], [8]),
        (lambda: lc.entropy(lc.Logits.from_hidden(hidden, weight, shard=shard)), [32 + 16], [4 * 12]),
    ]:
        with collectives() as in_forward:
            result = call()
        with collectives() as in_backward:
            result.sum().backward()
        assert (in_forward, in_backward) == ([rows * n for n in forward], [rows * n for n in backward])


@on_ranks(3)
def test_wrong_arguments_raise_on_every_rank_before_any_collective(group):
    _, shard, _ = layout(group, "first empty")
    x, ids = torch.zeros(4, shard.width), torch.tensor([0, 1, 2, V])
    logits, whole = lc.Logits(x, shard=shard), torch.zeros(4, V, requires_grad=True)
    moved = lc.VocabShard.from_widths(group, [0, 299, 301])
    cold = torch.tensor([1.0, 1, 0, 1])
    for call, error, message in [
        (lambda: lc.logprobs(logits, ids), IndexError, "token id 600"),
        (lambda: lc.token_stats(logits, ids, rank=True), IndexError, "token id 600"),
        (lambda: lc.logprobs(logits, ids[:3]), ValueError, "token ids have shape"),
        (lambda: lc.topk_logprobs(logits, V + 1), ValueError, "k must be"),
        (lambda: lc.entropy(lc.Logits(x, shard=shard, temperature=cold)), ValueError, "temperature"),
        (lambda: lc.Logits(x.double(), shard=shard), TypeError, "float64"),
        (lambda: lc.Logits(x, shard=shard, vocab_size=V + 1), ValueError, "vocab_size"),
        (lambda: lc.Logits(whole, shard=shard), ValueError, "was built for"),
        (lambda: lc.Logits(x, shard=group), TypeError, "must be a VocabShard"),
        (lambda: lc.kl_divergence(logits, whole), ValueError, "gets no gradient"),
        (lambda: lc.kl_divergence(logits, whole[:, 1:]), ValueError, "differ in width"),
        (
            lambda: lc.kl_divergence(logits, lc.Logits(whole[:, : moved.width], shard=moved)),
            ValueError,
            "the same columns",
        ),
        (lambda: lc.compare(logits, logits, mask=torch.ones(5, dtype=torch.bool)), ValueError, "mask"),
        (lambda: lc.VocabShard.from_widths(group, [300, 300]), ValueError, "each of the 3 ranks"),
    ]:
        with collectives() as sent, pytest.raises(error, match=message):
            call()
        assert sent == [], message


@on_ranks(3)
def test_one_ranks_bad_width_raises_on_all(group):
    with pytest.raises(ValueError, match=r"got \[5, -1, 5\]"):
        lc.VocabShard(group, -1 if group.rank() == 1 else 5)


@pytest.mark.parametrize("name", ["first empty", "all padding"])
@on_ranks(1, 3)
def test_what_the_checks_read(group, device, name):
    widths, shard, vocab_size = layout(group, name)
    p, q = (truth.model_like(*ROWS, V, seed=seed) for seed in (0, 1))
    logits = lc.Logits(own_part(p, widths, group).to(device), shard=shard, vocab_size=vocab_size)
    p, q = p[..., :vocab_size], q[..., :vocab_size]
    pair = ops.pair_stats(logits, q.to(device), top_k=4)
    truth.assert_kl(pair.kl, truth.kl_divergence(p, q))
    truth.assert_stats(pair.q, truth.token_stats(q, top_k=4))
    truth.assert_values(pair.p_at_q_top, truth.log_softmax(p).gather(-1, pair.q.top_ids.cpu()))
    masses = torch.stack([part.logsumexp(-1) for part in truth.log_softmax(p).tensor_split([9, 350], -1)], -1)
    truth.assert_values(ops.range_logprobs(logits, [0, 9, 350, vocab_size]), masses)
    assert torch.equal(logits.read_rows(torch.tensor([7, 2])).cpu(), p.flatten(0, 1)[[7, 2]])


@on_ranks(1, 3)
def test_compare_and_fingerprint(group, device):
    widths, shard, _ = layout(group)

    def sharded(whole):
        return lc.Logits(own_part(whole, widths, group).to(device), shard=shard)

    counts = set()
    for length in (20, 700):
        expected, targets = truth.model_like(2, length, V), truth.random_ids(V, 2, length)
        with collectives() as passing:
            passed = lc.compare(sharded(expected.bfloat16()), sharded(expected), targets=targets)
        with collectives() as failing:
            failed = lc.compare(sharded(expected / 8), sharded(expected))
        counts.add((len(passing), len(failing)))
        assert passed.passed
        truth.assert_kl(passed.kl, truth.kl_divergence(expected, expected.bfloat16()))
        assert (failed.passed, failed.causes[0].kind) == (False, "scale")
        assert_same_on_all_ranks(group, str(passed), str(failed), failed.kl)
    assert counts == {(1, 3)}

    with collectives() as sent:
        taken, unsharded = lc.fingerprint(sharded(expected)), lc.fingerprint(expected)
    assert len(sent) == 1
    with collectives() as sent:
        rounded = sharded(expected.bfloat16())
        assert lc.compare(rounded, sharded(expected), baseline=rounded).passed
    assert len(sent) == 2
    assert torch.equal(taken.top_ids, unsharded.top_ids)
    truth.assert_values(taken.range_logprobs, unsharded.range_logprobs.double())
    assert_same_on_all_ranks(group, taken.top_logprobs, taken.range_logprobs, taken.entropy)
    assert lc.compare(sharded(expected.bfloat16()), taken).passed
    assert not lc.compare(sharded(expected.roll(1, -1)), taken).passed
    expected[1, 3, -1] = torch.nan  # which only the last rank holds
    assert lc.compare(sharded(expected), sharded(expected)).causes[0].kind == "non_finite"


@on_ranks(1, 2, nccl_only=True)
def test_compiled_with_dynamic_shapes(group, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    widths, shard, _ = layout(group)

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def step(p, q, targets):
        return objective.results(lc.Logits(p, shard=shard), lc.Logits(q, shard=shard), targets)

    frames = []
    for rows in (4, 11):
        p, q = (truth.model_like(rows, V, seed=seed) for seed in (0, 1))
        check_step(group, device, p, q, widths, shard, lambda p, q, targets: step(p.data, q.data, targets))
        frames.append(counter.frame_count)
    assert frames[0] == frames[1] > 0


@on_ranks(1, 2, nccl_only=True)
def test_a_compiled_head_with_an_empty_rank(group, device):
    torch.compiler.reset()
    results = torch.compile(objective.results, backend="aot_eager", fullgraph=True)
    check_head_step(group, device, ROWS, "first empty", results)


@on_ranks(1, 2, nccl_only=True)
def test_the_other_functions_compiled_equal_eager(group, device):
    torch.compiler.reset()
    _, shard, vocab_size = layout(group, "all padding")
    whole = truth.model_like(4, vocab_size, seed=9).to(device)

    def step(x):
        logits = lc.Logits(x, shard=shard, vocab_size=vocab_size)
        pair = ops.pair_stats(logits, whole, top_k=3)
        return (
            lc.log_softmax(logits),
            pair.kl,
            pair.p_at_q_top,
            ops.range_logprobs(logits, [0, 9, vocab_size]),
        )

    outcomes = []
    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        x = trainable(truth.model_like(4, shard.width, seed=group.rank()), device)
        results = function(x)
        outcomes.append([*results, *torch.autograd.grad(weighted_sum(results[0]), x)])
    assert all(map(truth.same_bits, *outcomes))
