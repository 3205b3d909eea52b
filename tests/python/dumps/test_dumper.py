"""Dumping a PyTorch model."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import logitcheck as lc
from logitcheck.dumps.read.index import parse_tags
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
