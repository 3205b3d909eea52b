"""A kernel that cuts digits off is rounding, and a scale that looks a little like it is not."""

import pytest
import torch
from torch import nn

import logitcheck as lc


class Cutting(lc.GraphRunner):
    """Each layer cuts twice: once where it shows, and once inside a function that makes much of it."""

    takes = ("input",)

    def __init__(self, factor):
        self.factor = factor

    def run(self, graph):
        hidden = graph.arguments["input"]
        for layer in range(4):
            graph.add(f"cut {layer}", hidden := cut(hidden.float().sin() * self.factor))
            graph.add(
                f"steep {layer}", hidden := Steep()(cut(hidden.float() * 1.001).float() / 1.001).bfloat16()
            )
        return hidden


class Sine(nn.Module):
    def forward(self, input):
        return input.sin()


class Steep(nn.Module):
    def forward(self, input):
        return (2 * input.float()).exp().to(input.dtype)


def cut(values):
    return (values.view(torch.int32) & -(1 << 16)).view(torch.float32).bfloat16()


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (0.99, "failed")])
def test_the_baseline_cuts_digits_off_only_if_actual_does(factor, status):
    reference = nn.Sequential(*(kind() for _ in range(4) for kind in (Sine, Steep)))
    inputs = {"input": torch.randn(32, 256, generator=torch.Generator().manual_seed(0)).bfloat16()}
    result = lc.check_model(Cutting(factor), reference, inputs=inputs, probes=[])
    assert result.status == status, result
