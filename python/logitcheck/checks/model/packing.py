"""Whether a model takes several documents in one row, each with position ids that start again from 0."""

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
            return f"{side} does not keep packed documents apart"
    if not models.is_self_check:
        return ""
    # With no reference, try the model: in transformers, a mask of ones joins the documents into one.
    (step,), outputs = probe.steps, list[Outputs]()
    mask = {"attention_mask": torch.ones_like(step.arguments["input_ids"])}
    try:
        for one in (step, replace(step, arguments=step.arguments | mask)):  # type: ignore[operator]
            models.expected.run_plainly([one], keep=outputs.append)
    except (CrashError, UnsupportedError):  # which the probe will meet too
        return ""
    apart, joined = (one[main_output(one) or ""].float() for one in outputs)
    is_same = (apart - joined).norm() <= 1e-3 * joined.norm()
    return "the model shows no sign of keeping packed documents apart" if is_same else ""
