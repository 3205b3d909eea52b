import pytest
import torch
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

import logitcheck as lc
from logitcheck import ops
from logitcheck.ops import head
from support import objective, truth
from support.objective import exact_head, trainable, weighted_sum

V = 700  # slices of 256, 256 and 188
ROWS = (3, 6)  # blocks of 4 and 2 rows in each sequence


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(head, "_SLICE_LIMITS", {"cpu": (4, 1024), "cuda": (4, 1024)})


def both(tensors, device):
    return [trainable(tensor, device) for tensor in tensors], [truth.leaf(tensor) for tensor in tensors]


def assert_gradients(tensors, leaves, product_dtype=None):
    for tensor, leaf in zip(tensors, leaves, strict=True):
        dtype = product_dtype or tensor.dtype
        if tensor.is_cuda and dtype != torch.float32:
            # Tensor cores take the gradient of the logits in 16 bits, so each term of the sum is rounded.
            atol = torch.finfo(dtype).eps * leaf.grad.abs().max().item()
            torch.testing.assert_close(tensor.grad.cpu().double(), leaf.grad, atol=atol, rtol=0)
        else:
            truth.assert_gradient(tensor.grad, leaf.grad)


@pytest.mark.parametrize(
    ("rows", "vocab_size", "dtype", "has_bias", "options"),
    [
        (ROWS, V, torch.float32, True, {}),
        (ROWS, V, torch.bfloat16, True, {}),
        (ROWS, V, torch.float16, False, {"scale": 0.5}),
        (ROWS, V, torch.float32, True, {"vocab_size": 300}),  # ends inside one slice, and skips another
        (ROWS, V, torch.float32, False, {"temperature": torch.linspace(0.6, 2, 18).view(ROWS)}),
        ((5, 2), V, torch.float32, True, {"softcap": 8.0}),  # a block spans sequences
        ((5,), 20 * 256, torch.float32, True, {}),  # more slices than one merge holds
        ((2,), 40, torch.float32, True, {}),  # one tile
        ((), V, torch.float32, True, {}),
        ((0, 3), V, torch.float32, True, {}),
    ],
)
def test_values_and_gradients_on_both_sides(device, rows, vocab_size, dtype, has_bias, options):
    p, true_p = both(exact_head(rows, vocab_size, dtype)[: 2 + has_bias], device)
    q, true_q = both(exact_head(rows, vocab_size, dtype, seed=1)[: 2 + has_bias], device)
    targets = truth.random_ids(options.get("vocab_size", vocab_size), *rows)
    targets.view(-1)[1::4] = -100
    placed = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}

    sides = [lc.Logits.from_hidden(*tensors, **placed) for tensors in (p, q)]
    actual = objective.results(*sides, targets.to(device))
    expected = objective.true_results(linear(*true_p), linear(*true_q), targets, **options)
    objective.assert_results(actual, expected)
    # One call at a time, since autograd would add their gradients in 16 bits.
    for loss, index, count in [(objective.stats_loss, 0, len(p)), (weighted_sum, 1, None)]:
        for tensor in p + q + true_p + true_q:
            tensor.grad = None
        loss(actual[index]).backward()
        loss(expected[index]).backward(retain_graph=True)
        assert_gradients((p + q)[:count], (true_p + true_q)[:count])


@pytest.mark.parametrize("head_first", [True, False])
def test_kl_against_a_list_of_shards_cut_elsewhere(device, head_first):
    tensors, leaves = both([*exact_head(ROWS, V), truth.model_like(*ROWS, V)], device)
    order = 1 if head_first else -1
    kl = lc.kl_divergence(*[lc.Logits.from_hidden(*tensors[:3]), tensors[3].split(333, -1)][::order])
    true_kl = truth.kl_divergence(*[linear(*leaves[:3]), leaves[3]][::order])
    truth.assert_kl(kl, true_kl)
    weighted_sum(kl).backward()
    weighted_sum(true_kl).backward()
    assert_gradients(tensors, leaves)


def test_one_weight_on_both_sides_of_kl(device):
    tensors, leaves = both([*exact_head(ROWS, V)[:2], exact_head(ROWS, V, seed=1)[0]], device)
    hidden, weight, other = tensors
    weighted_sum(lc.kl_divergence(*[lc.Logits.from_hidden(h, weight) for h in (hidden, other)])).backward()
    weighted_sum(truth.kl_divergence(*[linear(h, leaves[1]) for h in leaves[::2]])).backward()
    assert_gradients(tensors, leaves)


def test_log_softmax_with_strided_inputs(device):
    hidden, weight, bias = exact_head((7, 3), V)
    tensors, leaves = both([hidden, weight.T.contiguous(), bias], device)

    def arranged(hidden, weight, bias):
        return hidden.transpose(0, 1)[:, :-1], weight.T, bias

    actual = lc.log_softmax(lc.Logits.from_hidden(*arranged(*tensors), vocab_size=600))
    expected = truth.log_softmax(linear(*arranged(*leaves)), vocab_size=600)
    truth.assert_values(actual, expected)
    (weighted_sum(actual) / 8).backward()
    (weighted_sum(expected) / 8).backward()
    assert_gradients(tensors, leaves)


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_only_the_tensors_that_need_a_gradient_get_one(device, trained):
    tensors, leaves = both(exact_head(ROWS, V), device)
    given = [tensor if index == trained else tensor.detach() for index, tensor in enumerate(tensors)]
    lc.entropy(lc.Logits.from_hidden(*given)).sum().backward()
    truth.token_stats(linear(*leaves)).entropy.sum().backward()
    truth.assert_gradient(tensors[trained].grad, leaves[trained].grad)


def test_a_target_is_rounded_like_its_neighbours(device):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(size, 96, generator=generator).to(device) for size in (18, V))
    logits = lc.Logits.from_hidden(hidden, weight)
    top = lc.topk_logprobs(logits, 3)
    for place in range(3):
        stats = lc.token_stats(logits, top.indices[:, place], rank=True)
        assert stats.rank.tolist() == [place + 1] * 18
        assert truth.same_bits(stats.logprob, top.values[:, place])


def test_ignored_nan_rows_and_banned_tokens_reach_no_gradient(device):
    hidden, weight, bias = exact_head(ROWS, V)
    bias[256:520] = -torch.inf
    targets = truth.random_ids(256, *ROWS)
    targets[1, 2:5] = -100
    tensors, leaves = both([hidden, weight, bias], device)
    with torch.no_grad():
        tensors[0][1, 2], tensors[0][1, 3, 0] = torch.nan, torch.inf

    actual = lc.logprobs(lc.Logits.from_hidden(*tensors), targets.to(device))
    expected = truth.token_stats(linear(*leaves), targets).logprob
    truth.assert_values(actual, expected)
    actual.sum().backward()
    expected.sum().backward()
    assert_gradients(tensors, leaves)
    assert not tensors[0].grad[1, 2:5].any()
    assert not tensors[1].grad[256:520].any()


def test_a_nan_row_that_counts_shows_in_the_gradient(device):
    hidden, weight, _ = both(exact_head(ROWS, V), device)[0]
    with torch.no_grad():
        hidden[1, 2, 0] = torch.nan
    entropy = lc.entropy(lc.Logits.from_hidden(hidden, weight))
    entropy.sum().backward()
    assert entropy.isnan().nonzero().tolist() == [[1, 2]]
    assert weight.grad.isnan().all()


def test_autocast_settles_the_product_when_the_logits_are_made(device):
    hidden, weight, bias = exact_head(ROWS, V)
    tensors, leaves = both([hidden, weight, bias], device)
    with torch.no_grad():
        tensors[1].mul_(1 + 2**-10)  # which bfloat16 rounds away
    with torch.autocast(device, torch.bfloat16):
        logits = lc.Logits.from_hidden(*tensors)
    assert logits.dtype == torch.bfloat16
    actual, expected = lc.entropy(logits), truth.token_stats(linear(*leaves)).entropy
    truth.assert_values(actual, expected)
    with torch.autocast(device, torch.float16):
        actual.sum().backward()
    expected.sum().backward()
    assert_gradients(tensors, leaves, torch.bfloat16)


def test_what_the_checks_read(device):
    p, q = exact_head(ROWS, V), exact_head(ROWS, V, seed=1)
    options = {"vocab_size": 650, "temperature": torch.linspace(0.6, 2, 18).view(ROWS)}
    placed = options | {"temperature": options["temperature"].to(device)}
    p_logits, q_logits = (lc.Logits.from_hidden(*(t.to(device) for t in each), **placed) for each in (p, q))
    p, q, targets = linear(*p), linear(*q), truth.random_ids(650, *ROWS)
    true_p, true_q = truth.log_softmax(p, **options), truth.log_softmax(q, **options)

    pair = ops.pair_stats(p_logits, q_logits, targets.to(device), top_k=4, rank=True)
    truth.assert_kl(pair.kl, truth.kl_divergence(p, q, options, options))
    truth.assert_stats(pair.p, truth.token_stats(p, targets, 4, **options))
    truth.assert_stats(pair.q, truth.token_stats(q, targets, 4, **options))
    truth.assert_values(pair.q_at_p_top, true_q.gather(-1, pair.p.top_ids.cpu()))
    truth.assert_values(pair.p_at_q_top, true_p.gather(-1, pair.q.top_ids.cpu()))

    masses = torch.stack([part.logsumexp(-1) for part in true_p.split([100, 0, 500, 50], -1)], -1)
    truth.assert_values(ops.range_logprobs(p_logits, [0, 100, 100, 600, 650]), masses)

    rows = torch.tensor([17, 0, 7])
    truth.assert_values(p_logits.read_rows(rows), truth.transformed(p, **options).flatten(0, 1)[rows])


def test_compare_takes_a_head_on_either_side(device):
    tensors = [tensor.to(device) for tensor in exact_head(ROWS, V)]
    assert lc.compare(lc.Logits.from_hidden(*tensors), linear(*tensors)).passed
    failed = lc.compare(linear(*tensors), lc.Logits.from_hidden(*tensors, scale=2.0))
    assert not failed.passed
    assert failed.causes[0].kind == "scale"


def test_the_logits_never_exist_as_a_whole(device):
    class LargestTensor(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result):
                self.elements = max(self.elements, result.numel())
            return result

    hidden, weight, bias = both(exact_head((48,), V), device)[0]
    with LargestTensor() as largest:
        lc.entropy(lc.Logits.from_hidden(hidden, weight, bias)).sum().backward()
    assert largest.elements == weight.numel() < 48 * V


@pytest.mark.parametrize(
    ("shapes", "weight_dtype", "error", "message"),
    [
        (
            [(2, 8), (8, 30)],
            torch.float32,
            ValueError,
            r"weight has shape \[8, 30\], expected \[vocabulary, 8\]",
        ),
        ([(2, 8), (30, 8), (29,)], torch.float32, ValueError, r"bias has shape \[29\], expected \[30\]"),
        ([(2, 8), (0, 8)], torch.float32, ValueError, "no columns"),
        ([(2, 8), (30, 8)], torch.bfloat16, TypeError, "need one dtype"),
        ([(2, 8), (30, 8)], torch.float64, TypeError, "weight must be bfloat16, float16 or float32"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(shapes, weight_dtype, error, message):
    hidden, weight, *bias = (torch.zeros(shape) for shape in shapes)
    with pytest.raises(error, match=message):
        lc.Logits.from_hidden(hidden, weight.to(weight_dtype), *bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_logits_from_16_bit_operands(device, dtype):
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(shape, generator=generator).to(dtype) for shape in ((*ROWS, 24), (V, 24), (V,))]
    (tensors, leaves), ids = both(given, device), truth.random_ids(V, *ROWS)
    logits = lc.Logits.from_hidden(*tensors, float32_logits=True)
    found, exact = (
        lc.logprobs(logits, ids.to(device)),
        linear(*leaves).log_softmax(-1).gather(-1, ids[..., None])[..., 0],
    )
    assert logits.dtype == torch.float32
    torch.testing.assert_close(found.cpu().double(), exact, rtol=0, atol=2e-5)
    found.sum().backward()
    exact.sum().backward()
    assert_gradients(tensors, leaves)
