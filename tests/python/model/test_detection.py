"""Faults are found and placed, and harmless changes pass. benchmarks/models has the full study."""

import copy

import pytest
import torch
from benchmarks.models.families import FAMILIES, on_output, wrap
from benchmarks.models.mutants import Renamed
from benchmarks.models.port import Port
from benchmarks.models.scoring import CHANGES, run_case
from benchmarks.models.tiny import cast, tiny_model

import logitcheck as lc
from support.live_models import Plain, plain_pair
from support.slow import mostly_slow_rows


def changed(family, change, dtype=torch.float32):
    parts, expected = FAMILIES[family].pair(dtype)
    CHANGES[change].make(parts)
    return parts.model, expected


@pytest.mark.parametrize(
    ("family", "change", "dtype"),
    mostly_slow_rows(
        [
            ("llama", "attention_scale_in_every_layer", "bfloat16"),
            ("llama", "rotary_base", "float16"),
            ("llama", "norm_overwrites_its_input", "float32"),
            ("llama", "mlp_detached", "float32"),
            ("llama", "weight_gradient_halved", "float32"),
            ("llama", "nan_from_padding", "float32"),
            ("llama", "channels_of_mlp_rescaled", "bfloat16"),
            ("gpt2", "final_gain_folded_into_head", "float32"),
            ("mixtral", "router_indices_off_by_one", "float32"),
            ("port", "weight_transposed", "bfloat16"),
            ("port", "norm_skipped", "float32"),
            ("port", "decode_misses_newest_key", "float32"),
            ("port", "one_embedding_row", "float32"),
            ("moe_port", "one_expert_scaled", "bfloat16"),
            ("moe_port", "nothing", "bfloat16"),
        ],
        5,
    ),
)
def test_the_verdict_and_the_module_are_right(family, change, dtype):
    assert run_case(FAMILIES[family], CHANGES[change], dtype).mistake is None


def test_a_window_is_placed_and_its_setting_named():
    result = lc.check_model(*changed("port", "window_too_short"), probes="long")
    assert (result.module, result.probe, result.position) == ("blocks.1.mixer", "long", 47)
    assert result.headline.startswith("FAILED: blocks.1.mixer is wrong from position 47 on: error ")
    assert "Expected's config has sliding_window=48." in result.details[0]
    failed = [module for module in result.modules if not module.passed]
    assert failed[0].name == "blocks.1.mixer"
    assert failed[0].error > 3 * failed[0].floor > 0


@pytest.mark.slow
def test_float32_rotary_embeddings_pass_at_2048_tokens():
    ids = torch.randint(200, (2048,), generator=torch.Generator().manual_seed(0))
    assert lc.check_model(*changed("llama", "rotary_in_float64"), inputs=ids, probes=[])


@pytest.mark.slow
def test_a_reparametrisation_does_not_hide_a_bug_behind_it():
    actual, expected = changed("llama", "channels_of_mlp_rescaled", torch.bfloat16)
    actual.model.layers[2].self_attn.scaling *= 1.02
    assert lc.check_model(actual, expected, probes="short").module == "model.layers.2.self_attn"


def test_the_logits_get_their_usual_causes():
    result = lc.check_model(*changed("llama", "temperature"))
    assert (result.module, result.causes[0].kind) == ("", "scale")


def test_a_crash_of_actual_alone_fails_and_is_placed():
    result = lc.check_model(*changed("llama", "crash_in_chunked_prefill"), probes="chunked")
    assert (result.passed, result.module, result.causes[0].kind) == (
        False,
        "model.layers.1.self_attn",
        "crash",
    )


def test_a_buffer_that_two_calls_share_fails_although_each_module_is_right():
    actual, expected = changed("llama", "nothing")
    workspace, mlp = {}, actual.model.layers[0].mlp
    for linear in (mlp.act_fn, mlp.up_proj):
        on_output(linear, lambda y: workspace.setdefault(y.shape, torch.empty_like(y)).copy_(y))
    assert not lc.check_model(actual, expected, probes="short")


def test_a_kernel_that_exists_only_in_bfloat16_is_judged_in_it():
    actual, expected = changed("llama", "nothing", torch.bfloat16)
    wrap(actual.model.layers[0].mlp.act_fn, lambda forward, x: forward(x.bfloat16()).to(x.dtype))
    result = lc.check_model(actual, expected, probes="short")
    assert result
    assert "even with float32 weights: model.layers.0.mlp.act_fn" in " ".join(result.resolution)


@pytest.mark.parametrize(
    ("change", "probe"),
    mostly_slow_rows(
        [
            ("sees_next_token", "causal"),
            ("batch_shares_values", "batched"),
            ("padding_ignored", "padded"),
            ("decode_misses_newest_key", "decode"),
            ("mask_aligned_top_left", "chunked"),
        ],
        3,
    ),
)
def test_a_model_that_disagrees_with_itself_needs_no_reference(change, probe):
    result = lc.check_model(changed("port", change)[0])
    assert (result.module, result.probe) == ("blocks.1.mixer", probe)


@pytest.mark.slow
def test_a_sound_model_agrees_with_itself():
    result = lc.check_model(cast(tiny_model("mixtral"), torch.bfloat16))
    assert result
    assert {run.status for run in result.probes} == {"passed"}


@pytest.mark.parametrize(
    ("family", "change", "kind", "words"),
    mostly_slow_rows(
        [
            ("llama", "weight_transposed", "transposed", "o_proj.weight"),
            (
                "llama",
                "key_and_value_swapped",
                "swapped",
                "holds the values of expected's model.layers.1.self_attn.v",
            ),
            ("llama", "query_heads_permuted", "permuted", "heads, or blocks of 16 rows"),
            ("mixtral", "experts_swapped", "permuted", "experts"),
            ("gpt2", "bias_lost", "missing", "all zeros"),
            ("gpt2", "head_never_loaded", "untied", "untied from transformer.wte.weight"),
            ("port", "weight_transposed", "transposed", "model.layers.1.self_attn.o_proj.weight"),
        ],
        4,
    ),
)
def test_a_wrong_weight_is_the_cause(family, change, kind, words):
    result = lc.check_model(*changed(family, change, torch.bfloat16), probes="short")
    assert kind in {weight.kind for weight in result.weights}
    assert result.causes[0].kind == "weights"
    assert words in result.causes[0].message


def test_a_weight_that_actual_lacks_is_the_cause():
    expected = tiny_model("qwen2")
    actual = cast(expected, torch.float32)
    actual.model.layers[1].self_attn.v_proj.bias = None
    result = lc.check_model(actual, expected, probes="short")
    assert result.module == "model.layers.1.self_attn.v_proj"
    assert "v_proj.bias is missing" in result.causes[0].message


def test_damaged_rows_that_no_probe_reads_fail():
    actual, expected = changed("gpt2", "nothing")
    actual.transformer.wpe.weight.data[1000:] = 0
    result = lc.check_model(actual, expected, probes="short")
    assert (result.passed, result.module) == (False, "transformer.wpe")


@pytest.mark.pretrained
@pytest.mark.slow
def test_a_scale_of_two_percent_is_named_in_a_trained_model():
    from logitcheck.runners.models.loading import load_model, load_tokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    actual, expected = load_model(name, dtype="bfloat16"), load_model(name, attention="eager")
    actual.model.layers[17].self_attn.scaling *= 1.02
    result = lc.check_model(actual, expected, tokenizer=load_tokenizer(name))
    assert {module.name for module in result.modules if not module.passed} == {"model.layers.17.self_attn"}


@pytest.mark.slow
def test_a_router_that_picks_more_experts_is_named():
    actual, expected = changed("mixtral", "nothing")
    actual.model.layers[1].mlp.gate.top_k = 3
    assert lc.check_model(actual, expected, probes="short").module == "model.layers.1.mlp.gate"


def test_one_wrong_gain_fails_although_rounding_is_larger():
    actual, expected = changed("llama", "nothing", torch.bfloat16)
    actual.model.norm.weight.data[5] *= 1.02
    result = lc.check_model(actual, expected, probes="short")
    assert (result.passed, result.module) == (False, "model.norm")


def test_weights_that_could_not_be_judged_in_float32_are_named():
    result = lc.check_model(*changed("llama", "values_rescaled", torch.bfloat16), probes="short")
    assert result
    assert any("Judged only in bfloat16" in line and "v_proj.weight" in line for line in result.resolution)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_a_split_actual_is_followed_along_a_fused_expected(dtype):
    port, llama = changed("port", "nothing")
    actual = cast(llama, dtype)
    assert lc.check_model(actual, port, probes=["short", "backward"])
    for factor in (1.02, -3):
        actual.model.layers[1].mlp.up_proj.weight.data *= factor
        assert lc.check_model(actual, port, probes="short").module == "model.layers.1.mlp.up_proj"


@pytest.mark.slow
def test_a_cache_that_is_smaller_than_any_config_says_is_found():
    actual, expected = changed("llama", "nothing")
    actual.model.layers[1].self_attn.change = lambda a: a.hide((a.distance > 200) & (a.q.shape[2] == 1))
    for other in (expected, None):
        assert lc.check_model(actual, other, probes="decode").module == "model.layers.1.self_attn"


def test_a_setting_under_another_name_is_pointed_out():
    result = lc.check_model(*changed("port", "norm_epsilon"), probes="short")
    assert result.hints == ["It has eps=0.001 where expected's has variance_epsilon=1e-06."]


def test_a_bias_that_a_port_lacks_is_the_cause():
    expected = tiny_model("mistral")
    out = expected.model.layers[1].self_attn.o_proj
    out.bias = torch.nn.Parameter(torch.linspace(-1, 1, 64))
    result = lc.check_model(Port(expected), expected, probes="short")
    assert result.module == "blocks.1.mixer.scatter"
    assert "o_proj.bias is missing" in result.causes[0].message


class _Experts(torch.nn.Module):
    """Each expert sees only its own tokens, so none of their tensors has a row for each token."""

    def __init__(self):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Sequential(*Plain().body[:3]) for _ in range(3))

    def forward(self, hidden):
        out, choice = torch.zeros_like(hidden), hidden[..., :3].argmax(-1)
        for index, expert in enumerate(self.experts):
            out[choice == index] = expert(hidden[choice == index])
        return out


@pytest.mark.parametrize("prefix", ["", "inner."])
def test_a_fault_inside_an_expert_is_placed_whatever_the_names(prefix):
    _, expected = plain_pair()
    expected.body = _Experts()
    actual = copy.deepcopy(expected)
    actual.body.experts[1][1].approximate = "tanh"
    result = lc.check_model(Renamed(actual) if prefix else actual, expected, probes="short")
    assert result.module == f"{prefix}body.experts.1.1"


@pytest.mark.slow
def test_a_row_for_a_block_of_tokens_is_not_taken_for_the_decoded_tokens():
    assert lc.check_model(tiny_model("deepseek_v4"), probes="decode", max_tokens=400)
