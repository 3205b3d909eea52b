"""A model in another process, and under another release of transformers."""

import os
import subprocess
import sys
import time

import pytest
import torch
import transformers

import logitcheck as lc
from support.commands import run
from support.environments import installed
from support.live_models import plain_pair

FACTORIES = """
import os, signal, sys, time
sys.path.insert(0, {tests!r})
from support.live_models import plain_pair

def sound():
    print("noise on the standard output")
    return plain_pair()[1]

def wrong_gradient():
    model = sound()
    model.body[1].register_forward_hook(lambda _, __, y: 2 * y - y.detach())
    return model

def on_call(action):
    model = sound()
    model.body.register_forward_hook(lambda *_: action() and None)
    return model

def dying():
    return on_call(lambda: print("last words", flush=True) or os.kill(os.getpid(), signal.SIGSEGV))

def hanging():
    open(os.path.join(os.path.dirname(__file__), "pid"), "w").write(str(os.getpid()))
    return on_call(lambda: time.sleep(1000))

def raising():
    return on_call(lambda: 1 / 0)
"""


@pytest.fixture(scope="module")
def factories(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "remote_factories.py"
    path.write_text(FACTORIES.format(tests=os.path.dirname(os.path.dirname(__file__))))
    return path


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        ("wrong_gradient", (False, "body.1", "backward")),
        pytest.param("sound", (True, None, None), marks=pytest.mark.slow),
        pytest.param("raising", (False, "body", "short"), marks=pytest.mark.slow),
    ],
)
def test_every_probe_runs_in_the_other_process(factories, function, verdict):
    result = lc.check_model(lc.Subprocess(f"{factories}:{function}", dtype="bfloat16"), plain_pair()[1])
    assert (result.passed, result.module, result.probe) == verdict, str(result)


@pytest.mark.slow
def test_a_process_that_dies_is_an_error_with_its_last_words(factories):
    with pytest.raises(lc.InputError, match=r"was killed by SIGSEGV when it was to run a probe.*last words"):
        lc.check_model(lc.Subprocess(f"{factories}:dying"), plain_pair()[1])


@pytest.mark.slow
def test_a_process_that_hangs_is_stopped(factories):
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    enough_to_load = 3 * (time.monotonic() - start) + 3
    with pytest.raises(lc.InputError, match=r"did not run a probe within .* timeout="):
        lc.check_model(lc.Subprocess(f"{factories}:hanging", timeout=enough_to_load), plain_pair()[1])
    with pytest.raises(ProcessLookupError):
        os.kill(int((factories.parent / "pid").read_text()), 0)


def test_an_environment_that_cannot_run_the_model_is_named(factories, tmp_path):
    with pytest.raises(lc.InputError, match="no Python interpreter"):
        lc.Subprocess(f"{factories}:sound", python=tmp_path / "python")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    outcome = run("models", f"{factories}:sound", "--python", tmp_path / "bin" / "python")
    assert (outcome.status, "No module named 'torch'" in outcome.err) == (2, True)


@pytest.fixture
def old_python():
    python = installed("old-transformers") / "bin" / "python"
    code = "import importlib.util as u, transformers as t; print(t.__version__, u.find_spec('logitcheck'))"
    assert subprocess.check_output([python, "-I", "-c", code], text=True).split() == ["4.42.3", "None"]
    return python


def saved(kind, folder, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = kind(
        **sizes, vocab_size=211, num_hidden_layers=2, head_dim=16, initializer_range=0.1, **settings
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_llama_agrees_between_two_releases_of_transformers(old_python, tmp_path):
    outcome = run("models", saved(transformers.LlamaConfig, tmp_path), "--python", old_python, "--json")
    assert outcome.status == 0, outcome
    assert [probe["name"] for probe in outcome.json["probes"] if probe["status"] != "passed"] == ["packed"]


@pytest.mark.slow
def test_the_window_bug_of_an_old_gemma_2_is_located(old_python, tmp_path):
    """That release has its window in the odd layers, where the model has it in the even ones."""
    folder = saved(transformers.Gemma2Config, tmp_path, sliding_window=48, query_pre_attn_scalar=16)
    eager = ["--attn-implementation", "eager", "--expected-attn-implementation", "eager"]
    outcome = run("models", folder, "--python", old_python, *eager, "--probes", "short,long", "--json")
    assert (outcome.status, outcome.json["module"]) == (1, "model.layers.0.self_attn"), outcome
    assert outcome.json["position"] == 48
