"""ONNX files on the real onnxruntime, and GGUF files on the real llama.cpp."""

from pathlib import Path

import pytest
import torch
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
