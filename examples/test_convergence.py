"""A convergence test: train a mini Llama with stock and with patched layers, and compare fingerprints.

Three runs make one check, all at the dtype under test. The stock run is expected, the patched run is
actual, and a second stock run with another attention implementation is the baseline: it shows how far two
correct runs drift apart, so no tolerance is tuned by hand.

    pytest examples/test_convergence.py
"""

import copy
from functools import cache
from typing import Any

import pytest
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import logitcheck as lc

VOCABULARY = 512
DTYPES = [torch.float32, torch.bfloat16]


class FusedRMSNorm(torch.autograd.Function):
    """The implementation under test. In a real project this would launch a kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inverse_size = 1 / (x.float().square().mean(-1, keepdim=True) + epsilon).sqrt()
        ctx.save_for_backward(x * inverse_size, weight, inverse_size)
        return (x * (inverse_size * weight)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, weight, inverse_size = ctx.saved_tensors
        scaled = grad.float() * weight
        grad_x = inverse_size * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        return grad_x, (grad * normed).sum((0, 1)), None


class CarelessRMSNorm(FusedRMSNorm):
    """Its backward treats the norm as a constant. The forward is right, so only training can show that."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, weight, inverse_size = ctx.saved_tensors
        return inverse_size * grad * weight, (grad * normed).sum((0, 1)), None


def make_batches(count: int) -> Tensor:
    """Text that a model can learn in a few steps."""
    frequency = torch.arange(1, VOCABULARY + 1) ** -1.5
    tokens = torch.multinomial(frequency, count * 6 * 24, replacement=True).view(count, 6, 24)
    tokens[..., 1::2] = tokens[..., ::2] // 2
    return tokens


def train(model: Any, steps: int, rate: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    for batch in make_batches(steps):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@cache
def warmed_up_model() -> Any:
    """Where all runs start. A new model is flat, which hides bugs, and its first steps are chaotic."""
    torch.manual_seed(42)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = AutoModelForCausalLM.from_config(config)
    train(model, steps=64, rate=3e-3)
    return model


@cache
def run_mini_model(
    dtype: torch.dtype, norm: type[FusedRMSNorm] | None = None, attention: str = "eager"
) -> lc.Fingerprint:
    model = copy.deepcopy(warmed_up_model()).to(dtype)
    model.set_attn_implementation(attention)
    if norm is not None:
        norms: list[Any] = [module for module in model.modules() if isinstance(module, LlamaRMSNorm)]
        for module in norms:
            module.forward = lambda x, m=module: norm.apply(x, m.weight, m.variance_epsilon)

    torch.manual_seed(0)
    train(model, steps=32, rate=3e-4)
    batch = make_batches(1)[0]
    with torch.no_grad():
        return lc.fingerprint(model.eval()(batch).logits[:, :-1], targets=batch[:, 1:])


def assert_converges_alike(norm: type[FusedRMSNorm], dtype: torch.dtype) -> None:
    lc.assert_logits_close(
        run_mini_model(dtype, norm), run_mini_model(dtype), baseline=run_mini_model(dtype, attention="sdpa")
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_fused_norm_converges_like_the_stock_one(dtype: torch.dtype) -> None:
    assert_converges_alike(FusedRMSNorm, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_wrong_gradient_is_caught(dtype: torch.dtype) -> None:
    with pytest.raises(AssertionError, match="FAILED"):
        assert_converges_alike(CarelessRMSNorm, dtype)
