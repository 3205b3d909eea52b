"""Code that is not ours: transformers' tensor and expert parallelism, and its Trainer under DDP."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results():
    pytest.importorskip("accelerate")
    script = Path(__file__).with_name("real_jobs.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr[-3000:]
    lines = (line for line in run.stdout.splitlines() if line.startswith('{"job"'))
    return {one["job"]: one for one in map(json.loads, lines)}


def test_the_right_jobs_pass_in_every_phase_that_they_have(results):
    right = {
        name: one for name, one in results.items() if name not in ("qwen3 without a hook", "trainer by rank")
    }
    assert len(right) == 10
    for name, result in right.items():
        statuses = {phase["name"]: phase["status"] for phase in result["phases"]}
        assert statuses.pop("clip") == ("passed" if "trainer" in name else "not run"), result["report"]
        assert result["passed"], result["report"]
        assert set(statuses.values()) == {"passed"}, result["report"]


def test_a_norm_over_local_heads_needs_its_hook(results):
    result = results["qwen3 without a hook"]
    assert (result["phase"], result["module"]) == ("reduce", "model.layers.1.self_attn.k_norm")


def test_a_trainer_that_counts_tokens_by_rank_takes_a_mean_of_means(results):
    assert [cause["kind"] for cause in results["trainer by rank"]["causes"]] == ["mean_of_means"]
