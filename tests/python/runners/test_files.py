"""ONNX files on the real onnxruntime, and GGUF files on the real llama.cpp."""

from pathlib import Path

import pytest
import torch
import transformers
from benchmarks.ports.cases import planted, runner_of
from benchmarks.ports.files import to_gguf, to_onnx
from benchmarks.ports.torch_bugs import BUGS, tiny

import logitcheck as lc
from logitcheck.cli import main
from support.real_servers import program

pytestmark = pytest.mark.slow


@pytest.fixture
def llama_cpp(monkeypatch):
    folder = Path(program("llama-server")).parent
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    return folder.parent


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_export_passes(dtype, tmp_path):
    result = lc.check_model(runner_of("onnx", tiny(), tmp_path, dtype), tiny())
    assert result.passed, result
    assert {"padded", "positions", "decode", "chunked", "reordered"} <= {
        run.name for run in result.probes if run.status == "passed"
    }


def test_a_bug_in_an_export_is_placed_in_both_vocabularies(tmp_path):
    for one in planted("onnx", tmp_path, "float32", ["unpermuted_q_and_k", "gelu_for_silu", "gain_plus_one"]):
        assert one.is_placed, one.result
        assert "/layers.1/" in one.result.module


def test_an_export_of_any_model_takes_inputs_and_its_weights_may_lie_beside_it(tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.GELU(), torch.nn.Flatten(), torch.nn.Linear(16 * 36, 40)
    reference, images = torch.nn.Sequential(*layers).eval(), torch.randn(4, 3, 8, 8)
    torch.onnx.export(reference, (images,), tmp_path / "model.onnx", external_data=True, verbose=False)
    runner = lc.OnnxModel(tmp_path / "model.onnx")
    assert lc.check_model(runner, reference, inputs=(images,)).passed
    reference[1].approximate = "tanh"
    assert lc.check_model(runner, reference, inputs=(images,)).status == "failed"


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("llama", "float32"), ("llama", "Q8_0"), ("qwen3_moe", "float16"), ("qwen3_moe", "Q4_0")],
)
def test_a_conversion_passes(kind, dtype, tmp_path, llama_cpp):
    probes = ["short", "padded", "decode", "chunked", "reordered"]
    result = lc.check_model(runner_of("llama.cpp", tiny(kind), tmp_path, dtype), tiny(kind), probes=probes)
    assert result.passed, result
    assert {run.status for run in result.probes} == {"passed"}
    assert len(result.modules) > 30


@pytest.mark.parametrize("dtype", ["float16", "Q4_0"])
def test_a_bad_conversion_stands_out_from_rounding(dtype, tmp_path, llama_cpp):
    for one in planted("llama.cpp", tmp_path, dtype, ["unpermuted_q_and_k", "down_times_1.1"]):
        assert one.is_placed, one.result
        assert one.result.module.startswith("blk.1.") or one.result.module.endswith("-1")


def test_the_command_takes_both_kinds_of_file(tmp_path, llama_cpp, capsys):
    tiny().save_pretrained(tmp_path / "reference")
    files = to_gguf(BUGS["rotary_base"].planted(), tmp_path / "a.gguf"), to_onnx(tiny(), tmp_path / "a.onnx")
    statuses = [main(["models", str(one), str(tmp_path / "reference"), "--probes", "short"]) for one in files]
    assert statuses == [1, 0]
    assert "model.layers.0.self_attn" in capsys.readouterr().out
    for flags in (
        [],
        [str(tmp_path / "reference"), "--dtype", "float16"],
        [str(tmp_path / "reference"), "--engine-option", "x=1"],
    ):
        assert main(["models", str(files[0]), *flags]) == 2


def test_what_is_missing_or_damaged_is_named(tmp_path, llama_cpp, monkeypatch):
    for name, runner in (("bad.gguf", lc.LlamaCppModel), ("bad.onnx", lc.OnnxModel)):
        with pytest.raises(lc.InputError, match="no such file"):
            runner(tmp_path / name)
        (tmp_path / name).write_text("not a model")
        with pytest.raises(lc.InputError, match=r"cannot (read|load) it as an? (GGUF|ONNX)"):
            lc.check_model(runner(tmp_path / name), tiny())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(lc.InputError, match=r"needs a C\+\+ compiler"):
        lc.LlamaCppModel(tmp_path / "bad.gguf")
    (bare := tmp_path / "a/b/c/libllama.so").parent.mkdir(parents=True)
    bare.touch()
    with pytest.raises(lc.InputError, match=r"llama\.h is not beside"):
        lc.LlamaCppModel(tmp_path / "bad.gguf", library=bare)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(lc.InputError, match="llama-server is not on the PATH"):
        lc.LlamaCppModel(tmp_path / "bad.gguf")


def spoiled(name, change):
    model = tiny()
    with torch.no_grad():
        change(model.get_parameter(f"model.layers.1.{name}.weight"))
    return model


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mlp.up_proj", lambda weight: weight[:, :4].zero_()),
        ("mlp.up_proj", lambda weight: weight[5].mul_(1.5)),
        ("input_layernorm", lambda weight: weight[::8].mul_(1.03)),
    ],
)
def test_a_quantised_file_is_not_excused_a_few_wrong_lines(name, change, tmp_path, llama_cpp):
    result = lc.check_model(
        runner_of("llama.cpp", spoiled(name, change), tmp_path, "Q4_0"), tiny(), probes="short"
    )
    assert result.expected_module == f"model.layers.1.{name}", result


def test_a_setting_that_no_probe_shows_is_a_gap(tmp_path, llama_cpp):
    (model := tiny()).config.max_position_embeddings //= 2
    result = lc.check_model(runner_of("llama.cpp", model, tmp_path), tiny(), probes="short")
    assert result.status == "incomplete"
    assert "max_position_embeddings" in result.gaps[0]


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_export_passes_unless_a_weight_is_wrong(per_channel, tmp_path):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    def checked(model):
        # With signed weights, onnxruntime's products saturate on a CPU without VNNI.
        options = {"per_channel": per_channel, "weight_type": QuantType.QUInt8}
        quantize_dynamic(to_onnx(model, tmp_path / "a.onnx"), tmp_path / "b.onnx", **options)
        return lc.check_model(lc.OnnxModel(tmp_path / "b.onnx"), tiny(), probes=["short", "padded"])

    assert (result := checked(tiny())).passed, result
    scaled = spoiled("mlp.down_proj", lambda weight: weight.mul_(1.02))
    assert checked(scaled).expected_module == "model.layers.1.mlp.down_proj"
    assert not checked(spoiled("self_attn.q_proj", lambda weight: weight.copy_(weight.T.clone()))).passed


def test_an_export_of_one_shape_without_position_ids_runs_what_it_can(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=1, n_head=2, attn_implementation="eager"
    )
    reference, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (1, 16))

    class Exported(torch.nn.Module):
        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids, attention_mask=attention_mask, use_cache=False).logits

    (model := Exported().eval()).inner, names = reference, ["input_ids", "attention_mask"]
    for axes in ({}, {name: {0: "batch", 1: "length"} for name in names}):
        example, path = (ids, torch.ones_like(ids)), tmp_path / "a.onnx"
        torch.onnx.export(model, example, path, dynamo=False, input_names=names, dynamic_axes=axes)
        result = lc.check_model(lc.OnnxModel(path), reference, inputs=ids, probes="padded")
        assert result.passed, result
        ran = [run.title for run in result.probes if run.status == "passed"]
        assert ran == ["your inputs"] + [
            "left-padded batch without position ids",
            "right-padded batch",
        ] * bool(axes)

    class Unmasked(Exported):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask.clamp(min=1))

    (model := Unmasked().eval()).inner = reference
    torch.onnx.export(model, example, path, dynamo=False, input_names=names, dynamic_axes=axes)
    assert lc.check_model(lc.OnnxModel(path), reference, probes="padded").status == "failed"
