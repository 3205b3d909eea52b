"""`lc.watch` on the real GRPOTrainer."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from benchmarks.ports.torch_bugs import tiny
from benchmarks.rollouts.sides import Sampler

import logitcheck as lc
from support.model_like import kinds

pytestmark = pytest.mark.slow


@pytest.fixture
def trainer_of(tmp_path):
    if not find_spec("trl") and not os.environ.get("LOGITCHECK_REQUIRE_PEERS"):
        pytest.skip("trl is not installed")
    from benchmarks.rollouts import grpo

    def build(dtype=torch.float32, **options):
        return grpo.trainer_of(tiny().to(dtype), grpo.letters(), str(tmp_path), **options)

    return build


@pytest.mark.parametrize(
    "settings", [{}, {"bf16": True, "num_iterations": 2, "gradient_accumulation_steps": 2}]
)
def test_a_healthy_run_is_quiet_and_logs_its_metrics(trainer_of, settings, tmp_path, caplog):
    trainer = trainer_of(temperature=0.8, **settings)
    watcher = lc.watch(trainer, stop=True)
    trainer.train()
    assert (watcher.reports, trainer.state.global_step) == ({}, 4)
    assert 0 <= trainer.state.log_history[0]["logitcheck/k3_kl"] < 1e-3
    assert not (tmp_path / "logitcheck").exists()
    assert not [one for one in caplog.records if one.name == "logitcheck"]


@pytest.mark.parametrize(("dtype", "settings"), [(torch.bfloat16, {}), (torch.float32, {"bf16": True})])
def test_a_module_that_is_left_out_of_the_sync_is_named_once_and_training_is_untouched(
    trainer_of, dtype, settings, tmp_path
):
    plain = trainer_of(dtype, left_out="model.layers.1.mlp", **settings)
    plain.train()
    trainer = trainer_of(dtype, left_out="model.layers.1.mlp", **settings)
    lc.watch(trainer)
    trainer.train()
    (report,) = (tmp_path / "logitcheck").iterdir()
    assert report.read_text().startswith("step 2: the rollout engine is wrong.")
    assert "stale_weights: model.layers.1.mlp still has the weights of step 0." in report.read_text()
    assert all(map(torch.equal, plain.model.parameters(), trainer.model.parameters()))


def test_it_stops_only_if_asked_and_knows_of_stale_rollouts(trainer_of):
    trainer = trainer_of(sampler=Sampler(top_p=0.9))
    watcher = lc.watch(trainer, stop=True)
    trainer.train()
    assert (trainer.state.global_step, kinds(watcher.reports[1])) == (1, ["filter"])
    trainer = trainer_of(left_out="model", learning_rate=1e-4)
    watcher = lc.watch(trainer, stale=True)
    trainer.train()
    assert not watcher.reports


def test_a_run_that_sharpens_beside_a_bfloat16_engine_goes_on(trainer_of):
    trainer = trainer_of(engine_dtype=torch.bfloat16, learning_rate=1e-2, max_steps=12)
    lc.watch(trainer, stop=True)
    trainer.train()
    assert trainer.state.global_step == 12


ON_TWO_RANKS = """
import os, sys
from benchmarks.ports.torch_bugs import tiny
from benchmarks.rollouts import grpo
import logitcheck as lc

left_out = "model.layers.1.mlp" if os.environ["RANK"] == "1" else "?"
trainer = grpo.trainer_of(tiny(), grpo.letters(), sys.argv[1], left_out=left_out)
watcher = lc.watch(trainer, stop=True)
trainer.train()
assert [*watcher.reports] == [trainer.state.global_step] == [2]
"""


@pytest.mark.usefixtures("trainer_of")
def test_one_ranks_engine_is_reported_once_and_stops_all(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command = [
        *torchrun,
        "--local-addr=127.0.0.1",
        "--no-python",
        sys.executable,
        "-c",
        ON_TWO_RANKS,
        tmp_path,
    ]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=Path(__file__).parents[3])
    assert run.returncode == 0, run.stderr[-3000:]
    (report,) = (tmp_path / "logitcheck").iterdir()
    assert "stale_weights: model.layers.1.mlp still has the weights of step 0." in report.read_text()


def test_without_an_engine_it_raises(trainer_of):
    trainer = trainer_of()
    trainer.rollout_func = None
    with pytest.raises(lc.InputError, match="rollout_func"):
        lc.watch(trainer)
    with pytest.raises(TypeError, match="GRPOTrainer"):
        lc.watch(object())
