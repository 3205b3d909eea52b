"""Testing a fused kernel in a mini Llama: module by module, and by training with and without it.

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
    """Its backward treats the norm as a constant. The forward is right, so logits cannot show that."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        normed, weight, inverse_size = ctx.saved_tensors
        return inverse_size * grad * weight, (grad * normed).sum((0, 1)), None


@cache
def stock_model(dtype: torch.dtype) -> Any:
    torch.manual_seed(42)
    config = LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def patched_model(dtype: torch.dtype, norm: type[FusedRMSNorm]) -> Any:
    model = copy.deepcopy(stock_model(dtype))
    norms: list[Any] = [module for module in model.modules() if isinstance(module, LlamaRMSNorm)]
    for module in norms:
        module.forward = lambda x, m=module: norm.apply(x, m.weight, m.variance_epsilon)
    return model


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_fused_norm_converges_like_the_stock_one(dtype: torch.dtype) -> None:
    lc.assert_converges_alike(patched_model(dtype, FusedRMSNorm), stock_model(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_wrong_gradient_is_caught(dtype: torch.dtype) -> None:
    with pytest.raises(AssertionError, match="FAILED"):
        lc.assert_converges_alike(patched_model(dtype, CarelessRMSNorm), stock_model(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_module_with_the_wrong_gradient_is_named(dtype: torch.dtype) -> None:
    actual, expected = patched_model(dtype, CarelessRMSNorm), stock_model(dtype)
    result = lc.check_model(actual, expected, probes=["short", "backward"])
    assert (result.module, result.probe) == ("model.norm", "backward")
