"""Recording inside the real engines."""

import os
from unittest import mock

import pytest
import torch
from benchmarks.ports.cases import runner_of
from benchmarks.ports.torch_bugs import BUGS, tiny

import logitcheck as lc
from logitcheck.runners.frameworks.engine_recording import EngineRecorder, wrap_method
from logitcheck.runners.runner import Request
from support.real_servers import python_of


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "kind"), [("vllm", "qwen3_moe"), ("sglang", "llama")])
def test_an_engine_passes_and_a_difference_is_placed(engine, kind, tmp_path):
    python_of(engine)
    with mock.patch.dict(os.environ), runner_of(engine, tiny(kind), tmp_path, "bfloat16") as runner:
        result = lc.check_model(runner, tiny(kind))
        assert result.passed, result
        assert not result.opaque
        assert {"padded", "decode", "long"} <= {run.name for run in result.probes if run.status == "passed"}
        for name in ("gain_plus_one", "attention_scale"):
            bug, other = BUGS[name], tiny(kind).requires_grad_(False)
            (bug.weights or bug.code)(other.model.layers)
            result = lc.check_model(runner, other)
            assert bug.is_placed(result.expected_module), result
            assert bug.is_placed(result.module), result


def test_a_probe_on_which_the_engine_raised_leaves_no_hooks():
    class Doubling(EngineRecorder):
        def hook(self, context):
            wrap_method(context, self.model, "compute_logits", lambda run: 2 * run())

    model = torch.nn.Linear(4, 4)
    model.compute_logits = lambda: 1
    recorder = Doubling(model)
    for _ in range(2):  # no `end` follows the first
        recorder.begin(Request([]), [])
    assert model.compute_logits() == 2
    recorder._context.close()


def test_an_engine_on_several_devices_is_refused():
    with pytest.raises(lc.InputError, match="tensor_parallel_size must be 1"):
        lc.VllmModel("model", tensor_parallel_size=2)
