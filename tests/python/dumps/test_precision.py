"""Without a threshold, the limit follows the precision that the runs computed in."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import logitcheck as lc
from support.model_like import noise, noisy

IDS = torch.randint(128, (2, 24), generator=torch.Generator().manual_seed(0))
HIDDEN = noise(32, 64)
LAYERS = r"layers\.\d+$"


def llama(width=64, layers=2, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=128, num_attention_heads=4, **sizes, **settings)
    return transformers.LlamaForCausalLM(config).eval()


def variant(model, dtype):
    model = copy.deepcopy(model).to(dtype)
    model.set_attn_implementation("eager")
    return model


def interleaved(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


@pytest.fixture
def dump(tmp_path_factory):
    def write(model, modules="", **arguments):
        path = tmp_path_factory.mktemp("run")
        with torch.no_grad(), lc.Dumper(model, path, modules=modules):
            model(IDS, **arguments)
        return path

    return write


@pytest.mark.parametrize(
    ("dtype", "status"),
    [(torch.float32, "failed"), (torch.float16, "failed"), (torch.bfloat16, "incomplete")],
)
def test_a_wrong_rotary_layout_does_not_pass(dump, monkeypatch, dtype, status):
    reference = llama(initializer_range=0.025)
    baseline, trusted = dump(reference), dump(variant(reference, dtype))
    assert lc.compare_dumps(baseline, trusted, strict=True)
    monkeypatch.setattr(modeling_llama, "rotate_half", interleaved)
    target = dump(copy.deepcopy(reference).to(dtype))
    assert lc.compare_dumps(baseline, target).status == status
    measured = lc.compare_dumps(baseline, target, noise_path=trusted)
    assert measured.first_divergence.label == "model.layers.0.self_attn.o_proj.output"
    assert lc.compare_dumps(baseline, target, diff_threshold=1e-3)


@pytest.mark.parametrize("width", [32, 128])
@pytest.mark.parametrize("has_noise_run", [False, True])
def test_a_tanh_gelu_fails_in_float32(dump, width, has_noise_run):
    reference = llama(width, hidden_act="gelu").bfloat16().float()  # as a 16-bit checkpoint loads
    port = copy.deepcopy(reference)
    port.model.layers[1].mlp.act_fn = nn.GELU("tanh")
    noise_path = dump(variant(reference, torch.float32)) if has_noise_run else None
    result = lc.compare_dumps(dump(reference), dump(port), noise_path=noise_path)
    assert (result.status, result.first_divergence.label) == ("failed", "model.layers.1.mlp.act_fn.output")


@pytest.mark.parametrize("modules", ["", "^$"])
def test_float32_rounding_may_grow_with_depth(dump, modules):
    reference = llama(layers=12, initializer_range=0.15)
    runs = dump(variant(reference, torch.float64), modules), dump(reference, modules)
    assert lc.compare_dumps(*runs, strict=True)


@pytest.mark.parametrize("modules", ["", LAYERS])
def test_float32_rounding_may_grow_with_the_position(dump, modules):
    reference = llama(initializer_range=0.1)
    port, far = copy.deepcopy(reference), torch.arange(30_000, 30_024)[None]
    port.model.rotary_emb.inv_freq = port.model.rotary_emb.inv_freq.nextafter(torch.tensor(0.0))
    result = lc.compare_dumps(*(dump(model, modules, position_ids=far) for model in (reference, port)))
    assert result.passed
    assert max(bundle.rel_diff for bundle in result.bundles) > 2e-9  # twice the limit near position 0


@pytest.mark.parametrize("modules", ["", LAYERS, "^$"])
def test_float32_values_under_autocast_are_of_a_16_bit_run(dump, modules):
    reference = llama()
    port = copy.deepcopy(reference)
    forward = torch.autocast("cpu", torch.bfloat16)(port.forward)
    port.forward = lambda ids: {"logits": forward(ids).logits.float()}  # as accelerate prepares a model
    result = lc.compare_dumps(dump(reference, modules), dump(port, modules), strict=True)
    assert result.passed
    assert (result.bundles[-1].tensors.target.dtype, result.bundles[-1].precision) == (
        "torch.float32",
        "bfloat16",
    )


def test_one_wrong_token_is_not_put_down_to_precision(runs):
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    runs.both("h", x, torch.cat([x[:-1], 1.1 * x[-1:]]))
    result = runs.compare()
    assert 0 < result.first_divergence.rel_diff < 1e-3
    assert result.hints == []


def test_a_stray_rounding_in_a_float32_model_is_a_fault(dump):
    reference = llama()
    port = copy.deepcopy(reference)
    port.model.layers[1].mlp.register_forward_hook(lambda *call: call[2].bfloat16().float())
    runs = dump(reference), dump(port)
    result = lc.compare_dumps(*runs)
    assert (result.first_divergence.label, "--precision" in result.hints[0]) == (
        "model.layers.1.mlp.output",
        True,
    )
    assert lc.compare_dumps(*runs, precision=torch.bfloat16)


@pytest.mark.parametrize("options", [{}, {"filter": "router"}])
def test_any_16_bit_tensor_shows_the_precision_of_its_run(runs, options):
    runs.both("router", HIDDEN, noisy(HIDDEN, 0.01))
    assert runs.compare().status == "failed"
    runs.both("hidden", HIDDEN, HIDDEN.bfloat16())
    assert runs.compare(**options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_values_that_were_saved_as_float32_show_it_too(runs, dtype):
    runs.both("hidden", HIDDEN, HIDDEN.to(dtype).float().numpy())
    assert (runs.compare().status, f"torch.{runs.only().precision}") == ("passed", str(dtype))


def test_embeddings_weights_and_masks_that_fit_16_bits_do_not(runs):
    runs.both("embedding", HIDDEN.bfloat16().float())
    runs.both("logits", HIDDEN, noisy(HIDDEN, 1e-3))
    runs.both("param__weight", HIDDEN.bfloat16().float())
    runs.both("mask", torch.ones(8, 8).tril())
    assert runs.compare().first_divergence.name == "logits"


def test_a_pass_states_the_error_that_it_allows(runs):
    runs.both("hidden", HIDDEN, HIDDEN.bfloat16())
    assert runs.compare().resolution == ["a relative error of 0.045 in a tensor would pass"]
    assert "a relative error of 0.045" in runs.command().words
