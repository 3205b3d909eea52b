import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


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
