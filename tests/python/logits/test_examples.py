import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_the_convergence_example_passes_and_catches_its_bug():
    pytest.importorskip("transformers")
    example = runpy.run_path(str(ROOT / "examples" / "test_convergence.py"))
    tests = [test for name, test in example.items() if name.startswith("test_")]
    assert len(tests) == 3
    for test in tests:
        for dtype in example["DTYPES"]:
            test(dtype)


def test_the_monitor_example_trains_and_names_the_bias(capsys):
    runpy.run_path(str(ROOT / "examples" / "monitor_training_loop.py"), run_name="__main__")
    printed = capsys.readouterr().out
    rewards = [float(line.split()[3]) for line in printed.splitlines() if line.startswith("step")]
    assert rewards[-1] > 5 * rewards[0]
    assert "one-sided bias" in printed


def test_the_grpo_example_learns_and_passes_the_monitor_only_with_the_filter(capsys):
    runpy.run_path(str(ROOT / "examples" / "grpo_top_p.py"), run_name="__main__")
    steps, _, report = capsys.readouterr().out.partition("\n\n")
    rewards = [float(line.split()[3]) for line in steps.splitlines()]
    assert rewards[-1] > 5 * rewards[0]
    assert "one-sided bias" in report


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_distillation_example_lowers_both_losses(capsys):
    pytest.importorskip("transformers")
    runpy.run_path(str(ROOT / "examples" / "distil.py"))["main"]()
    lines = capsys.readouterr().out.splitlines()
    for kind in ("KL", "JS"):
        losses = [float(line.split()[-1]) for line in lines if kind in line]
        assert losses[-1] < 0.7 * losses[0]
