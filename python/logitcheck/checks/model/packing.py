"""Whether a model offers to take several documents in one row, parted by position ids that start again."""

from dataclasses import replace

import torch

from logitcheck.checks.model.pair import ModelPair
from logitcheck.checks.model.probes.probe import Probe
from logitcheck.runners.module import Outputs
from logitcheck.runners.runner import CrashError, UnsupportedError
from logitcheck.traces.outputs import main_output


def why_not_packed(models: ModelPair, probe: Probe) -> str:
    for side, runner in (("actual", models.actual), ("expected", models.expected)):
        if runner.facts.settings.get("packs_documents") is False:
            return f"{side} does not part packed documents"
    if not models.is_self_check:
        return ""
    # Alone, only what it does can tell: in transformers a mask of ones turns the parting off.
    (step,), outputs = probe.steps, list[Outputs]()
    mask = {"attention_mask": torch.ones_like(step.arguments["input_ids"])}
    try:
        for one in (step, replace(step, arguments=step.arguments | mask)):  # type: ignore[operator]
            models.expected.run_plainly([one], keep=outputs.append)
    except (CrashError, UnsupportedError):  # which the probe will meet too
        return ""
    parted, whole = (one[main_output(one) or ""].float() for one in outputs)
    is_same = (parted - whole).norm() <= 1e-3 * whole.norm()
    return "the model shows no sign of parting packed documents" if is_same else ""
