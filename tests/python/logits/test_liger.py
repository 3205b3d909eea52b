import math
from functools import partial

import pytest
import torch
import transformers

import logitcheck as lc
from logitcheck.compat import liger
from support.model_like import model_like

LOGITS = model_like(2, 5, 300)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_logprobs_and_their_top_k(dtype, device):
    logits = LOGITS.to(device, dtype, copy=True).requires_grad_()
    logprobs = liger.get_logprobs(logits)
    assert (logprobs.dtype, logprobs.requires_grad) == (torch.float32, False)
    torch.testing.assert_close(logprobs.double(), logits.double().log_softmax(-1), rtol=1e-6, atol=1e-5)
    for tensor in (logprobs, logits):  # it does not normalise
        top = liger.get_topk(tensor)
        assert torch.equal(top.values, tensor.topk(20).values)
        assert torch.equal(tensor.gather(-1, top.indices), top.values)
        assert not top.values.requires_grad


def test_top_k_does_not_hide_nan():
    logits = LOGITS.clone()
    logits[1, 1, 299] = math.nan
    assert liger.get_topk(logits, k=3).values.isnan().nonzero().tolist() == [[1, 1, 0]]


@pytest.mark.parametrize(
    ("first", "second", "passes"),
    [
        (1.0, 2.0, True),
        (2.0, 1.0, False),  # rtol scales with the second
        (math.nan, math.nan, True),
        (math.inf, math.inf, True),
        (-math.inf, -math.inf, True),
        (math.nan, 1.0, False),
        (1.0, math.nan, False),
        (1.0, math.inf, False),
        (-math.inf, math.inf, False),
    ],
)
def test_which_elements_match(first, second, passes):
    pair = torch.tensor(first, dtype=torch.bfloat16), torch.tensor(second)
    if passes:
        assert liger.assert_verbose_allclose(*pair, rtol=0.5) is None
    else:
        with pytest.raises(AssertionError, match="mismatched elements: 1"):
            liger.assert_verbose_allclose(*pair, rtol=0.5)


@pytest.mark.parametrize("chunk", [2, 7, 1 << 20])
def test_the_message_lists_the_first_mismatches_in_order(chunk, monkeypatch):
    monkeypatch.setattr(liger, "_CHUNK_ELEMENTS", chunk)
    second = torch.zeros(3, 5).T
    second[0, 2], second[1, 0], second[4, 1] = 1, 2, 3
    with pytest.raises(AssertionError) as caught:
        liger.assert_verbose_allclose(torch.zeros(5, 3), second, max_print=2, extra_info="[loss] ")
    assert str(caught.value).splitlines() == [
        "[loss] mismatched elements: 3",
        "at (0, 2): tensor1 has 0.0, tensor2 has 1.0",
        "at (1, 0): tensor1 has 0.0, tensor2 has 2.0",
        "... and 1 more",
    ]


def test_shapes_must_be_equal_but_may_be_empty():
    liger.assert_verbose_allclose(torch.zeros(0, 3), torch.zeros(0, 3))
    with pytest.raises(AssertionError, match="shapes differ"):
        liger.assert_verbose_allclose(torch.zeros(1, 3), torch.zeros(3))


def test_a_nan_tolerance_is_not_a_pass():
    with pytest.raises(ValueError, match="0 or more"):
        liger.assert_verbose_allclose(torch.zeros(1), torch.ones(1), atol=math.nan)


@pytest.fixture(scope="module")
def run_mini_model():
    """As Liger's convergence tests do it: a new bfloat16 model, 32 small steps, and then one batch."""

    def run(activation="silu", attention="sdpa", norm=None):
        torch.manual_seed(42)
        sizes = {
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        config = transformers.Qwen2Config(
            vocab_size=2000, num_hidden_layers=2, hidden_act=activation, **sizes
        )
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention
        ).bfloat16()
        for module in model.modules() if norm else ():
            if type(module).__name__.endswith("RMSNorm"):
                module.forward = partial(norm, module)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        batches = torch.multinomial(torch.arange(1, 2001.0) ** -1.2, 33 * 128, replacement=True).view(
            33, 4, 32
        )
        for batch in batches[:-1]:
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return lc.fingerprint(model.eval()(batches[-1]).logits)

    return run


@pytest.mark.slow
def test_the_guides_change_fails_gelu_for_silu_and_passes_a_fused_norm(run_mini_model):
    def fused(norm, x):
        return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), 1e-6).to(x.dtype)

    expected, baseline = run_mini_model(), run_mini_model(attention="eager")
    assert not lc.compare(run_mini_model("gelu"), expected, baseline=baseline)
    assert lc.compare(run_mini_model(norm=fused), expected, baseline=baseline)
