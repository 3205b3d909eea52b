"""The options and result fields that the released manual gave `check_model` and `check_convergence`."""

import copy

import pytest
import torch
from torch import nn

import logitcheck as lc

VOCABULARY = 53
IDS = torch.arange(48).view(2, 24)


class Tokenizer:
    def encode(self, text, **_):
        return [byte % VOCABULARY for byte in text.encode()]

    def decode(self, ids, **_):
        return str(ids)


def call(model, input_ids):
    return model(input_ids)


@pytest.fixture
def reference():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, VOCABULARY)
    )


@pytest.fixture
def faulty(reference):
    port = copy.deepcopy(reference)
    port[2] = nn.Tanh()
    return port


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokenizer": Tokenizer()},
        {"tokenizer": Tokenizer(), "inputs": "a text that runs as a further probe"},
        {"inputs": IDS, "probes": []},
        {"inputs": {"input_ids": IDS}},
        {"probes": ["short", "batched", "long", "backward"]},
        {"max_tokens": 64, "seed": 1},
        {"call": call, "call_expected": call},
        {"noise_factor": 4},
        {"limits": lc.Limits(mean_kl=1e-6)},
        {"mean_kl": 1e-6},
        {"precision": "float16"},
        {"least_floor": 1e-3},
        {"activation_memory": 1024},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_check_model_takes_each_option(options, reference, faulty):
    assert lc.check_model(copy.deepcopy(reference), reference, **options).passed
    assert lc.check_model(faulty, reference, **options).module == "2"


@pytest.mark.parametrize("probe", ["causal", "padded", "decode", "chunked"])
def test_the_other_probes_keep_their_names(probe, reference):
    assert len(lc.check_model(reference, probes=["batched", probe]).probes) >= 2


def test_a_model_result_keeps_its_fields(reference, faulty):
    result = lc.check_model(faulty, reference)
    assert isinstance(result, lc.ModelResult)
    assert (result.passed, result.module, result.probe, result.position) == (False, "2", "short", None)
    assert (len(result.weights), len(result.opaque)) == (0, 0)
    assert isinstance(result.logits, lc.Comparison)
    assert all(hasattr(probe, field) for probe in result.probes for field in ("status", "remark"))
    worst = max(result.modules, key=lambda module: module.ratio)
    assert (worst.name, worst.probe) == ("2", "short")
    assert worst.error > worst.floor > 0
    assert "float32" in str(worst.dtype)
    assert lc.check_model(copy.deepcopy(reference), reference).module is None
    with pytest.raises(AssertionError, match="FAILED"):
        lc.assert_models_close(faulty, reference)


def test_a_model_result_names_the_weights_that_differ(reference):
    port = copy.deepcopy(reference)
    port[1].weight.data *= 2
    result = lc.check_model(port, reference)
    assert (result.module, len(result.weights)) == ("1", 1)
    assert "scaled" in str(result.weights[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 1e-2},
        {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.1)},
        {"batches": [IDS.roll(step) for step in range(4)]},
        {"tokenizer": Tokenizer()},
        {"call": call, "call_expected": call},
        {"seed": 1},
        {"limits": lc.Limits(mean_kl=1e-6)},
    ],
    ids="-".join,
)
def test_check_convergence_takes_each_option(options, reference, faulty):
    assert lc.check_convergence(copy.deepcopy(reference), reference, steps=3, **options).passed
    assert not lc.check_convergence(faulty, reference, steps=3, **options).passed


def test_check_convergence_gives_a_comparison_with_its_gates(reference, faulty):
    result = lc.check_convergence(faulty, reference, steps=3)
    assert isinstance(result, lc.Comparison)
    assert {"loss_gap", "gradient_gap"} <= {gate.name for gate in result.gates}
    with pytest.raises(AssertionError, match="FAILED"):
        lc.assert_converges_alike(faulty, reference, steps=3)
