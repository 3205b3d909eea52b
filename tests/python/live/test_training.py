import math

import pytest
import torch
from benchmarks.models.families import on_output
from benchmarks.models.tiny import cast, tiny_model

import logitcheck as lc
from support.live_models import plain_pair


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_attention_converges_alike_and_a_wrong_gradient_does_not(dtype):
    expected = tiny_model("llama")
    actual = cast(expected, dtype, "sdpa")
    assert lc.check_convergence(actual, expected, steps=8)
    on_output(actual.model.layers[1].self_attn, torch.Tensor.detach)
    with pytest.raises(AssertionError, match="FAILED"):
        lc.assert_converges_alike(actual, expected, steps=8)


def test_a_scaled_loss_fails_although_adam_hides_it():
    expected = tiny_model("llama")
    actual, loss = cast(expected, torch.float32), expected.loss_function
    actual.loss_function = lambda **arguments: 1.05 * loss(**arguments)
    assert "loss_gap" in {gate.name for gate in lc.check_convergence(actual, expected, steps=2).failures}


def test_a_run_that_ends_in_nan_fails():
    assert not lc.check_convergence(
        *plain_pair(), optimizer=lambda weights: torch.optim.SGD(weights, math.inf)
    )


def test_too_few_batches_are_refused():
    with pytest.raises(lc.InputError, match="3 steps need 4 batches"):
        lc.check_convergence(*plain_pair(), batches=[[1, 2, 3]] * 3, steps=3)
