"""Whether a model offers to take several documents in one row, parted by position ids that start again."""

from dataclasses import replace

import torch

from logitcheck.checks.model.probes.probe import Probe
from logitcheck.checks.model.subjects import Subjects
from logitcheck.runners.module import Outputs
from logitcheck.runners.runner import CrashError, UnsupportedError
from logitcheck.traces.outputs import main_output


def why_not_packed(subjects: Subjects, probe: Probe) -> str:
    for side, runner in (("actual", subjects.actual), ("expected", subjects.expected)):
        if runner.facts.settings.get("packs_documents") is False:
            return f"{side} does not part packed documents"
    if not subjects.is_alone:
        return ""
    # Alone, only what it does can tell: in transformers a mask of ones turns the parting off.
    (step,), outputs = probe.steps, list[Outputs]()
    mask = {"attention_mask": torch.ones_like(step.arguments["input_ids"])}
    try:
        for one in (step, replace(step, arguments=step.arguments | mask)):  # type: ignore[operator]
            subjects.expected.run_plainly([one], keep=outputs.append)
    except (CrashError, UnsupportedError):  # which the probe will meet too
        return ""
    parted, whole = (one[main_output(one) or ""].float() for one in outputs)
    is_same = (parted - whole).norm() <= 1e-3 * whole.norm()
    return "the model shows no sign of parting packed documents" if is_same else ""
