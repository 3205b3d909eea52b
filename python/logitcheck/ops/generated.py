"""The output of transformers' `generate()` as logits."""

from typing import Any

import torch


def is_generated(value: Any) -> bool:
    return hasattr(value, "sequences") and hasattr(value, "scores")


def steps_as_positions(output: Any) -> torch.Tensor:
    """`[B, steps, V]`: the raw logits if it has them, or else the scores, which come after the samplers."""
    steps = getattr(output, "logits", None) or output.scores
    if not steps:
        raise ValueError("this output of generate() holds no logits; call it with output_logits=True")
    return torch.stack(tuple(steps), 1)
