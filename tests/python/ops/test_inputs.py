"""Arguments as people have them."""

import warnings

import pytest
import torch

import logitcheck as lc
from logitcheck import ops
from logitcheck.ops import head
from logitcheck.ops.checking import stats_and_ranges
from logitcheck.ops.comparing import Columns, comparison_table
from support import truth
from support.objective import exact_head


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 1, 1), (3, 3), (3, 3, 1), (1,)])
def test_temperatures_line_up_from_the_left(backend, shape):
    x = truth.model_like(3, 3, 50)
    temperature = torch.linspace(0.5, 2, torch.Size(shape).numel()).reshape(shape)
    scaled = x.double() / temperature.reshape(*shape, *[1] * (3 - len(shape)))
    truth.assert_values(
        lc.log_softmax(lc.Logits(backend(x), temperature=backend(temperature))), scaled.log_softmax(-1)
    )


@pytest.mark.parametrize("shape", [(4,), (2, 4, 50), (2, 4, 1, 1), (2, 3)])
def test_other_shapes_of_temperature_are_refused(shape):
    with pytest.raises(ValueError, match="temperature has shape"):
        lc.Logits(torch.zeros(2, 4, 50), temperature=torch.ones(shape))


@pytest.mark.parametrize("temperature", [1e-12, 1e12])
def test_no_scale_and_the_extreme_temperatures(backend, temperature):
    x = truth.model_like(2, 50)
    for given in (temperature, backend(torch.full((2,), temperature))):
        entropy = lc.entropy(lc.Logits(backend(x), scale=None, temperature=given))
        truth.assert_values(entropy, truth.token_stats(x, temperature=temperature).entropy)


def test_a_scalar_temperature_on_the_host_is_not_copied_to_the_device():
    logits = lc.Logits(torch.zeros(2, 5, device="meta"), temperature=torch.tensor(0.5))
    assert logits.operand.transform[2:] == (0.5, None, None)


def test_a_tuple_that_may_be_the_steps_of_generate_warns():
    x = truth.model_like(2, 60)
    steps = tuple(piece.clone() for piece in x.chunk(3, -1))
    for call in (lc.entropy, lc.fingerprint, lambda side: lc.compare(side, x)):
        with pytest.warns(UserWarning, match=r"vocabulary shards.*torch\.stack\(scores, 1\)"):
            call(steps)
    with warnings.catch_warnings(), torch.inference_mode():
        warnings.simplefilter("error")
        for shards in (x.chunk(3, -1), (x + 0).chunk(3, -1), list(steps), (steps[0], x[:, 20:].clone())):
            truth.assert_values(lc.entropy(shards), truth.token_stats(x).entropy)


def test_torchs_default_dtype_and_device_change_nothing():
    tensors, q, ids = exact_head((2, 3), 300), truth.model_like(2, 3, 300), truth.random_ids(300, 2, 3)
    temperature = torch.tensor([0.7, 1.3])

    def everything():
        leaves = [each.detach().requires_grad_() for each in tensors]
        p, shards = lc.Logits.from_hidden(*leaves, temperature=temperature, softcap=9), list(q.split(200, -1))
        stats = lc.token_stats(p, ids, top_k=3, rank=True)
        results = [*stats, lc.kl_divergence(p, shards), lc.log_softmax(p), ops.range_logprobs(p, [0, 9, 300])]
        results += [ops.pair_stats(p, shards, top_k=2).q_at_p_top, p.read_rows(ids[0] % 6)]
        results += [
            *torch.func.jvp(lambda z: lc.logprobs(z, ids), (q,), (q,)),
            stats_and_ranges(p, ids[..., None], 2, 7)[1],
        ]
        return [*results, *torch.autograd.grad(sum(r.sum() for r in results if r.requires_grad), leaves)]

    expected = everything()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            results = everything()
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(truth.same_bits, results, expected))


@pytest.mark.parametrize("form", ["tensor", "shards", "head"])
def test_ranges_come_from_the_same_read(backend, form):
    hidden, weight, bias = map(backend, exact_head((3,), 20011))
    x, ids = torch.nn.functional.linear(hidden, weight, bias), backend(truth.random_ids(20011, 3, 2))
    options = {"vocab_size": 20000, "temperature": backend(torch.tensor([0.5, 1, 2]))}
    logits = lc.Logits(list(x.split(1100, -1)) if form == "shards" else x, **options)
    if form == "head":
        logits = lc.Logits.from_hidden(hidden, weight, bias, **options)
    stats, ranges = stats_and_ranges(logits, ids.clamp(max=19999), 5, 128)
    options["temperature"] = options["temperature"].cpu()
    truth.assert_stats(stats, truth.token_stats(x, ids.clamp(max=19999), 5, **options))
    parts = truth.log_softmax(x, **options).tensor_split([20000 * i // 128 for i in range(1, 128)], -1)
    truth.assert_values(ranges, torch.stack([part.logsumexp(-1) for part in parts], -1))


def test_running_out_of_memory_has_torchs_type():
    endless = torch.zeros(1, 1).expand(1 << 20, 1 << 29)
    for call in (lc.topk_logprobs, lambda x, k: ops.pair_stats(x, x, top_k=k)):
        with pytest.raises(torch.OutOfMemoryError, match="out of memory on cpu"):
            call(endless, 1 << 29)


@pytest.mark.parametrize("form", ["shards", "head"])
def test_a_comparison_of_pieces_is_that_of_the_whole_and_multiplies_once(backend, form, monkeypatch):
    hidden, weight, bias = map(backend, exact_head((2, 3), 3000))
    p, targets = torch.nn.functional.linear(hidden, weight, bias), backend(truth.random_ids(3000, 2, 3))
    q = lc.Logits((p + backend(truth.model_like(2, 3, 3000))).bfloat16(), temperature=0.9)
    whole = Columns.of(comparison_table(lc.Logits(p), q, targets, 20, 5, 0.01).cpu())
    monkeypatch.setattr(head, "_SLICE_LIMITS", dict.fromkeys(("cpu", "cuda"), (4, 1024)))
    products, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda *xs: products.append(linear(*xs)) or products[-1]
    )
    pieces = (
        lc.Logits.from_hidden(hidden, weight, bias)
        if form == "head"
        else lc.Logits(list(p.split([7, 0, 2993], -1)))
    )
    found = Columns.of(comparison_table(pieces, q, targets, 20, 5, 0.01).cpu())
    assert sum(each.numel() for each in products) == (p.numel() if form == "head" else 0)
    torch.testing.assert_close(found, whole, atol=1e-5, rtol=1e-4)
    for ours, theirs in ((found.gap_token, whole.gap_token), (found.q.top_ids, whole.q.top_ids)):
        assert torch.equal(ours.view(torch.int32), theirs.view(torch.int32))
    expected = truth.log_softmax(p).flatten(0, 1).gather(-1, found.q.top_ids.view(torch.int32).long())
    truth.assert_values(found.q.other_logprobs, expected)


@pytest.mark.large
def test_many_narrow_shards_and_columns_that_lie_apart(device):
    x, ids = truth.model_like(130, 20000).bfloat16(), truth.random_ids(19990, 130)
    exact = truth.token_stats(x[:, :19990], ids, top_k=5)
    x, ids = x.to(device), ids.to(device)
    for same in (list(x.tensor_split(70, -1)), x.T.contiguous().T):
        found = lc.token_stats(lc.Logits(same, vocab_size=19990), ids, top_k=5, rank=True)
        truth.assert_values(found.logprob, exact.logprob)
        assert torch.equal(found.top_ids.cpu(), exact.top_ids)
        assert torch.equal(found.rank.cpu(), exact.rank)
        assert (lc.kl_divergence(same, list(x.tensor_split(3, -1))) < 1e-10).all()
    assert truth.same_bits(lc.entropy(x.T.contiguous().T), lc.entropy(x))
