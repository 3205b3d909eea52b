"""One model written in two ways: a factor in another module, or names without the hooks' prefix."""

import copy

import pytest
import torch
import transformers

import logitcheck as lc
from support.dump_runs import is_exact
from support.model_like import noise

IDS = torch.randint(128, (2, 24), generator=torch.Generator().manual_seed(0))
EMBEDDING = "model.embed_tokens.output"


def tiny(model_type):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=128, num_hidden_layers=2, head_dim=16, sliding_window=8, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def with_moved_scale(reference, restored=8.0):
    """The embedding gives an eighth, and the first layer's input is multiplied by `restored`."""
    port = copy.deepcopy(reference)
    port.model.embed_tokens.register_forward_hook(lambda _, __, output: output / 8)
    port.model.layers[0].register_forward_pre_hook(lambda _, args: (args[0] * restored, *args[1:]))
    return port


@pytest.fixture
def compared(tmp_path):
    def compare(reference, port, **options):
        for name, model in ("reference", reference), ("port", port):
            with torch.no_grad(), lc.Dumper(model, tmp_path / name):
                model(IDS)
        return lc.compare_dumps(tmp_path / "reference", tmp_path / "port", **options)

    return compare


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["gemma2", "llama"])
@pytest.mark.parametrize("place", ["0.self_attn.o_proj", "0.mlp.up_proj", "1.mlp.down_proj"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_scale_that_left_the_embedding_does_not_hide_the_fault(compared, model_type, dtype, place, order):
    reference = tiny(model_type)
    port = with_moved_scale(reference).to(dtype)
    port.model.layers.get_submodule(place).weight.data[:32] *= -1
    result = compared(*(reference, port)[::order])
    assert result.first_divergence.label == f"model.layers.{place}.output"
    assert (result.bundles[0].verdict, result.bundles[0].undone_by) == ("failed", "model.layers.0.output")
    assert "the model undoes this: it is gone from model.layers.0.output" in str(result)


@pytest.mark.parametrize("model_type", ["gemma2", "llama"])
@pytest.mark.parametrize(
    ("restored", "dtype"),
    [(1, torch.float32), (1, torch.bfloat16), (8.01, torch.float32), (64, torch.bfloat16)],
)
def test_a_scale_that_is_lost_stays_first_though_the_norm_hides_it(compared, model_type, restored, dtype):
    reference = tiny(model_type)
    port = with_moved_scale(reference, restored).to(dtype)
    port.model.layers[1].mlp.down_proj.weight.data[:32] *= -1
    first = compared(reference, port).first_divergence
    assert (first.label, first.undone_by) == (EMBEDDING, None)


@pytest.mark.parametrize("place", ["self_attn.o_proj", "mlp.down_proj", "self_attn.v_proj"])
@pytest.mark.parametrize("factor", [1.03, 1.1, 1.3])
def test_a_factor_that_the_residual_stream_dilutes_is_not_undone(compared, place, factor):
    reference = tiny("llama")
    port = copy.deepcopy(reference).bfloat16()
    port.model.layers[0].get_submodule(place).weight.data *= factor
    result = compared(reference, port)
    assert result.first_divergence.label == f"model.layers.0.{place}.output"
    assert not any(bundle.undone_by for bundle in result.bundles)


def test_a_wrong_window_in_the_first_layer_stands_above_a_moved_scale(compared):
    reference = tiny("gemma2")
    port = with_moved_scale(reference)
    port.config.sliding_window = 64
    assert compared(reference, port).first_divergence.label == "model.layers.0.self_attn.o_proj.output"


def test_an_embedding_that_is_also_wrong_stays_first(compared):
    reference = tiny("gemma2")
    port = with_moved_scale(reference)
    port.model.embed_tokens.weight.data[IDS[0, 3]] *= -1
    first = compared(reference, port).first_divergence
    assert (first.label, first.undone_by) == (EMBEDDING, None)


@pytest.mark.parametrize(("scaling", "place"), [(0.5, "1.mlp.up_proj"), (1, "0.self_attn.q_proj")])
def test_a_factor_on_the_queries_is_undone_only_by_the_attention(compared, scaling, place):
    reference = tiny("llama")
    port = copy.deepcopy(reference)
    attention = port.model.layers[0].self_attn
    attention.q_proj.weight.data *= 2
    attention.scaling *= scaling
    port.model.layers[1].mlp.up_proj.weight.data[:32] *= -1
    assert compared(reference, port).first_divergence.label == f"model.layers.{place}.output"


def test_a_moved_scale_alone_fails_until_it_is_allowed_by_the_name_shown(compared, tmp_path):
    reference = tiny("gemma2")
    result = compared(reference, with_moved_scale(reference))
    assert (result.passed, result.summary["failed"], result.first_divergence.label) == (False, 1, EMBEDDING)
    assert "--allow-failed-pattern" in result.hints[0]
    paths = tmp_path / "reference", tmp_path / "port"
    assert lc.compare_dumps(*paths, allow_failed_pattern=EMBEDDING)
    assert lc.compare_dumps(*paths, diff_threshold={EMBEDDING: "rel < 1", ".*": "rel < 1e-9"})
    assert not lc.compare_dumps(*paths, allow_failed_pattern="(?!non_intrusive__).*")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("tags", [{}, {"layer_id": 0}])
def test_values_dumped_by_hand_pair_with_hooked_ones_of_the_name_shown(tmp_path, order, tags):
    model = tiny("llama")
    with (
        torch.no_grad(),
        lc.Dumper(model, tmp_path / "hooked", modules=r"embed_tokens|layers\.0$|^model.norm"),
    ):
        states = model(IDS, output_hidden_states=True).hidden_states
    with lc.Dumper(None, tmp_path / "by hand") as dumper:
        dumper.dump(EMBEDDING, states[0])
        dumper.dump("model.layers.0.output", states[1])
        dumper.dump("model.norm.output", -states[2])
        dumper.dump("extra", noise(4), **tags)
    result = lc.compare_dumps(*(tmp_path / "hooked", tmp_path / "by hand")[::order])
    assert [*map(is_exact, result.bundles[:2]), result.first_divergence.label] == [
        True,
        True,
        "model.norm.output",
    ]


def test_a_name_with_the_prefix_and_one_without_keep_their_own_partners(runs):
    runs.both("mlp.output", noise(4, 8))
    runs.both("non_intrusive__mlp.output", noise(4, 8, seed=1))
    runs.baseline.dump("grad__mlp.output", noise(4, 8, seed=2))
    runs.target.dump("grad__non_intrusive__mlp.output.0", noise(4, 8, seed=2))
    assert list(map(is_exact, runs.compare(strict=True).bundles)) == [True] * 3
