"""DistributedDataParallel hangs its hooks on each gradient accumulator, which a cast would replace."""

import copy

import pytest
import torch
from torch import nn

import logitcheck as lc

IDS = torch.arange(24).view(2, 12)


@pytest.mark.parametrize(
    "check",
    [
        lambda narrow, wide: lc.check_model(narrow, wide, probes=["short", "backward"]),
        lambda narrow, wide: lc.check_convergence(narrow, wide, steps=2),
    ],
    ids=["model", "convergence"],
)
def test_hooks_on_gradient_accumulators_outlive_a_check(check):
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))
    narrow, calls = copy.deepcopy(wide).bfloat16(), []
    nodes = [
        torch.autograd.graph.get_gradient_edge(one).node for one in (*narrow.parameters(), *wide.parameters())
    ]
    for node in nodes:
        node.register_hook(lambda *_: calls.append(1))
    assert check(narrow, wide).passed
    calls.clear()
    (narrow(IDS).sum() + wide(IDS).sum()).backward()
    assert len(calls) == len(nodes)
