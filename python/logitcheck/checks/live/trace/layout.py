"""Finding the token axes of an activation, so that any layout reads as one row for each token."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from logitcheck.checks.live.probes.probe import Step


@dataclass(frozen=True)
class Layout:
    step: Step
    axes: tuple[int, ...]  # the batch and position axes, or one that runs over both
    # "shared": one sequence stands for all, as in a rotary table. "packed": the padding is left out.
    form: Literal["whole", "shared", "packed"] = "whole"

    def rows(self, tensor: Tensor) -> Tensor:
        """`[judged tokens, width]`, which may share the tensor's memory."""
        rows = self._leading(tensor.detach()).reshape(self._count(), -1)
        if self.form == "shared":
            return rows.repeat(len(self.step.ids), 1)
        judged = self.step.judged
        return rows if judged is None or self.form == "packed" else rows[judged.to(rows.device)]

    def write(self, tensor: Tensor, rows: Tensor) -> None:
        """Padding keeps its values, so that a model which lets it leak is still caught."""
        target, judged = self._leading(tensor.detach()), self.step.judged
        if self.form == "shared":
            rows = rows[: self._count()]
        elif judged is not None and self.form != "packed":
            rows = target.reshape(self._count(), -1).index_copy(0, judged.to(target.device), rows.to(target))
        target.copy_(rows.reshape(target.shape))

    def _leading(self, tensor: Tensor) -> Tensor:
        front = tuple(range(len(self.axes)))
        return tensor if self.axes == front else tensor.movedim(self.axes, front)

    def _count(self) -> int:
        ids = self.step.ids
        return {"whole": ids.numel(), "shared": ids.shape[1], "packed": len(self.step.tokens)}[self.form]


@lru_cache(maxsize=256)
def layout_of(shape: torch.Size, step: Step) -> Layout | None:
    """None for a tensor that has no row for each token, and for masks and attention weights."""
    batch, length = step.ids.shape
    if len(shape) < 2 or not shape.numel():
        return None
    is_hidden_state = len(shape) == 3 and shape[0] == batch
    if len(shape) > 2 and shape[-2:] == (length, step.past + length) and not is_hidden_state:
        return None
    if shape[0] == batch and length in shape[1:]:
        return Layout(step, (0, shape.index(length, 1)))
    if shape[:2] == (length, batch):
        return Layout(step, (1, 0))
    # With one token a sequence, a whole cache also has a leading axis of this size.
    if shape[0] == batch * length and (length > 1 or len(shape) < 4):
        return Layout(step, (0,))
    if shape[:2] == (1, batch * length):
        return Layout(step, (0, 1))
    if step.judged is not None:
        return (
            Layout(step, (0,), "packed") if shape[0] == len(step.tokens) and step.mask is not None else None
        )
    if shape[:2] == (1, length):
        return Layout(step, (0, 1), "shared")
    return Layout(step, (0,), "shared") if shape[0] == length and len(shape) == 2 else None
