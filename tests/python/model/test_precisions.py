"""The noise floor is measured: under autocast and TF32, in mixed dtypes, and for quantised weights."""

import copy

import pytest
import torch
from benchmarks.models.families import on_output, wrap
from benchmarks.models.tiny import cast, tiny_model
from torch import nn
from torch.overrides import TorchFunctionMode

import logitcheck as lc
from support.live_models import plain_pair
from support.slow import mostly_slow

PROBES = ["short", "backward"]


def assert_passes_and_sees_a_small_fault(actual, expected, name="model.layers.0.input_layernorm", size=1e-3):
    result = lc.check_model(actual, expected, probes=PROBES)
    assert result.passed, str(result)
    on_output(actual.get_submodule(name), lambda y: y * (1 + size))
    assert lc.check_model(actual, expected, probes="short").module == name


def autocasting(model):
    def forward(plain, *args, **kwargs):
        with torch.autocast("cpu", torch.bfloat16):
            output = plain(*args, **kwargs)
        output.logits = output.logits.float()
        return output

    return wrap(model, forward)


def test_float32_weights_under_autocast_with_float32_logits():
    expected = tiny_model("llama")
    assert_passes_and_sees_a_small_fault(autocasting(cast(expected, torch.float32, "sdpa")), expected)


@pytest.mark.parametrize("both", [False, True])
@pytest.mark.slow
def test_training_under_autocast(both):
    expected = tiny_model("llama")
    actual = autocasting(copy.deepcopy(expected))
    result = lc.check_convergence(actual, autocasting(expected) if both else expected, steps=4)
    assert result.passed, str(result)


def test_logits_in_bfloat16_loosen_no_other_module():
    actual, expected = plain_pair()
    on_output(actual.head, torch.Tensor.bfloat16)
    assert_passes_and_sees_a_small_fault(actual, expected, "body.1")


def test_one_cast_in_the_last_module_keeps_the_others_in_float32():
    actual, expected = plain_pair(torch.bfloat16)
    on_output(actual.body[3], lambda y: y.bfloat16().to(y.dtype))
    assert_passes_and_sees_a_small_fault(actual, expected, "body.1")


def tf32(tensor, rounding=1 << 12):
    if tensor.dtype != torch.float32:
        return tensor
    kept = ((tensor.detach().view(torch.int32) + rounding) & -(1 << 13)).view(torch.float32)
    return tensor + (kept - tensor.detach())


class Tf32(TorchFunctionMode):
    """As on a card: products round their operands, while the switch is on."""

    def __init__(self, obeys):
        super().__init__()
        self.obeys = obeys

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function in (
            nn.functional.linear,
            torch.matmul,
            torch.Tensor.matmul,
            torch.Tensor.__matmul__,
        )
        if is_product and (torch.backends.cuda.matmul.allow_tf32 or not self.obeys) and args[0].shape[-1] > 1:
            args = tf32(args[0]), tf32(args[1]), *args[2:]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("obeys", "size"), [(True, 1e-4), (False, 1e-2)])
def test_tf32_that_is_on_everywhere(obeys, size):
    expected = tiny_model("llama")
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with Tf32(obeys):
            assert_passes_and_sees_a_small_fault(cast(expected, torch.float32, "sdpa"), expected, size=size)
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("rounding", [0, 1 << 12])
def test_a_kernel_that_uses_tf32_when_it_is_given_float32(rounding):
    expected = tiny_model("llama")
    actual = cast(expected, torch.bfloat16)
    linear = actual.model.layers[0].mlp.down_proj
    wrap(linear, lambda _, hidden: tf32(hidden, rounding) @ tf32(linear.weight, rounding).T)
    assert_passes_and_sees_a_small_fault(actual, expected, "model.layers.1.mlp.down_proj", 3e-4)


def test_a_table_of_integers_is_no_quantised_weight():
    actual, expected = plain_pair()
    actual.body.register_buffer("blocks", torch.arange(144, dtype=torch.int32).view(12, 12))
    on_output(actual.body[1], lambda y: 2 * y - y.detach())
    assert lc.check_model(actual, expected).module == "body.1"


class Quantised(nn.Module):
    def __init__(self, linear, bits):
        super().__init__()
        weight, self.bits, self.zero = linear.weight.detach(), bits, 2 ** (bits - 1)
        self.register_buffer("steps", weight.abs().amax(1, keepdim=True) / (self.zero - 1))
        codes = ((weight / self.steps).round() + self.zero).to(torch.uint8)
        self.register_buffer("codes", codes if bits == 8 else codes[:, ::2] * 16 + codes[:, 1::2])

    def forward(self, hidden):
        codes = (
            self.codes if self.bits == 8 else torch.stack([self.codes // 16, self.codes % 16], 2).flatten(1)
        )
        return hidden @ ((codes.float() - self.zero) * self.steps).T


def quantised(bits):
    expected = tiny_model("llama")
    actual = copy.deepcopy(expected)
    for name, module in list(actual.model.named_modules()):
        if isinstance(module, nn.Linear):
            actual.model.set_submodule(name, Quantised(module, bits))
    return actual, expected


@pytest.mark.parametrize(("bits", "factor"), [(8, 1.01), (4, 1.08)])
@pytest.mark.parametrize(
    "fault",
    mostly_slow(
        [
            lambda module, factor: module.steps.mul_(factor),
            lambda module, _: setattr(module, "zero", module.zero - 1),
            lambda module, _: module.steps[5].mul_(-1),
        ],
        3,
    ),
)
def test_a_quantised_weight_may_be_rounded_and_nothing_else(bits, factor, fault):
    actual, expected = quantised(bits)
    result = lc.check_model(actual, expected, probes="short")
    assert result.passed, str(result)
    fault(actual.get_submodule(name := "model.layers.1.mlp.up_proj"), factor)
    result = lc.check_model(actual, expected, probes="short")
    assert (result.module, result.causes[0].kind) == (name, "weights"), str(result)


@pytest.mark.parametrize(("bits", "axis"), [(8, 1), (4, 0)])
def test_among_weights_rounded_in_place_the_broken_one_is_named(bits, axis):
    torch.manual_seed(0)
    expected = nn.Sequential(nn.Embedding(50, 64), *(nn.Linear(64, 64) for _ in range(5)), nn.Linear(64, 50))
    actual = copy.deepcopy(expected)
    for weight in (layer.weight.data for layer in actual[1:6]):
        step = weight.abs().amax(axis, keepdim=True) / (2 ** (bits - 1) - 1)
        weight.div_(step).round_().mul_(step)
    result = lc.check_model(actual, expected, probes="short")
    assert result.headline.startswith("FAILED: actual has 5 weights rounded"), str(result)
    actual[5].weight.data[9] *= 2
    result = lc.check_model(actual, expected, probes="short")
    assert result.headline == "FAILED: 5.weight differs by more than rounding", str(result)
    assert [one.kind for one in result.weights] == ["values", *["quantised"] * 4]
    on_output(actual[0], lambda y: 2 * y)
    assert lc.check_model(actual, expected, probes="short").module == "0"


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_model_in_a_trace_gets_the_floor_of_a_plain_rounding(bits, tmp_path):
    actual, expected = quantised(bits)
    with lc.trace(actual, tmp_path):
        actual(torch.arange(3, 40)[None])
    result = lc.check_model(lc.Trace.load(tmp_path), expected)
    assert (result.passed, "could not be read" in " ".join(result.resolution)) == (True, True), str(result)


def test_noise_factor_means_here_what_it_means_for_logits():
    expected = tiny_model("llama")
    limits = [
        lc.check_model(cast(expected, torch.bfloat16), expected, probes="short", noise_factor=factor).limits
        for factor in (3, 6)
    ]
    assert limits[1]["mean_kl"] / limits[0]["mean_kl"] == pytest.approx(2)


@pytest.mark.slow
def test_a_large_vocabulary_is_widened_a_piece_at_a_time():
    torch.manual_seed(0)
    expected = nn.Sequential(nn.Embedding(70_000, 128), nn.GELU(), nn.Linear(128, 70_000, bias=False))
    actual = copy.deepcopy(expected).bfloat16()
    assert lc.check_model(actual, expected, probes="short")
    on_output(actual[2], lambda y: y * (1 + 1e-3 * (torch.arange(70_000) > 67_000)).to(y.dtype))
    result = lc.check_model(actual, expected, probes="short")
    assert (result.module, result.probe) == ("2", "short")
