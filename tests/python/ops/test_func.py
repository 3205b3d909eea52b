"""torch.func's transforms and forward mode, against the same transform of float64 torch."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vmap

import logitcheck as lc
from logitcheck import ops
from support import truth

WIDTH, REAL = 700, 690
OPTIONS = {"vocab_size": REAL, "scale": 1.5, "softcap": 20, "temperature": 0.8}
IDS = torch.tensor([[3, -100, 689], [0, 7, 7]])


def exact(p, q, ids):
    stats = truth.token_stats(p, ids, 4, **OPTIONS)
    kl = truth.kl_divergence(p, q, OPTIONS, {"vocab_size": REAL})
    return (
        stats.logsumexp,
        stats.entropy,
        stats.logprob,
        stats.top_logprobs,
        kl,
        truth.log_softmax(p, **OPTIONS),
    )


def fused(p, q, ids):
    stats = lc.token_stats(p, ids, top_k=4, rank=True)
    kl, logprobs = lc.kl_divergence(p, lc.Logits(q, vocab_size=REAL)), lc.log_softmax(p)
    logprobs = torch.cat(logprobs, -1) if isinstance(logprobs, list) else logprobs
    return stats.logsumexp, stats.entropy, stats.logprob, stats.top_logprobs, kl, logprobs


def cases(form, place):
    """Our function, its float64 twin, and the inputs of both."""
    q, ids = truth.model_like(2, 3, WIDTH, seed=1), place(IDS)
    if form == "head":
        random = torch.Generator().manual_seed(0)
        head = [torch.randn(shape, generator=random) for shape in ((2, 3, 8), (WIDTH, 8), (WIDTH,))]
        return (
            lambda h, w, b, q: fused(lc.Logits.from_hidden(h, w, b, **OPTIONS), q, ids),
            lambda h, w, b, q: exact(h @ w.T + b, q, IDS),
            (*head, q),
        )
    cut = (lambda p: list(p.split(300, -1))) if form == "shards" else (lambda p: p)
    return (
        lambda p, q: fused(lc.Logits(cut(p), **OPTIONS), q, ids),
        lambda p, q: exact(p, q, IDS),
        (truth.model_like(2, 3, WIDTH), q),
    )


def loss_of(function):
    return lambda *inputs: sum((each * 0.1).sin().mean() for each in function(*inputs))


def assert_all_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu().double(), theirs, atol=5e-5, rtol=1e-4)


forms = pytest.mark.parametrize("form", ["tensor", "shards", "head"])


@forms
def test_jvp_and_grad(backend, form):
    ours, theirs, inputs = cases(form, backend)
    tangents = tuple(each.flip(-1).sin() for each in inputs)
    placed, wide = (lambda xs: tuple(map(backend, xs))), (lambda xs: tuple(x.double() for x in xs))
    pushed = jvp(ours, placed(inputs), placed(tangents)), jvp(theirs, wide(inputs), wide(tangents))
    for actual, expected in zip(*pushed, strict=True):
        assert_all_close(actual, expected)
    every = tuple(range(len(inputs)))
    assert_all_close(grad(loss_of(ours), every)(*placed(inputs)), grad(loss_of(theirs), every)(*wide(inputs)))


@forms
def test_vmap_of_values_and_of_gradients(form):
    ours, theirs, (first, *others) = cases(form, lambda ids: ids)
    batch, wide = torch.stack([first, first.flip(-1), first / 2], 1), [each.double() for each in others]
    axes, every = (1, *[None] * len(others)), tuple(range(1 + len(others)))
    for wrap in (lambda function: function, lambda function: grad(loss_of(function), every)):
        members = [wrap(theirs)(member.double(), *wide) for member in batch.unbind(1)]
        assert_all_close(vmap(wrap(ours), axes)(batch, *others), map(torch.stack, zip(*members, strict=True)))


def test_vmap_over_ids_and_temperatures():
    x, ids, temperatures = truth.model_like(WIDTH), torch.tensor([1, 5, 9]), torch.tensor([0.5, 1, 2])
    mapped = vmap(lambda i, t: lc.logprobs(lc.Logits(x, temperature=t), i))(ids, temperatures)
    truth.assert_values(mapped, (x.double() / temperatures[:, None]).log_softmax(-1)[range(3), ids])


def test_jacobians_dual_tensors_and_a_compiled_jvp():
    x, tangent = truth.model_like(2, 9), truth.model_like(2, 9, seed=1)
    expected = jacrev(lambda z: truth.token_stats(z).entropy)(x.double())
    assert_all_close([jacrev(lc.entropy)(x), jacfwd(lc.entropy)(x)], [expected] * 2)
    with forward_ad.dual_level():
        pushed = forward_ad.unpack_dual(lc.entropy(forward_ad.make_dual(x, tangent))).tangent
    compiled = torch.compile(lambda z, t: jvp(lc.entropy, (z,), (t,))[1], backend="aot_eager")
    assert_all_close([pushed, compiled(x, tangent)], [(expected * tangent).sum((1, 2))] * 2)


def test_a_filtered_side_has_finite_tangents():
    p, q = truth.model_like(2, 50), truth.model_like(2, 50, seed=1)
    p[:, 10:] = -torch.inf
    pushed = jvp(lambda z: lc.kl_divergence(z, q), (p,), (q,))[1]
    expected = (grad(lambda z: truth.kl_divergence(z, q).sum())(p.double())[:, :10] * q[:, :10]).sum(-1)
    assert_all_close([pushed], [expected])


def test_pair_stats_and_ranges_under_transforms():
    p, q = truth.model_like(4, 2, 50), truth.model_like(4, 2, 50, seed=1)
    direct = ops.pair_stats(p, q, top_k=3)
    mapped = vmap(lambda a, b: [(both := ops.pair_stats(a, b, top_k=3)).kl, both.q_at_p_top])(p, q)
    torch.testing.assert_close(mapped, [direct.kl, direct.q_at_p_top])
    pushed = [
        jvp(kl, (p,), (q,))[1] for kl in (lambda z: ops.pair_stats(z, q).kl, lambda z: lc.kl_divergence(z, q))
    ]
    torch.testing.assert_close(*pushed)

    def ranges(z):
        return ops.range_logprobs(z, [0, 20, 50])

    torch.testing.assert_close(vmap(ranges)(p), ranges(p))
    with pytest.raises(NotImplementedError, match="no derivative"):
        jvp(ranges, (p,), (q,))


def test_what_has_no_derivative_says_so():
    x, one = truth.model_like(9), torch.tensor(1.0)
    for second in (jacrev(grad(lc.entropy)), jacfwd(grad(lc.entropy)), jacrev(jacfwd(lc.entropy))):
        with pytest.raises(RuntimeError, match="no second derivatives"):
            second(x)
    with pytest.raises(ValueError, match="temperature gets no derivative"):
        jvp(lambda t: lc.entropy(lc.Logits(x, temperature=t)), (one,), (one,))
