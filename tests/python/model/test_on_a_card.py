"""The checks on a GPU's own arithmetic, with a model that needs nothing but torch."""

import copy

import pytest
import torch

import logitcheck as lc
from logitcheck.demo.tiny_model import LENGTH, WORDS, TinyTransformer

pytestmark = pytest.mark.slow


@pytest.fixture(params=["highest", pytest.param("high", marks=pytest.mark.gpu)], ids=["float32", "tf32"])
def reference(request, device):

    torch.manual_seed(0)
    torch.set_float32_matmul_precision(request.param)
    yield TinyTransformer().to(device).eval()
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_port_passes_and_a_bug_is_named(reference, dtype):
    port, options = copy.deepcopy(reference).to(dtype), {"probes": ["short", "backward"]}
    assert (result := lc.check_model(port, reference, **options)).passed, result
    name, module = [one for one in port.named_modules() if hasattr(one[1], "scaling")][-1]
    module.scaling *= 2
    assert lc.check_model(port, reference, **options).module == name


@torch.no_grad()
def test_rollouts_pass_and_a_temperature_is_named(reference, device):
    ids = torch.randint(len(WORDS), (4, LENGTH), device=device)
    logits, mask = (
        copy.deepcopy(reference).bfloat16()(ids).roll(1, 1),
        (torch.arange(LENGTH) > 7).expand_as(ids),
    )
    lc.assert_rollouts_close(reference, ids, lc.logprobs(logits, ids), mask, skip="sampling")
    result = lc.check_rollout(reference, ids, lc.logprobs(lc.Logits(logits, temperature=0.5), ids), mask)
    assert [cause.kind for cause in result.causes] == ["scale"]
