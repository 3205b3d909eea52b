"""`watch`: the way in to the hooks for each trainer."""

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
    """Compare a trainer's logprobs with its rollout engine's while it trains.

    The mismatch metrics go to the trainer's logger. When they pass their limits, `check_rollout` runs once,
    and its report is logged and written to a file.

    Args:
        trainer: TRL's `GRPOTrainer`, with `use_vllm` or a `rollout_func`.
        engine: The module that generates. By default it is found, if it is in this process.
        stale: Whether the rollouts are stale on purpose. The first step is then checked in full. After it,
            only a bias, or a value that is no logprob, raises an alarm.
        stop: Whether to end the training once a fault is shown.
        folder: Where the reports go. By default it is "logitcheck" in the trainer's `output_dir`.
        **limits: Those of `MismatchMonitor.result`.

    Returns:
        The callback that was added to the trainer. Its `reports` maps each alarm's step to its result.

    Raises:
        InputError: If the trainer has no rollout engine, or is already watched.

    Examples:
        >>> watcher = lc.watch(trainer)  # doctest: +SKIP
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
