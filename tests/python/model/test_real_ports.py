"""Ports that others wrote, against transformers."""

import copy

import pytest
from benchmarks.models.tiny import VOCABULARY, tiny_model

import logitcheck as lc
from support.environments import installed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _ports(monkeypatch):
    monkeypatch.syspath_prepend(installed("ports"))


def litgpt_llama(reference, **changes):
    from litgpt import GPT, Config
    from litgpt.scripts.convert_hf_checkpoint import copy_weights_hf_llama

    sizes = {"n_layer": 2, "n_head": 4, "n_query_groups": 2, "n_embd": 64, "intermediate_size": 96}
    settings = {"padded_vocab_size": VOCABULARY, "block_size": 2048, "norm_eps": 1e-6, "rope_base": 10_000}
    config, state = Config.from_name("Llama-2-7b-hf", **sizes, **settings | changes), {}
    copy_weights_hf_llama(config, {}, state, reference.state_dict())
    port = GPT(config)
    port.load_state_dict(state)
    return port


def with_its_own_cache(model, input_ids, cache_position=None):
    if cache_position is not None and cache_position[0] == 0:
        model.set_kv_cache(len(input_ids), dtype=model.lm_head.weight.dtype)
    return model(input_ids, cache_position)


def test_litgpts_llama_passes_and_its_wrong_rotary_base_is_named():
    reference = tiny_model("llama")
    result = lc.check_model(litgpt_llama(reference), reference, call=with_its_own_cache)
    assert result.passed, str(result)
    assert {"decode", "chunked", "backward"} <= {run.name for run in result.probes if run.status == "passed"}
    result = lc.check_model(litgpt_llama(reference, rope_base=500_000), reference, call=with_its_own_cache)
    assert (result.module, result.faults[0].argument) == ("", "cos"), str(result)
    assert "passes a wrong `cos` to transformer.h.0" in result.headline


@pytest.mark.parametrize("scheme", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchaos_int8_passes_and_hides_no_fault(scheme):
    from torchao import quantization

    reference = tiny_model("llama")
    quantization.quantize_(port := copy.deepcopy(reference), getattr(quantization, scheme)())
    result = lc.check_model(port, reference)
    assert result.passed, str(result)
    port.model.layers[1].self_attn.scaling *= 1.02
    assert lc.check_model(port, reference).module == "model.layers.1.self_attn"


@pytest.mark.pretrained
def test_rounded_activations_pass_in_a_trained_model_with_outliers():
    from torchao import quantization

    from logitcheck.runners.models.loading import load_model, load_tokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    port, reference = load_model(name), load_model(name)
    quantization.quantize_(port.model, quantization.Int8DynamicActivationInt8WeightConfig())
    result = lc.check_model(port, reference, tokenizer=load_tokenizer(name), probes=["short", "special"])
    assert result.passed, str(result)
