"""`check_step` where a model is not on the CPU, as far as the stand-in device can show."""

import pytest
import torch
from benchmarks.steps.model import Setup

import logitcheck as lc
from support.device_process import device_process, on_the_device
from support.stand_in_device import NAME as CARD

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def worker():
    with device_process() as process:
        yield process


@pytest.mark.parametrize(("ours", "theirs"), [(CARD, CARD), (CARD, "cpu"), ("cpu", CARD)])
@on_the_device
def test_a_step_is_judged_wherever_each_side_is(ours, theirs):
    setup = Setup(layers=1, is_mixture=True)

    def step(model, parts=1):
        device, losses = model.head.weight.device, []
        for ids, labels in zip(setup.ids.chunk(parts), setup.labels.chunk(parts), strict=True):
            logits = model(ids.to(device), torch.arange(ids.shape[1], device=device))
            losses.append(setup.loss(logits, labels.to(device)))
            losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
        torch.optim.AdamW(model.parameters(), foreach=False).step()
        return sum(losses)

    def check(actual):
        return lc.check_step(actual.to(ours), setup.model().to(theirs), lambda one: step(one, 2), step)

    result = check(setup.model())
    assert result.passed, result
    faulty = setup.model()
    faulty.layers[0].attention.o.register_forward_hook(lambda module, args, output: output + module.bias)
    assert check(faulty).module == "layers.0.attention.o"
    faulty = setup.model().to(ours)
    faulty.norm.weight.register_hook(lambda gradient: gradient.flip(0))
    assert check(faulty).weight == "norm.weight"
