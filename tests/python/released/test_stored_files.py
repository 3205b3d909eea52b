"""The files that each release stored keep opening. Each folder is named after the commit that wrote it."""

from pathlib import Path

import pytest
import torch

import logitcheck as lc
from support.stored_model import PROMPTS, StoredModel, dump, traced_model, traced_step

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "unscored"),
    [
        ("a40ed6b/golden.jsonl", 0),
        ("a40ed6b/golden.jsonl.gz", 0),
        ("a40ed6b/golden.safetensors", 0),
        ("e24748a/golden.jsonl", 0),
        ("e24748a/golden.safetensors", 0),
        ("e24748a/top-logprobs.safetensors", 1),
    ],
)
def test_stored_goldens_open_whole(name, unscored):
    result = lc.check_golden(HERE / name, StoredModel())
    assert result.passed
    assert [(record.prompt, record.positions) for record in result.records] == [
        (prompt, len(prompt) - unscored) for prompt in PROMPTS
    ]
    assert not lc.check_golden(HERE / name, StoredModel(1.01))


@pytest.mark.parametrize("release", ["a40ed6b", "e24748a"])
def test_stored_dumps_pair_up_with_new_ones(release, tmp_path):
    result = lc.compare_dumps(HERE / release / "dumps", dump(StoredModel(), tmp_path / "same"), strict=True)
    assert result.passed
    assert [bundle.rel_diff for bundle in result.bundles] == [0, 0]
    assert not lc.compare_dumps(HERE / release / "dumps", dump(StoredModel(2), tmp_path / "faulty"))


def test_a_trace_of_version_1_opens_whole():
    class QuickGelu(torch.nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(1.702 * x)

    trace, reference = lc.Trace.load(HERE / "trace-1.safetensors"), traced_model()
    result = lc.check_model(trace, reference)
    assert (result.module, result.source) == ("1", [("port.py", 3)])
    assert "torch.sigmoid(1.702 * x)" in str(result)
    reference[1] = QuickGelu()
    result = lc.check_model(trace, reference)
    assert (result.passed, [run.name for run in result.probes]) == (True, ["trace", "backward"])


def test_a_trace_of_a_step_of_version_1_opens_whole():
    trace = lc.Trace.load(HERE / "step-trace-1")
    assert lc.check_step(trace, traced_model(), None, traced_step).passed
    assert lc.check_step(trace, traced_model(), None, lambda model: traced_step(model, 0.2)).phase == "update"
