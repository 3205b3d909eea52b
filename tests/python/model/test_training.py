import copy
import math

import pytest
import torch
from benchmarks.models.families import FAMILIES, on_output
from benchmarks.models.mixtures import mixtral
from benchmarks.models.scoring import CHANGES
from benchmarks.models.tiny import cast, tiny_model
from torch import nn

import logitcheck as lc
from support.live_models import plain_pair, tiny_llava


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_another_attention_converges_alike_and_a_wrong_gradient_does_not(dtype):
    expected = tiny_model("llama")
    actual = cast(expected, dtype, "sdpa")
    result = lc.check_convergence(actual, expected, steps=8)
    assert result.headline.startswith("PASSED: the models train alike for 8 steps: "), str(result)
    on_output(actual.model.layers[1].self_attn, torch.Tensor.detach)
    with pytest.raises(AssertionError, match="FAILED"):
        lc.assert_converges_alike(actual, expected, steps=8)


def test_a_scaled_loss_fails_although_adam_hides_it():
    expected = tiny_model("llama")
    actual, loss = cast(expected, torch.float32), expected.loss_function
    actual.loss_function = lambda **arguments: 1.05 * loss(**arguments)
    assert "loss_gap" in {gate.name for gate in lc.check_convergence(actual, expected, steps=2).failures}


def with_scaled_gradient(tensor, scale):
    tensor.register_hook(lambda gradient: scale * gradient) if tensor.requires_grad else None
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_a_right_loss_with_a_scaled_gradient_fails_and_rounding_is_not_blamed(dtype):
    expected = tiny_model("llama")
    actual, loss = cast(expected, dtype), expected.loss_function
    actual.loss_function = lambda **arguments: with_scaled_gradient(loss(**arguments), 1.25)
    result = lc.check_convergence(actual, expected, steps=4)
    assert ("gradient_gap" in {gate.name for gate in result.failures}, result.module) == (True, "")
    assert not result.causes
    assert result.hints[0].startswith("the model's own forward has a wrong gradient")


@pytest.mark.parametrize("family", ["port", "moe_port"])
@pytest.mark.slow
def test_gradients_are_compared_under_other_names(family):
    parts, expected = FAMILIES[family].pair(torch.float32)
    assert lc.check_convergence(parts.model, expected, steps=2)
    on_output(parts.head, lambda logits: with_scaled_gradient(logits, 2))
    assert "gradient_gap" in {
        gate.name for gate in lc.check_convergence(parts.model, expected, steps=2).failures
    }


@pytest.mark.slow
def test_a_padded_vocabulary_without_mass_converges_alike():
    parts, expected = FAMILIES["port"].pair(torch.float32)
    CHANGES["vocabulary_padded"].make(parts)
    assert lc.check_convergence(parts.model, expected, steps=2)


def test_a_gradient_of_nan_does_not_match_one_of_zeros():
    actual, expected = plain_pair()
    for model, value in ((actual, 0.0), (expected, math.nan)):
        model.register_forward_hook(lambda _, __, logits, value=value: with_scaled_gradient(logits, value))
    assert "gradient_gap" in {gate.name for gate in lc.check_convergence(actual, expected, steps=1).failures}


def test_a_weight_that_only_one_side_trains_fails():
    actual, expected = plain_pair(torch.bfloat16)
    actual.body[3].weight.requires_grad_(False)
    (gate,) = (
        gate for gate in lc.check_convergence(actual, expected, steps=1).gates if gate.name == "gradient_gap"
    )
    assert (gate.passed, gate.where, gate.value) == (False, "body.3.weight", 1)


def test_a_run_that_ends_in_nan_fails():
    assert not lc.check_convergence(
        *plain_pair(), optimizer=lambda weights: torch.optim.SGD(weights, math.inf)
    )


def test_too_few_batches_are_refused():
    with pytest.raises(lc.InputError, match="3 steps need 4 batches"):
        lc.check_convergence(*plain_pair(), batches=[[1, 2, 3]] * 3, steps=3)


def test_a_weight_of_few_values_is_judged_too():
    actual, expected = plain_pair()
    for model, factor in ((actual, 50), (expected, 1)):
        model.body.heat = nn.Parameter(torch.tensor([0.9, 1.2]))
        on_output(
            model.body, lambda y, one=model.body, by=factor: y * with_scaled_gradient(one.heat.sum(), by)
        )
    assert lc.check_convergence(actual, expected, steps=1).module == "body"


@pytest.mark.slow
def test_batches_keep_all_their_keys():
    expected, inputs = tiny_llava()
    actual = copy.deepcopy(expected)
    batches = [inputs | {"labels": inputs["input_ids"].masked_fill(inputs["input_ids"] == 5, -100)}] * 3
    assert lc.check_convergence(actual, expected, steps=2).status == "incomplete"
    assert lc.check_convergence(actual, expected, steps=2, batches=batches)
    on_output(actual.model.multi_modal_projector.act, lambda y: with_scaled_gradient(y, 2))
    result = lc.check_convergence(actual, expected, steps=2, batches=batches)
    assert result.module.startswith("model.multi_modal_projector")


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "dtype"), [(0, torch.bfloat16), (6, torch.bfloat16), (0, torch.float16)])
def test_a_harmless_mixture_converges_alike(seed, dtype):
    expected = mixtral(seed)
    result = lc.check_convergence(cast(expected, dtype, "sdpa"), expected)
    assert result.passed, str(result)


def test_training_that_cannot_be_repeated_is_not_blamed_on_the_kernel():
    expected = tiny_model("llama")
    result = lc.check_convergence(copy.deepcopy(expected), expected, steps=1, baseline_mean_kl=0)
    assert [gate.name for gate in result.failures] == ["baseline_mean_kl"]
    assert "Two runs of expected itself" in result.hints[0]
