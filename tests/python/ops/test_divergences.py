"""Jensen-Shannon, total variation, a teacher's list, `pair_stats` and masked heads, against float64."""

import math
from functools import partial

import pytest
import torch
from torch.nn.functional import linear

import logitcheck as lc
from logitcheck.ops import TopK, head
from support import loss_truth, truth
from support.objective import exact_head, trainable

V = 2500
P, Q = torch.tensor([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4]]).log()
DIVERGENCES = {
    "total variation": (lc.total_variation, loss_truth.total_variation),
    **{
        f"beta {beta}": (partial(lc.js_divergence, beta=beta), partial(loss_truth.js, beta=beta))
        for beta in (0, 1e-4, 0.1, 0.5, 0.99, 1)
    },
}
FUSED = ["total variation", "beta 0.0001", "beta 0.1", "beta 0.5", "beta 0.99"]


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(head, "_SLICE_LIMITS", dict.fromkeys(("cpu", "cuda"), (4, 2048)))


def placed(backend, *tensors):
    return [trainable(each, backend.device) for each in tensors], list(map(truth.leaf, tensors))


def hard_pair(dtype, width=V):
    p = truth.model_like(6, width)
    q = p + 0.05 * truth.model_like(6, width, seed=1)
    q[1] = truth.model_like(width, seed=2)  # unrelated
    p[2, : width // 2], q[2, width // 4 : -9] = -math.inf, -math.inf  # masked on either side, and on both
    q[3, 5:] = torch.finfo(dtype).min
    p[4], q[4] = p[4].round(), 2 * q[4].round() + 40  # ties, and maxima far apart
    q[5, 11] = 60  # all of q's mass where p has next to none
    return p.to(dtype), q.to(dtype)


def top_two(p):
    return lc.topk_logprobs(p, 2)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (partial(lc.js_divergence, beta=0), [0.718414, -0.4, -0.1, 0.15, 0.35]),
        (partial(lc.js_divergence, beta=1), [0.797684, -0.240712, -0.240630, -0.031361, 0.512703]),
        (partial(lc.js_divergence, beta=0.1), [0.062530, -0.031057, -0.010332, 0.011525, 0.029865]),
        (lc.js_divergence, [0.168023, -0.063029, -0.038510, 0.018858, 0.082681]),
        (
            lambda *sides: lc.js_divergence(*(lc.Logits(each, temperature=2) for each in sides)),
            [0.051606, -0.022790, -0.010347, 0.006379, 0.026757],
        ),
        (lc.total_variation, [0.5, -0.07, -0.14, 0.09, 0.12]),
        (lambda p, q: lc.kl_divergence(top_two(p), q), [0.675806, -0.4, -0.1, 0.214286, 0.285714]),
        (
            lambda p, q: lc.kl_divergence(top_two(p), q, tail="renormalize"),
            [0.177119, -0.291667, 0.291667, 0, 0],
        ),
    ],
)
def test_worked_values(backend, loss, expected):
    student = trainable(Q, backend.device)
    value = loss(backend(P), student)
    value.backward()
    assert [value.item(), *student.grad.tolist()] == pytest.approx(expected, abs=1.5e-6)


@pytest.mark.parametrize("dtype", truth.DTYPES, ids=str)
@pytest.mark.parametrize("name", FUSED)
def test_values_and_gradients(backend, name, dtype):
    (ours, exact), (sides, leaves) = DIVERGENCES[name], placed(backend, *hard_pair(dtype))
    actual, expected = ours(*sides), exact(*map(truth.log_softmax, leaves))
    truth.assert_kl(actual, expected)
    loss_truth.assert_gradients([actual], [expected], sides, leaves)


@pytest.mark.parametrize("name", FUSED)
def test_near_equal_sides_lose_nothing(backend, name):
    ours, exact = DIVERGENCES[name]
    p = truth.model_like(V).expand(6, V)
    q = p + torch.tensor([0, 3e-6, 1e-4, 1e-2, 0.1, 0.4])[:, None] * truth.model_like(6, V, seed=1)
    actual = ours(backend(p), backend(q))
    assert actual[0] == 0
    expected = exact(truth.log_softmax(p[1:]), truth.log_softmax(q[1:]))
    torch.testing.assert_close(actual[1:].cpu().double(), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["total variation", "beta 0.1"])
def test_uneven_shards_transforms_and_filters(backend, name):
    (ours, exact), (p, q) = DIVERGENCES[name], hard_pair(torch.bfloat16, 40011)
    tensors, leaves = placed(backend, p[:3], *q[:3].float().split([5, 0, 40006], -1))
    p_options = {"vocab_size": 40000, "softcap": 12, "top_p": 0.95}
    q_options = {"vocab_size": 40000, "temperature": backend(torch.tensor([0.7, 1, 2]))}
    actual = ours(lc.Logits(tensors[0], **p_options), lc.Logits(tensors[1:], **q_options))
    logq = truth.log_softmax(torch.cat(leaves[1:], -1), **q_options)
    expected = exact(loss_truth.log_softmax(leaves[0], **p_options), logq)
    truth.assert_kl(actual, expected)
    loss_truth.assert_gradients([actual], [expected], tensors, leaves)


def against_top_five(p, q):
    return lc.js_divergence(lc.topk_logprobs(p.detach(), 5), q)


@pytest.mark.parametrize(
    "loss", [lc.js_divergence, lc.total_variation, against_top_five, lambda p, q: lc.pair_stats(p, q).kl]
)
def test_a_broken_row_is_nan_and_harms_no_other(backend, loss):
    p, q = truth.model_like(2, 6, 300)
    p[0, 9], q[1, 9], q[2, 9], q[3], q[4, p[4].argmax()] = math.nan, math.nan, math.inf, -math.inf, math.nan
    (p, q), (alone,) = placed(backend, p, q)[0], placed(backend, q[5])[0]
    values, expected = loss(p, q), loss(p[5].detach(), alone)
    assert values[:5].isnan().all()
    (values[5] + expected).backward()
    assert truth.same_bits(values[5], expected)
    assert truth.same_bits(q.grad[5], alone.grad)
    assert (q.grad[:5] == 0).all()
    assert p.grad is None or (p.grad[:5] == 0).all()
    assert loss(p[:0], q[:0]).shape == (0,)


@pytest.mark.parametrize("tail", ["bucket", "renormalize"])
@pytest.mark.parametrize("name", ["beta 0", "beta 1", "beta 0.1", "total variation"])
def test_a_teachers_list(backend, name, tail):
    (ours, exact), (p, q) = DIVERGENCES[name], hard_pair(torch.float32)
    q[2, V // 2 :], q[3] = 0, q[0]
    shards, leaves = placed(backend, *q.split([1, 0, 700, V - 701], -1))
    logprobs, ids = lc.topk_logprobs(p, 12)
    ids[0, 3:], ids[1, 5], logprobs[1, 5] = -1, 0, truth.log_softmax(p)[1, 0]
    options = {"softcap": 25, "temperature": 1.2}
    logq = truth.log_softmax(torch.cat(leaves, -1), **options)
    expected = exact(*(loss_truth.on_list(each, ids, tail) for each in (truth.log_softmax(p), logq)))
    actual = ours(lc.TopLogprobs(ids, logprobs), lc.Logits(shards, **options), tail=tail)
    truth.assert_kl(actual, expected)
    loss_truth.assert_gradients([actual], [expected], shards, leaves)


@pytest.mark.parametrize("dtype", truth.DTYPES, ids=str)
def test_a_students_tail_far_below_rounding_still_counts(backend, dtype):
    q = truth.model_like(2, 300, dtype=dtype)
    q[:, 7] = torch.tensor([30, 70])
    (student,), (leaf,) = placed(backend, q)
    ids, logp = torch.tensor([[7, 8]] * 2), torch.tensor([[0.5, 0.25, 0.25]] * 2).log()
    actual = lc.kl_divergence(TopK(backend(logp[:, :2]), backend(ids)), student)
    expected = loss_truth.kl(logp.double(), loss_truth.on_list(truth.log_softmax(leaf), ids, "bucket"))
    truth.assert_kl(actual, expected)
    loss_truth.assert_gradients([actual], [expected], [student], [leaf])


def test_a_list_that_is_padded_with_a_real_id_is_refused():
    logprobs = torch.tensor([[0.5, 0.25, 0.0, 0.0]]).log()
    with pytest.raises(ValueError, match="pad short lists with the id -1"):
        lc.kl_divergence(TopK(logprobs, torch.tensor([[2, 1, 0, 0]])), torch.zeros(1, 8))
    padded = lc.kl_divergence(TopK(logprobs, torch.tensor([[2, 1, -1, -1]])), torch.zeros(1, 8))
    assert padded.item() == pytest.approx(0.5 * math.log(4) + 0.25 * math.log(2) + 0.25 * math.log(1 / 3))


def test_lists_at_their_edges(backend):
    p, q = backend(P), backend(Q)
    whole = lc.topk_logprobs(p, 4)
    assert lc.kl_divergence(whole, q).item() == pytest.approx(0.718414, abs=1e-6)
    assert lc.kl_divergence(q, whole).item() == pytest.approx(0.797684, abs=1e-6)
    assert lc.kl_divergence(lc.topk_logprobs(p, 1), q, tail="renormalize") == 0
    assert lc.kl_divergence(top_two(p), lc.Logits(q, top_k=3)) == math.inf
    assert lc.kl_divergence(lc.TopLogprobs([-1], [0.0]), q) == 0
    huge = torch.full_like(q, torch.finfo(torch.float32).min)  # a uniform row, whose tail is 1/2
    uniform = 0.5 * math.log(2) + 0.3 * math.log(1.2) + 0.2 * math.log(0.4)
    assert lc.kl_divergence(top_two(p), huge).item() == pytest.approx(uniform, abs=1e-6)
    # A server adds the sampled token to its list, and gives it alone if asked for no list.
    sampled = {"targets": 1, "target_logprobs": P[1]}
    for top in (lc.TopLogprobs([0], P[:1], **sampled), lc.TopLogprobs([0, 1], P[:2], **sampled)):
        assert lc.kl_divergence(top, q).item() == pytest.approx(0.675806, abs=1e-6)
    alone = 0.3 * math.log(0.3 / 0.2) + 0.7 * math.log(0.7 / 0.8)
    assert lc.kl_divergence(lc.TopLogprobs(None, None, **sampled), q).item() == pytest.approx(alone, abs=1e-6)


@pytest.mark.parametrize("tail", ["bucket", "renormalize"])
@pytest.mark.parametrize("name", ["beta 0", "beta 1", "beta 0.99", "total variation"])
def test_the_students_own_list_passes_a_gradient_on(backend, name, tail):
    (ours, exact), ((q,), (leaf,)) = DIVERGENCES[name], placed(backend, truth.model_like(3, 300, seed=1))
    p, top = truth.model_like(3, 300), lc.topk_logprobs(q, 40)
    sides = (loss_truth.on_list(truth.log_softmax(each), top.indices.cpu(), tail) for each in (p, leaf))
    actual, expected = ours(backend(p), top, tail=tail), exact(*sides)
    truth.assert_kl(actual, expected)
    loss_truth.assert_gradients([actual], [expected], [q], [leaf])


def test_a_list_near_the_logits_loses_nothing_to_a_large_constant(backend):
    q = truth.model_like(300).expand(3, 300) + 1000
    noise = torch.tensor([3e-6, 1e-4, 1e-2])[:, None] * truth.model_like(3, 300, seed=1).double()
    logp = (truth.log_softmax(q) + noise).log_softmax(-1)
    logprobs, ids = logp.topk(64)
    actual = lc.kl_divergence(TopK(backend(logprobs), backend(ids)), backend(q), tail="renormalize")
    expected = loss_truth.kl(
        *(loss_truth.on_list(each, ids, "renormalize") for each in (logp, truth.log_softmax(q)))
    )
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-4, atol=0)


def test_a_list_has_derivatives_under_torch_func(device):
    def ours(p, q):
        return lc.js_divergence(lc.topk_logprobs(p, 6), list(q.chunk(2, -1)))

    def exact(p, q):
        return loss_truth.js(
            *(loss_truth.on_list(truth.log_softmax(x), p.topk(6)[1], "bucket") for x in (p, q))
        )

    inputs = truth.model_like(4, 3, 300)
    for transform in (
        lambda f, x: torch.func.jvp(f, (*x[:2],), (*x[2:],))[1],
        lambda f, x: torch.stack(torch.func.grad(lambda *both: f(*both).sum(), (0, 1))(*x[:2])),
    ):
        truth.assert_gradient(transform(ours, inputs.to(device)), transform(exact, inputs.double()))


def test_a_list_that_cannot_be_refused_spoils_only_its_row(device):
    """Under vmap, as on a GPU, no value can be looked at."""
    ids = torch.tensor([[2, 1, 2], [2, 1, 0], [2, 1, 0], [2, 1, -1]], device=device)
    logprobs = torch.full((4, 3), math.log(0.25), device=device)
    logprobs[1, 0], logprobs[2, 1], logprobs[3, 2] = math.inf, math.nan, math.nan
    kl = torch.func.vmap(lambda *row: lc.kl_divergence(TopK(*row), logprobs.new_zeros(8)))(logprobs, ids)
    assert kl[:3].isnan().all()
    assert kl[3].item() == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))


def floats_of(stats):
    return [stats.logsumexp, stats.entropy, stats.logprob, stats.top_logprobs]


@pytest.mark.parametrize(
    ("dtype", "width", "options"),
    [
        (torch.bfloat16, 33001, {}),
        (torch.float16, V, {"softcap": 20}),
        (torch.float32, V, {"temperature": 0.8, "vocab_size": V - 3}),
    ],
)
def test_pair_stats_has_every_gradient(backend, dtype, width, options):
    p, q = (each[:3] for each in hard_pair(dtype, width))
    q[2] = q[0].masked_fill(p[2].isneginf(), -math.inf)
    (sides, leaves), targets = placed(backend, p, q), torch.tensor([width - 4, -100, width - 9])
    actual = lc.pair_stats(
        *(lc.Logits(each, **options) for each in sides), backend(targets), top_k=3, rank=True
    )
    logp, logq = (truth.log_softmax(each, **options) for each in leaves)
    of_p, of_q = (truth.token_stats(each, targets, 3, **options) for each in leaves)
    expected = [loss_truth.kl(logp, logq), logq.gather(-1, of_p.top_ids), logp.gather(-1, of_q.top_ids)]
    truth.assert_stats(actual.p, of_p)
    truth.assert_stats(actual.q, of_q)
    truth.assert_kl(actual.kl, expected[0])
    truth.assert_values(torch.stack(actual[3:]), torch.stack(expected[1:]))
    ours = [actual.kl, *actual[3:], *floats_of(actual.p), *floats_of(actual.q)]
    loss_truth.assert_gradients(ours, [*expected, *floats_of(of_p), *floats_of(of_q)], sides, leaves)


def test_an_infinite_kl_that_the_loss_leaves_out_harms_no_gradient(backend):
    (p,), (leaf,) = placed(backend, truth.model_like(2, 300))
    stats = lc.pair_stats(p, lc.Logits(p.detach(), top_k=5), backend(torch.tensor([3, 4])))
    assert stats.kl.isposinf().all()
    expected = truth.token_stats(leaf, torch.tensor([3, 4]))
    loss_truth.assert_gradients(stats.p[1:3], [expected.entropy, expected.logprob], [p], [leaf])


def test_masked_heads_of_different_widths(backend, monkeypatch):
    mask, targets = torch.tensor([[0, 1, 1, 0], [1, 0, 1, 1]]), truth.random_ids(600, 2, 4)
    hidden, weight, bias = exact_head((2, 4), 600, seed=1)
    tensors, leaves = placed(backend, hidden[..., :5], weight[:, :5], *exact_head((2, 4), 600))
    with torch.no_grad():
        tensors[0][0, 0] = tensors[2][0, 3] = math.nan
    temperature, rows = backend(torch.linspace(0.7, 1.4, 8).view(2, 4)), []
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, *rest: rows.append(len(x)) or linear(x, *rest)
    )
    p = lc.Logits.from_hidden(*tensors[:2], temperature=temperature)
    q = lc.Logits.from_hidden(*tensors[2:], mask=backend(mask), top_p=0.9)
    stats, top = lc.pair_stats(q, p, backend(targets)), lc.topk_logprobs(backend(bias).expand(2, 4, 600), 9)
    actual = [stats.kl, lc.js_divergence(p, q), lc.js_divergence(top, q), stats.q.logprob, lc.entropy(q)]
    assert set(rows) == {4, 1}  # the five rows that count

    logp = truth.log_softmax(linear(*leaves[:2]), temperature=temperature)
    logq = loss_truth.log_softmax(linear(*leaves[2:]), top_p=0.9)
    teacher = truth.log_softmax(bias).expand(2, 4, 600)
    expected = [
        loss_truth.kl(logq, logp),
        loss_truth.js(logp, logq),
        loss_truth.js(*(loss_truth.on_list(each, top.indices.cpu(), "bucket") for each in (teacher, logq))),
        logp.gather(-1, targets[..., None])[..., 0],
        loss_truth.token_stats(linear(*leaves[2:]), top_p=0.9).entropy,
    ]
    expected = [each * mask for each in expected]
    truth.assert_values(torch.stack(actual), torch.stack(expected))
    loss_truth.assert_gradients(actual, expected, tensors, leaves)


def test_a_mask_that_selects_nothing_still_gives_gradients(backend):
    tensors, _ = placed(backend, *exact_head((3,), 50))
    logits = lc.Logits.from_hidden(*tensors, mask=torch.zeros(3, dtype=torch.bool), top_p=0.5)
    total = lc.js_divergence(backend(torch.zeros(3, 50)), logits) + lc.entropy(logits)
    total.sum().backward()
    assert total.tolist() == [0, 0, 0]
    assert all((each.grad == 0).all() for each in tensors)


def test_bad_arguments_are_named():
    top, hidden, weight = top_two(P), torch.zeros(2, 3), torch.zeros(4, 3)
    masked = lc.Logits.from_hidden(hidden, weight, mask=torch.ones(2))
    for call, error, message in [
        (lambda: lc.js_divergence(P, Q, beta=1.5), ValueError, "beta must be between 0 and 1"),
        (lambda: lc.js_divergence(P, Q, beta=1e-20), ValueError, "at least 1e-12 away"),
        (lambda: lc.total_variation(P, Q[:3]), ValueError, "differ in width"),
        (lambda: lc.kl_divergence(top, Q, tail="drop"), ValueError, "tail must be"),
        (lambda: lc.kl_divergence(top, top), TypeError, "one side must be logits"),
        (lambda: lc.kl_divergence(top, Q.expand(2, 4)), ValueError, r"the list has shape \[2\]"),
        (lambda: lc.kl_divergence(top, Q[:1]), IndexError, "token id 1 is outside"),
        (lambda: lc.pair_stats(top, Q), TypeError, "needs logits on both sides"),
        (lambda: lc.Logits.from_hidden(hidden, weight, mask=torch.ones(3)), ValueError, "mask has shape"),
        (lambda: lc.Logits.from_hidden(hidden, weight, mask=torch.tensor([3, -100])), ValueError, "True"),
        (lambda: lc.js_divergence(masked, torch.zeros(3, 4)), ValueError, "nothing broadcasts"),
        (lambda: lc.compare(masked, masked), ValueError, "give a check its own mask="),
    ]:
        with pytest.raises(error, match=message):
            call()
