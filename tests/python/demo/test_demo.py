import copy
import inspect
import math
import re
from dataclasses import replace

import pytest
import torch

import logitcheck as lc
from logitcheck.demo import show as demo
from logitcheck.demo import tiny_model
from support.commands import run
from support.model_like import true_kl


@pytest.fixture(scope="module")
def tiny():
    return demo.tiny_subject()


def test_the_demo_passes_the_port_and_names_the_bugs(tiny, monkeypatch):
    monkeypatch.setattr(demo, "tiny_subject", lambda: tiny)
    outcome = run("demo")
    assert outcome.status == 0
    assert [line[:6] for line in outcome.out.splitlines() if line[:6] in ("PASSED", "FAILED")] == [
        "PASSED",
        "FAILED",
        "FAILED",
        "FAILED",
    ]
    assert "FAILED: blocks.1.attention is wrong" in outcome.words
    temperature = re.search(r"expected at temperature ([\d.]+)", outcome.words)[1]
    assert float(temperature) == pytest.approx(0.7, abs=0.01)
    assert "the error starts at position 32" in outcome.words
    source = inspect.getsource(tiny_model).splitlines()
    ((number, line),) = ((at, line) for at, line in enumerate(source, 1) if "head_size + 1" in line)
    assert outcome.words.strip().endswith(" ".join(f"tiny_model.py:{number}: {line}".split()))
    assert max(map(len, outcome.out.splitlines())) <= 80


def test_the_tiny_model_is_far_from_flat(tiny):
    assert lc.entropy(tiny.baseline).mean() < 0.3 * math.log(len(tiny_model.WORDS))


def test_training_is_repeatable_and_leaves_the_global_seed_alone(monkeypatch):
    monkeypatch.setattr(tiny_model, "_STEPS", 3)
    losses = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        losses.append(tiny_model.train(lambda *_: None)[1])
        assert torch.equal(torch.get_rng_state(), state)
    assert losses[0] == losses[1]


@pytest.mark.parametrize("fault", ["the port is wrong", "the bugs are missed", "no module is named"])
def test_the_demo_fails_when_a_verdict_is_wrong(tiny, monkeypatch, fault):
    if fault == "the port is wrong":
        port = copy.deepcopy(tiny.port)
        port.head.register_forward_hook(lambda _, __, logits: -logits)
        tiny = replace(tiny, port=port)
    elif fault == "the bugs are missed":
        monkeypatch.setattr(
            demo, "compare", lambda logits, expected, **_: lc.compare(logits, expected, max_kl=1e3)
        )
    else:
        monkeypatch.delattr(tiny_model.MiscopiedAttention, "forward")
    monkeypatch.setattr(demo, "tiny_subject", lambda: tiny)
    assert run("demo").status == 1


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_demo_on_a_pretrained_model_agrees_with_float64(monkeypatch):
    judged = []

    def watch(actual, expected, **options):
        judged.append((actual, expected, lc.compare(actual, expected, **options)))
        return judged[-1][-1]

    monkeypatch.setattr(demo, "compare", watch)
    outcome = run("demo", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert outcome.status == 0, outcome
    assert f"Kernels CPU, {lc.build_info()['cpu_isa']}" in outcome.words
    actual, expected, comparison = judged[0]
    assert (actual.dtype, expected.dtype, actual.shape[-1]) == (torch.bfloat16, torch.float32, 49152)
    assert comparison.mean_kl > 0
    torch.testing.assert_close(comparison.kl.double(), true_kl(expected, actual), rtol=1e-4, atol=1e-15)
