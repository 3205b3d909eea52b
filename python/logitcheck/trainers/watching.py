"""`watch`."""

import os
from typing import TYPE_CHECKING, Any

from torch import nn

from logitcheck.errors import InputError

if TYPE_CHECKING:
    from logitcheck.trainers.grpo import GrpoWatcher


def watch(
    trainer: Any,
    *,
    engine: nn.Module | None = None,
    stale: bool = False,
    stop: bool = False,
    folder: str | os.PathLike[str] | None = None,
    **limits: Any,
) -> "GrpoWatcher":
    """Hold a trainer's logprobs against its rollout engine's while it trains. See docs/rollouts.md.

    The metrics go to the trainer's logger. On an alarm `check_rollout` runs once, and its report is logged
    and written. What is returned keeps those results in `reports`, by step.

    >>> watcher = lc.watch(trainer)  # doctest: +SKIP

    Args:
        trainer: TRL's `GRPOTrainer`, with vLLM or a `rollout_func`.
        engine: the module that generates. By default it is found, if it is in this process.
        stale: the rollouts are stale on purpose, so after the first step only a bias, or a value that is no
            logprob, is an alarm.
        stop: end the training when a fault is shown.
        folder: for the reports; by default "logitcheck" in the trainer's `output_dir`.
        limits: those of `MismatchMonitor.result`.
    """
    if not any(kind.__name__ == "GRPOTrainer" for kind in type(trainer).__mro__):
        raise TypeError(
            f"watch takes TRL's GRPOTrainer, not {type(trainer).__name__}; elsewhere use MismatchMonitor"
        )
    if not (trainer.use_vllm or getattr(trainer, "rollout_func", None)):
        raise InputError(
            "this trainer has no rollout engine's logprobs to compare; it needs use_vllm or a rollout_func"
        )
    from logitcheck.trainers.grpo import GrpoWatcher  # which needs transformers

    return GrpoWatcher(trainer, engine, stale, stop, folder, limits)
