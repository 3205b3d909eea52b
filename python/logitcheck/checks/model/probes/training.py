"""A batch as fine-tuning has it: padded on the right, with prompts of other lengths that have no labels."""

from dataclasses import replace

import torch
from torch import Tensor

from logitcheck.checks.model.probes.probe import Batch, Probe
from logitcheck.runners.models.convention import IGNORED_LABEL
from logitcheck.traces.recording import Step

# As shares of the length, for one sequence after another.
_PROMPTS, _PADDING = (0.0, 0.35, 0.15), (0.0, 0.2, 0.5)


def training_probe(ids: Tensor, *, has_labels: bool = True) -> Probe:
    padded, unpadded = (
        probe_of_training(fine_tuning_step(ids, is_padded=is_padded, has_labels=has_labels))
        for is_padded in (True, False)
    )
    return replace(padded, fallback=unpadded)


def probe_of_training(step: Step, title: str = "training step") -> Probe:
    counted = step.grid.places >= 0 if step.grid else None
    return Probe("training", title, [step], counted, backward=True, is_training=True)


def fine_tuning_step(ids: Tensor, *, is_padded: bool, has_labels: bool = True) -> Step:
    """For a model that takes no mask, the padding stays as tokens without labels."""
    columns, turns = torch.arange(ids.shape[1]), torch.arange(len(ids)) % len(_PROMPTS)
    start, padding = (
        (ids.shape[1] * torch.tensor(shares)[turns, None]).long() for shares in (_PROMPTS, _PADDING)
    )
    is_real = columns < ids.shape[1] - padding
    step = Batch(ids, is_real if is_padded else None).plain()
    labels = ids.masked_fill(~is_real | (columns < start), IGNORED_LABEL)
    return with_labels(replace(step, arguments=step.arguments | {"labels": labels})) if has_labels else step


def with_labels(step: Step) -> Step:
    """So that a model uses its own loss: a fused one is often what is under test."""
    if "labels" in step.arguments:
        return replace(step, needs_loss=True)
    labels, mask = step.arguments["input_ids"], step.arguments.get("attention_mask")
    labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED_LABEL)
    return replace(step, arguments=step.arguments | {"labels": labels}, needs_loss=True)
