"""Dumping a PyTorch model."""

import copy
import runpy
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import logitcheck as lc
from logitcheck.checks.dumps.read.index import parse_tags
from support.dump_runs import is_exact
from support.model_like import noise


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return {"logits": x, "cache": None}


def dumped(directory):
    files = [torch.load(path, weights_only=True) for path in directory.iterdir()]
    return sorted(files, key=lambda file: file["meta"]["dump_index"])


def test_files_hold_each_output_as_it_was_returned(tmp_path, device):
    model, x = Model().to(device), noise(4, 8).to(device)
    with lc.Dumper(model, tmp_path, modules=r"^$|layers\.0\.0", inputs=True):
        model(x)
        model(x=x)
    model(x)
    files = dumped(tmp_path)
    names = [file["meta"]["name"].removeprefix("non_intrusive__") for file in files]
    assert names[:5] == ["inputs.0", "layers.0.0.inputs.0", "layers.0.0.output", "output.logits", "inputs.x"]
    assert [file["meta"]["step"] for file in files] == [0] * 4 + [1] * 4
    assert torch.equal(files[2]["value"], model.layers[0][0](x).cpu())  # before the in-place ReLU
    assert (files[2]["meta"]["layer_id"], files[3]["meta"]["dims"]) == (0, "t v")


def test_a_changed_weight_and_its_gradients_are_found(tmp_path):
    good = Model()
    bad = copy.deepcopy(good)
    bad.layers[1][0].bias.data += 1
    for name, model in ("good", good), ("bad", bad):
        with lc.Dumper(model, tmp_path / name, gradients=True):
            model(noise(4, 8))["logits"].square().sum().backward()
    result = lc.compare_dumps(tmp_path / "good", tmp_path / "bad")
    assert result.first_divergence.label == "layers.1.0.output"
    assert (result.bundles[-1].label, result.bundles[-1].verdict) == ("grad__layers.0.0.output", "failed")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_modules_of_a_compiled_model_are_dumped(tmp_path):
    model = Model()
    for name, call in ("eager", model), ("compiled", torch.compile(model, backend="eager")):
        with lc.Dumper(model, tmp_path / name):
            call(noise(4, 8))
    assert lc.compare_dumps(tmp_path / "eager", tmp_path / "compiled", strict=True).summary["passed"] == 10


def test_the_modules_of_a_layer_that_torch_would_fuse_are_dumped(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad(), lc.Dumper(layer, tmp_path):
        layer(noise(1, 4, 8))
    assert "linear1.output" in names_in(tmp_path)


def test_a_prefill_matches_decoding_token_by_token(tmp_path):
    model, ids = nn.Sequential(nn.Embedding(20, 8), nn.ReLU()), torch.arange(12).view(2, 6)
    with lc.Dumper(model, tmp_path / "prefill"):
        model(ids)
    with lc.Dumper(model, tmp_path / "decode"):
        for column in ids.split(1, 1):
            model(column)
    assert (
        list(map(is_exact, lc.compare_dumps(tmp_path / "prefill", tmp_path / "decode").bundles)) == [True] * 3
    )


def test_ranks_dump_their_shards_into_one_directory(tmp_path, monkeypatch):
    whole, x = nn.Linear(8, 6, bias=False), noise(4, 8)
    with lc.Dumper(whole, tmp_path / "whole", dims={"output": "t h"}):
        whole(x)
    for rank, weight in enumerate(whole.weight.chunk(2)):
        for name, value in {"is_initialized": True, "get_rank": rank, "get_world_size": 2}.items():
            monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
        shard = nn.Linear(8, 3, bias=False)
        shard.weight.data = weight
        with lc.Dumper(shard, tmp_path / "split", dims={"output": "t h[tp]"}, parallel={"tp": (rank, 2)}):
            shard(x)
    assert lc.compare_dumps(tmp_path / "whole", tmp_path / "split", strict=True, diff_threshold=1e-12)


def test_awkward_names_stay_distinct_and_inside_the_directory(tmp_path):
    names = ["../up", "a___b", "a___c", "a", "a_", "a%5F", "é" * 300 + "1", "é" * 300 + "2"]
    for side, order in ("x", names), ("y", names[::-1]):
        with lc.Dumper(Model(), tmp_path / side) as dumper:
            for name in order:
                dumper.dump(name, noise(4, seed=names.index(name)), note="a/b")
    assert len({parse_tags(path.name)["name"] for path in (tmp_path / "x").iterdir()}) == len(names)
    assert [is_exact(bundle) for bundle in lc.compare_dumps(tmp_path / "x", tmp_path / "y").bundles] == [
        True
    ] * 8


def test_a_view_is_saved_without_the_rest_of_its_storage(tmp_path):
    with lc.Dumper(Model(), tmp_path) as dumper:
        dumper.dump("row", noise(1000, 100)[5])
    assert dumped(tmp_path)[0]["value"].untyped_storage().nbytes() == 400


def test_misuse_is_refused_and_hooks_are_removed(tmp_path):
    model = Model()
    with (
        pytest.raises(ValueError, match="do not fit shape"),
        lc.Dumper(model, tmp_path, dims={r"2\.out": "t"}),
    ):
        model(noise(4, 8))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    with pytest.raises(FileExistsError, match="already holds dumps"), lc.Dumper(model, tmp_path):
        pass
    with pytest.raises(ValueError, match="no module's name"):
        lc.Dumper(model, tmp_path, modules="attn")
    with pytest.raises(ValueError, match="not a parallel axis"):
        lc.Dumper(model, tmp_path, parallel={"tp": (2, 2)})
    with pytest.raises(RuntimeError, match="with block"):
        lc.Dumper(model, tmp_path).dump("x", 1)
    with (
        pytest.raises(ValueError, match="'step' cannot be used"),
        lc.Dumper(model, tmp_path / "new") as dumper,
    ):
        dumper.dump("x", 1, step=3)


def test_the_example_names_the_layer_with_the_bug(capsys):
    pytest.importorskip("transformers")
    runpy.run_path(str(Path(__file__).parents[3] / "examples/first_divergence.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[3] == "First divergence: model.layers.2.mlp.act_fn.output"


@dataclass
class Record:
    logits: object
    extra: object = None


Pair = namedtuple("Pair", "first second")


class Plain:
    def __init__(self, logits):
        self.logits = logits


class Hidden:
    def __init__(self, logits):
        self._logits = logits


class Returning(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.forward = wrap


def names_in(directory):
    return [file["meta"]["name"].removeprefix("non_intrusive__") for file in dumped(directory)]


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (Record, ["output.logits"]),
        (Plain, ["output.logits"]),
        (lambda x: SimpleNamespace(logits=x.numpy(), note="text"), ["output.logits"]),
        (lambda x: Record(x, [Record(x)]), ["output.logits", "output.extra.0.logits"]),
        (lambda x: (x, Record(x)), ["output", "output.1.logits"]),
        (lambda x: [Pair(x, Pair(None, x)), ()], ["output.0.0", "output.0.1.1"]),
        (lambda x: Pair(None, x), ["output"]),
        (lambda x: x[None].max(0)[:1], ["output"]),
    ],
)
def test_outputs_of_any_class_are_recorded(tmp_path, wrap, names):
    model = Returning(wrap)
    with lc.Dumper(model, tmp_path) as dumper:
        model(noise(4, 8))
    assert (names_in(tmp_path), dumper.unrecorded) == (names, {})
    assert all(torch.equal(file["value"], noise(4, 8)) for file in dumped(tmp_path))


def test_an_output_that_cannot_be_recorded_is_named(tmp_path):
    model = Returning(lambda x: {"logits": x, "state": Hidden(x)})
    with pytest.warns(lc.WeakCheckWarning, match=r"output\.state \(Hidden\)"), lc.Dumper(model, tmp_path):
        model(noise(4, 8))


@pytest.mark.parametrize("bug", ["scaled", "cut off"])
def test_a_wrong_parameter_gradient_is_found(tmp_path, bug):
    good, bad = Model(), Model()
    layer = bad.layers[1][0]
    if bug == "scaled":
        layer.weight.register_hook(lambda gradient: 2 * gradient)
    else:
        layer.forward = lambda x: nn.functional.linear(x, layer.weight.detach(), layer.bias)
    for name, model in ("good", good), ("bad", bad):
        with lc.Dumper(model, tmp_path / name, parameter_gradients=True):
            model(noise(4, 8))["logits"].square().sum().backward()
    result = lc.compare_dumps(tmp_path / "good", tmp_path / "bad")
    assert (result.summary["failed"], result.first_divergence.name) == (1, "grad__param__layers.1.0.weight")
    assert not any(parameter._post_accumulate_grad_hooks for parameter in good.parameters())


def test_parameter_gradients_without_a_backward_pass_warn(tmp_path):
    model = Model()
    with (
        pytest.warns(lc.WeakCheckWarning, match="no backward"),
        lc.Dumper(model, tmp_path, parameter_gradients=True),
    ):
        model(noise(4, 8))


@pytest.mark.parametrize(
    "kind", ["numpy", "float64", "float8_e4m3fn", "object", "jax float32", "jax bfloat16", "jax float8_e5m2"]
)
def test_without_a_model_any_array_is_dumped_step_by_step(tmp_path, kind):
    def convert(x):
        if kind.startswith("jax"):
            return pytest.importorskip("jax.numpy").asarray(x.numpy()).astype(kind.split()[1])
        return x.numpy() if kind == "numpy" else Record(x) if kind == "object" else x.to(getattr(torch, kind))

    x = (3 * noise(8, 32)).to(torch.float8_e5m2).to(torch.float8_e4m3fn).float()
    with lc.Dumper(None, tmp_path / "whole") as dumper:
        dumper.dump("out.logits" if kind == "object" else "out", x, dims="t v")
    with lc.Dumper(None, tmp_path / "steps") as dumper:
        for half in x.chunk(2):
            dumper.dump("out", convert(half), dims="t v")
            dumper.step()
    [bundle] = lc.compare_dumps(tmp_path / "whole", tmp_path / "steps", strict=True).bundles
    assert (is_exact(bundle), bundle.steps, bundle.logits.max_kl) == (True, [0, 1], 0)


def test_what_cannot_be_dumped_gets_one_sentence_and_leaves_no_file(tmp_path):
    with pytest.raises(TypeError, match="Module, or None"):
        lc.Dumper(print, tmp_path)
    with pytest.raises(ValueError, match="need a model"):
        lc.Dumper(None, tmp_path, inputs=True)
    with pytest.raises(TypeError, match="x: a function cannot be saved"), lc.Dumper(None, tmp_path) as dumper:
        dumper.dump("x", lambda: 1)
    assert not list(tmp_path.iterdir())


def test_logits_that_a_model_returns_bare_are_judged_as_logits(tmp_path):
    ids, table = torch.arange(32)[None], 4 * noise(300, 300)
    for name, error in ("good", 0), ("bad", 0.5):
        model = nn.Sequential(nn.Embedding(300, 4), Returning(None))
        model[1].forward = lambda _, error=error: (table + error * noise(300, 300, seed=1) - 100)[ids]
        with lc.Dumper(model, tmp_path / name, modules="^$"):
            model(ids)
    result = lc.compare_dumps(tmp_path / "good", tmp_path / "bad")
    assert (result.passed, result.bundles[0].logits.passed) == (False, False)
