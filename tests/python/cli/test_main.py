import subprocess
import sys

import pytest

import logitcheck as lc
from logitcheck.cli import info
from support.commands import Outcome, run


def test_no_help_page_loads_torch():
    script = """
import sys
from logitcheck.cli import _COMMANDS, main
for command in ((), *zip(_COMMANDS)):
    assert main([*command, "--help"]) == 0
sys.exit(", ".join({"torch", "numpy", "matplotlib", "transformers"} & set(sys.modules)) or 0)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "usage: logitcheck golden" in process.stdout


def test_python_dash_m_returns_the_status():
    process = subprocess.run([sys.executable, "-m", "logitcheck", "nonsense"], capture_output=True, text=True)
    assert process.returncode == 2
    assert "invalid choice" in process.stderr


@pytest.mark.parametrize("arguments", [[], ["compare", "one"], ["info", "--js"], ["golden", "--actual", "x"]])
def test_bad_usage_is_one_line(arguments):
    assert "--help" in run(*arguments).refusal


@pytest.mark.parametrize("error", [ZeroDivisionError("bug"), SystemExit(0), SystemExit(1), MemoryError()])
def test_a_crash_is_never_a_verdict(monkeypatch, error):
    def crash(_):
        raise error

    monkeypatch.setattr(info, "run", crash)
    outcome = run("info")
    assert outcome.status == 2
    assert f"unexpected {type(error).__name__}" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        ("import torch; torch.__version__ = type(torch.__version__)('2.9.1')", "--upgrade 'torch>=2.10'"),
        ("sys.modules['logitcheck._C'] = None", "pip install its source folder"),
        ("os.environ['LOGITCHECK_CPU_ISA'] = 'mmx'", "portable"),
    ],
)
def test_a_broken_environment_gets_one_sentence(damage, advice):
    script = f"import os, sys; {damage}; from logitcheck.cli import main; sys.exit(main(['info']))"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert advice in Outcome(process.returncode, process.stdout, process.stderr).refusal


def test_a_failed_launch_gets_one_sentence(monkeypatch):
    def launch(_):
        raise RuntimeError("logitcheck: CUDA launch failed: no kernel image; reinstall")

    monkeypatch.setattr(info, "run", launch)
    assert run("info").refusal == "logitcheck: error: CUDA launch failed: no kernel image; reinstall\n"


def test_info_names_the_instruction_set():
    isa = lc.build_info()["cpu_isa"]
    assert f"cpu_isa {isa}" in run("info").words
    assert run("info", "--json").json["cpu_isa"] == isa
