"""Recording in one place and checking in another."""

import copy
import json
import os

import pytest
import torch
from benchmarks.models.families import FAMILIES, on_output
from benchmarks.models.scoring import CHANGES
from benchmarks.models.tiny import tiny_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import logitcheck as lc
from logitcheck.traces import file as trace_file
from support.commands import run
from support.live_models import plain_pair
from support.ranks import on_ranks
from support.slow import mostly_slow_rows

IDS = torch.arange(3, 45).view(2, 21)


def recorded(model, path, *, backward=False, **options):
    with lc.trace(model, path, **options), torch.set_grad_enabled(backward):
        output = model(IDS)
        if backward:
            getattr(output, "logits", output).float().square().mean().backward()
    return lc.Trace.load(path)


@pytest.fixture
def stored(tmp_path):
    recorded(plain_pair()[0], tmp_path / "run.safetensors")
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "change", "module"),
    mostly_slow_rows(
        [
            ("llama", "nothing", None),
            ("llama", "key_and_value_swapped", "model.layers.1.self_attn.k_proj"),
            ("port", "norm_skipped", "blocks.1.before_feed"),
            ("moe_port", "nothing", None),
        ],
        2,
    ),
)
def test_a_trace_is_judged_with_the_model_gone(family, change, module, dtype, tmp_path):
    parts, expected = FAMILIES[family].pair(dtype)
    faulty = CHANGES[change].make(parts)
    result = lc.check_model(recorded(parts.model, tmp_path), expected)
    names = (
        [parts.name_of(one) for one in (faulty if isinstance(faulty, tuple) else [faulty])] if module else []
    )
    assert result.module in (names or [None]), str(result)
    assert result.passed == (module is None)


@pytest.mark.parametrize(
    "mode",
    [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)],
)
def test_recording_changes_no_bit(mode, tmp_path):
    model = tiny_model("mixtral", attention="sdpa")

    def step(model):
        with mode():
            output = model(IDS, labels=IDS)
        if output.loss.requires_grad:
            output.loss.backward()
        return [output.logits, *(weight.grad for weight in model.parameters() if weight.grad is not None)]

    plain, reference = step(copy.deepcopy(model)), copy.deepcopy(model)
    with lc.trace(model, tmp_path):
        watched = step(model)
    assert len(watched) == len(plain)
    assert all(map(torch.equal, watched, plain))
    result = lc.check_model(lc.Trace.load(tmp_path), reference)
    assert result.passed, str(result)


def test_torchs_fused_encoder_keeps_its_fast_path(tmp_path):
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)).eval()
    rows = torch.randn(2, 9, 16)
    with torch.no_grad():
        plain = model(rows)
        with lc.trace(model, tmp_path):
            assert torch.equal(model(rows), plain)


def test_a_recorded_backward_pass_is_judged(tmp_path):
    actual, expected = plain_pair()
    assert lc.check_model(recorded(actual, tmp_path, backward=True), expected)
    on_output(actual.body[1], lambda y: 2 * y - y.detach())
    assert lc.check_model(recorded(actual, tmp_path), expected)
    result = lc.check_model(recorded(actual, tmp_path, backward=True), expected)
    assert (result.module, result.probe) == ("body.1", "backward")


@pytest.mark.parametrize(("change", "module"), [("nothing", None), ("decode_misses_newest_key", "self_attn")])
def test_generation_is_replayed_with_its_cache(change, module, tmp_path):
    parts, expected = FAMILIES["llama"].pair(torch.float32)
    CHANGES[change].make(parts)
    with lc.trace(parts.model, tmp_path):
        parts.model.generate(IDS, attention_mask=(IDS > 5).long(), max_new_tokens=4, do_sample=False)
    result = lc.check_model(lc.Trace.load(tmp_path), expected)
    assert (result.passed, result.module) == (not module, module and f"model.layers.1.{module}"), str(result)


def test_the_line_is_quoted_from_the_trace(tmp_path):
    class Gate(nn.Module):
        def forward(self, hidden):
            gate = torch.sigmoid(1.5 * hidden)
            return hidden * gate

    actual, expected = plain_pair()
    actual.body[1], expected.body[1] = Gate(), nn.SiLU()
    assert "torch.sigmoid(1.5 * hidden)" in str(lc.check_model(recorded(actual, tmp_path), expected))
    result = lc.check_model(recorded(actual, tmp_path, source=False), expected)
    assert (result.module, result.source) == ("body.1", [])


def test_a_trace_of_another_model_fails(tmp_path):
    actual, expected = plain_pair()
    nn.init.normal_(actual.table.weight)
    assert lc.check_model(recorded(actual, tmp_path), expected).module == "table"


@on_ranks(4)
def test_each_rank_records_its_pieces_of_a_tensor_parallel_model(group, tmp_path):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = DeviceMesh.from_group(group, "cpu")
    for approximate, module in (("none", None), ("tanh", "body.1")):
        actual, expected = plain_pair()
        actual.body[1].approximate = approximate
        plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
        parallelize_module(actual.body, mesh, plan)
        plain = actual(IDS)
        with lc.trace(actual, tmp_path):
            assert torch.equal(actual(IDS), plain)
        torch.distributed.barrier(group)
        result = lc.check_model(lc.Trace.load(tmp_path), expected)
        assert (result.passed, result.module) == (not module, module), str(result)
        with pytest.raises(lc.InputError, match=r"is sharded.*logitcheck\.trace"):
            lc.check_model(actual, expected)
        torch.distributed.barrier(group)


def test_the_file_is_safetensors_with_a_version(stored):
    with safe_open(stored, "pt") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("logitcheck.trace", "1")
    assert any(torch.equal(tensor, IDS) for tensor in load_file(stored).values())


def rewritten(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, metadata | {name: change(metadata[name]) for name, change in changes.items()})


def without(field):
    return lambda text: json.dumps({key: value for key, value in json.loads(text).items() if key != field})


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot read it as a trace"),
        (lambda path: path.write_bytes(b""), "cannot read it as a trace"),
        (lambda path: torch.save({"ids": IDS}, path), "cannot read it as a trace"),
        (lambda path: save_file({"ids": IDS}, path), "it is not a trace"),
        (lambda path: rewritten(path, version=lambda _: "2"), "upgrade logitcheck"),
        (lambda path: rewritten(path, trace=without("lines")), "the trace is damaged"),
        (lambda path: rewritten(path, trace=lambda text: text.replace('"float32"', '"load"')), "is damaged"),
        (
            lambda path: rewritten(path, trace=lambda text: text.replace('"ranks": 1', '"ranks": 2')),
            "2 ranks",
        ),
        (lambda path: path.unlink(), "no such file"),
    ],
)
def test_a_damaged_file_is_refused(stored, damage, words):
    damage(stored)
    with pytest.raises(lc.InputError, match=words):
        lc.Trace.load(stored)


def test_a_failed_recording_leaves_the_earlier_trace(stored, monkeypatch):
    model, before = plain_pair(torch.bfloat16)[0], stored.read_bytes()
    with pytest.raises(IndexError), lc.trace(model, stored):
        model(IDS + 1000)
    with pytest.raises(lc.InputError, match="activation_limit"):
        recorded(model, stored, activation_limit=1000)
    with pytest.raises(lc.InputError, match="was not called"), lc.trace(model, stored):
        model.forward(IDS)

    def full_disk(*_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(trace_file, "write_tensor", full_disk)
    with pytest.raises(lc.InputError, match="No space"):
        recorded(model, stored)
    assert (list(stored.parent.iterdir()), stored.read_bytes()) == ([stored], before)
    assert not any("_call_impl" in vars(module) for module in model.modules())


def test_only_a_trace_is_overwritten(tmp_path):
    save_file({"weight": IDS}, weights := tmp_path / "model.safetensors")
    with pytest.raises(lc.InputError, match="would be overwritten"):
        recorded(plain_pair()[0], weights)
    assert torch.equal(load_file(weights)["weight"], IDS)


def test_a_token_for_the_hub_stays_out_of_the_file(tmp_path):
    model = tiny_model("llama")
    model.config.token = model.config._name_or_path = "hf_secret"
    recorded(model, tmp_path / "run.safetensors")
    assert b"hf_secret" not in (tmp_path / "run.safetensors").read_bytes()


def test_a_call_that_cannot_be_repeated_is_refused(tmp_path):
    model = tiny_model("llama")
    cache = model(IDS, use_cache=True).past_key_values
    with lc.trace(model, tmp_path):
        model(IDS[:, :1], past_key_values=cache)
    with pytest.raises(lc.InputError, match="a call that is not in the trace"):
        lc.check_model(lc.Trace.load(tmp_path), model)


def test_the_command_takes_a_trace(tmp_path):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path / "model")
    model.model.layers[1].self_attn.scaling *= 1.1
    recorded(model, tmp_path / "run")
    outcome = run("models", tmp_path / "run", tmp_path / "model", "--json")
    assert (outcome.status, outcome.json["module"]) == (1, "model.layers.1.self_attn")
    assert "needs EXPECTED" in run("models", tmp_path / "run").refusal


@pytest.mark.parametrize("fused", [False, True])
def test_a_training_loop_is_recorded_until_the_weights_change(fused, tmp_path):
    actual, expected = plain_pair()
    optimizer = torch.optim.AdamW(actual.parameters(), fused=fused)
    with lc.trace(actual, tmp_path):
        for _ in range(3):
            actual(IDS).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    result = lc.check_model(lc.Trace.load(tmp_path), expected)
    assert (result.passed, "2 later calls were not recorded" in " ".join(result.resolution)) == (True, True)
