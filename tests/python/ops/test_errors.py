import math

import pytest
import torch

import logitcheck as lc
from logitcheck.ops.native import operators


@pytest.fixture
def x(backend):
    return backend(torch.zeros(2, 3, 7))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.float8_e4m3fn, torch.bool])
def test_other_dtypes_name_the_supported_ones(backend, x, dtype):
    message = f"bfloat16, float16 or float32, got {dtype}"
    with pytest.raises(TypeError, match=message):
        lc.entropy(x.to(dtype))
    with pytest.raises(TypeError, match=message):
        lc.log_softmax(x, dtype=dtype)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lc.entropy(x.tolist()), TypeError, "torch tensor, got list"),
        (lambda x: lc.entropy(x.cpu().numpy()), TypeError, "got ndarray"),
        (lambda x: lc.entropy(x.to_sparse()), TypeError, "sparse"),
        (lambda x: lc.entropy(x[0, 0, 0]), ValueError, "scalar"),
        (lambda x: lc.entropy(x[..., :0]), ValueError, "no columns"),
        (lambda x: lc.entropy([]), ValueError, "empty"),
        (lambda x: lc.entropy([x, x[:1]]), ValueError, r"\[2, 3, 7\].*\[1, 3, 7\]"),
        (lambda x: lc.kl_divergence(x, x[:1]), ValueError, r"\[2, 3, 7\].*\[1, 3, 7\]"),
        (lambda x: lc.topk_logprobs(x, 8), ValueError, "size 7, got 8"),
        (lambda x: lc.topk_logprobs(x, -1), ValueError, "got -1"),
        (lambda x: lc.topk_logprobs(x, 2.0), TypeError, "integer, got 2.0"),
        (lambda x: lc.topk_logprobs(lc.Logits(x, vocab_size=4), 5), ValueError, "size 4, got 5"),
        (lambda x: lc.Logits(x, vocab_size=8), ValueError, "width 7, got 8"),
        (lambda x: lc.Logits(x, vocab_size=0), ValueError, "got 0"),
        (lambda x: lc.Logits(x, temperature="1"), TypeError, "temperature.*str"),
        (lambda x: lc.Logits(x, temperature=x[0, :, 0] + 1), ValueError, r"\[3\].*\[2, 3\]"),
        (lambda x: lc.Logits(x, temperature=(x[..., 0] + 1).requires_grad_()), ValueError, "no gradient"),
        (lambda x: lc.logprobs(x, x[..., 0]), TypeError, "integers, got torch.float32"),
        (lambda x: lc.logprobs(x, x[:, :2, 0].long()), ValueError, r"\[2, 2\].*\[2, 3\]"),
        (lambda x: lc.logprobs(x, x[..., 0].long().to("meta")), ValueError, "on meta"),
        (lambda x: lc.kl_divergence(x, x.to("meta")), ValueError, "meta"),
        (lambda x: lc.token_stats(x, rank=True), ValueError, "one target a row"),
        (lambda x: lc.token_stats(x, x.long(), rank=True), ValueError, "one target a row"),
    ],
)
def test_bad_arguments_name_their_values(backend, x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)


@pytest.mark.parametrize("name", ["scale", "softcap", "temperature"])
@pytest.mark.parametrize("value", [0, -1.0, math.nan, math.inf, 1e-30])
def test_parameters_must_be_positive_and_finite(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a positive number.*got {value}"):
        lc.Logits(torch.zeros(3), **{name: value})


@pytest.mark.parametrize("stray", [5, 7, 2**40])
def test_an_id_beyond_the_vocabulary(backend, x, stray):
    logits, ids = lc.Logits(x, vocab_size=5), backend(torch.tensor([[0, 1, 2], [3, stray, 4]]))
    if backend.runs_cuda_kernels:
        assert torch.equal(lc.logprobs(logits, ids).isnan(), ids == stray)
    else:
        with pytest.raises(IndexError, match=f"{stray} in row 4 is outside the vocabulary of 5"):
            lc.logprobs(logits, ids)


@pytest.mark.parametrize("bad", [0.0, -2.0, math.nan, math.inf])
def test_a_bad_temperature_in_one_row(backend, x, bad):
    temperature = backend(torch.tensor([[1, 1, 1], [1, bad, 1]]))
    if backend.device == "cuda":
        assert torch.equal(lc.entropy(lc.Logits(x, temperature=temperature)).isnan(), temperature != 1)
    else:
        with pytest.raises(ValueError, match=f"got {bad} for row 4"):
            lc.entropy(lc.Logits(x, temperature=temperature))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": torch.zeros(3, 1, dtype=torch.int64)}, r"shape \[3, 1\], expected \[2, 1\]"),
        ({"ids": torch.zeros(2, 1, dtype=torch.int32)}, "int64"),
        ({"k": 8}, "got 8"),
        ({"column_offset": 1}, "beyond the vocabulary"),
        ({"vocab_size": 9}, "all 9 columns"),
        ({"rank": True}, "one target"),
        ({"row_temperatures": torch.zeros(2)}, "temperature must be"),
        ({"logits": torch.zeros(2, 7, dtype=torch.float64)}, "bfloat16, float16 or float32"),
        ({"logits": torch.zeros([3] * 7 + [7])[(slice(2),) * 7]}, "leading axes"),
    ],
)
def test_the_bare_operator_checks_its_arguments_too(changes, message):
    arguments = {"logits": torch.zeros(2, 7), "target_values": None, "scale": 1.0, "softcap": 0.0}
    arguments |= {
        "temperature": 1.0,
        "row_temperatures": None,
        "floors": None,
        "column_offset": 0,
        "vocab_size": 7,
    }
    arguments |= {"ids": None, "k": 0, "rank": False, "finish": True}
    assert len(operators.scan(**arguments)) == 3
    # Which of the two depends on the version of torch.
    with pytest.raises((ValueError, RuntimeError), match=message):
        operators.scan(**arguments | changes)
