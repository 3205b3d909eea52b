"""A batch as in fine-tuning: padded on the right, with prompts of several lengths that have no labels."""

from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.model.probes.probe import Probe, TokenBatch, probe_of_step
from logitcheck.runners.models.convention import IGNORED_LABEL
from logitcheck.traces.outputs import has_labels
from logitcheck.traces.recording import Step

# As shares of the length, for one sequence after another.
_PROMPTS, _PADDING = (0.0, 0.35, 0.15), (0.0, 0.2, 0.5)


class Labels(NamedTuple):
    """What the models' loss takes."""

    # "targets" is nanoGPT's name. Those are shifted already, and how it marks an ignored one is not known.
    kind: Literal["tokens", "targets", "sequence classes", "token classes"] = "tokens"
    classes: int = 0


def training_probe(ids: Tensor, labels: Labels | None) -> Probe:
    padded, unpadded = (
        probe_of_training(fine_tuning_step(ids, labels, is_padded=one)) for one in (True, False)
    )
    return replace(padded, fallback=unpadded)


def probe_of_training(step: Step, title: str = "training step") -> Probe:
    return probe_of_step("training", title, step, backward=True, is_training=True)


def fine_tuning_step(ids: Tensor, labels: Labels | None, *, is_padded: bool) -> Step:
    """For a model that takes no mask, the padding stays as tokens without labels."""
    columns, turns = torch.arange(ids.shape[1]), torch.arange(len(ids)) % len(_PROMPTS)
    start, padding = (
        (ids.shape[1] * torch.tensor(shares)[turns, None]).long() for shares in (_PROMPTS, _PADDING)
    )
    is_real = columns < ids.shape[1] - padding
    step = TokenBatch(ids, is_real if is_padded else None).plain()
    if labels is None:
        return step
    if labels.kind == "targets":
        return replace(step, arguments=step.arguments | {"targets": ids.roll(-1, 1)})
    if labels.kind == "sequence classes":  # one class stands for a regression
        classes = ids[:, 1] % labels.classes if labels.classes > 1 else ids[:, 1] % 7 / 4
        return replace(step, arguments=step.arguments | {"labels": classes})
    wanted = ids % labels.classes if labels.classes else ids.clone()
    wanted[0, -1] = wanted[-1, 0]  # labels need not be the ids
    arguments = step.arguments | {"labels": wanted.masked_fill(~is_real | (columns < start), IGNORED_LABEL)}
    return replace(step, arguments=arguments, needs_loss=labels.kind == "tokens")


def with_labels(step: Step) -> Step:
    """Labels make a model compute its own loss, and a fused loss is often what is under test."""
    if has_labels(step.arguments):
        return replace(step, needs_loss="labels" in step.arguments)
    labels, mask = step.arguments["input_ids"], step.arguments.get("attention_mask")
    labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED_LABEL)
    return replace(step, arguments=step.arguments | {"labels": labels}, needs_loss=True)
