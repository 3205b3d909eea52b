"""How often the model check makes the host wait for a device."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
from benchmarks.models.tiny import cast, tiny_model

import logitcheck as lc
from logitcheck.replay import distance, matching
from logitcheck.runners.module import ModuleRunner
from support import stand_in_device
from support.device_process import on_the_device, process_with_operators


@pytest.fixture(scope="module")
def worker():
    with process_with_operators() as process:
        yield process


def most_waits(layers):
    """In any one run under each kind of watcher."""
    expected = tiny_model("llama", layers=layers)
    actual = cast(expected, torch.bfloat16, "sdpa").to(stand_in_device.NAME)
    found, run = Counter(), ModuleRunner.run

    def counted(runner, steps, watcher=None, **options):
        stand_in_device.waits.clear()
        run(runner, steps, watcher, **options)
        found[type(watcher).__name__] = max(found[type(watcher).__name__], len(stand_in_device.waits))

    # As on CUDA, the kernels read the tensors where they are.
    with (
        patch.object(ModuleRunner, "run", counted),
        patch.object(matching, "on_kernel_device", lambda tensor: tensor),
        patch.object(distance, "on_kernel_device", lambda tensor: tensor),
    ):
        assert lc.check_model(actual, expected.to(stand_in_device.NAME), probes=["padded"]).passed
    return found


@on_the_device
def test_a_replay_waits_once_for_each_tensor_that_it_compares():
    """A Llama layer has 13 modules, between which 14 tensors pass."""
    waits = most_waits(2) - most_waits(1)
    assert waits["ReferenceRun"] == waits["Baseline"] == 14, waits
    # The recorder looks at each argument before and after its call, and for NaN in each new tensor's padding.
    assert 0 < waits["Recorder"] <= 51, waits
