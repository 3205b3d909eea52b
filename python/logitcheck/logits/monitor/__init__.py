"""Watching the gap between a trainer's and a rollout engine's logprobs for the sampled tokens."""

import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from logitcheck import ops
from logitcheck.formats.arrays import as_tensor, logits_in
from logitcheck.logits.inputs import read_logits
from logitcheck.logits.monitor.history import (
    FIRST_STEPS,
    STEP_SUMS,
    WORST_SEQUENCES,
    floor_of,
    worst_of,
    worst_sequences,
)
from logitcheck.logits.monitor.result import (
    LIMITS,
    Gathered,
    MonitorResult,
    given_metric_limits,
    judge,
    metric_limits,
)
from logitcheck.logits.monitor.totals import batch_totals, metrics_of, no_totals
from logitcheck.ops.arguments import sent_to
from logitcheck.ops.collectives import device_of
from logitcheck.ops.generated import is_generated
from logitcheck.verdict.limits import Limits

# One for all monitors, so that a monitor can be pickled. It is held only to add.
_ADDING = threading.Lock()


class MismatchMonitor:
    """Measures how far a trainer's logprobs for the sampled tokens are from the rollout engine's.

    Make one for a whole run. In each step, `update` it with every micro-batch, read it with `compute`,
    `result` or `check`, and `reset` it. It keeps float64 sums and counts on the inputs' device, so the
    metrics do not depend on how the sequences are split into micro-batches or over ranks. The manual's page
    on training loops lists the metrics and their default limits.

    Examples:
        >>> monitor, rollout = lc.MismatchMonitor(), -torch.rand(4, 64)
        >>> monitor.update(rollout + 0.001 * torch.randn(4, 64), rollout)
        >>> monitor.result().passed, monitor.compute()["token_count"]
        (True, 256.0)
    """

    def __init__(self) -> None:
        self._totals: tuple[Tensor, Tensor, Tensor] | None = None  # sums, maxima and the worst sequences
        self._sequences = 0
        self._first_steps: list[Tensor | None] = []  # each one's STEP_SUMS

    def reset(self) -> None:
        """End a step, on every rank. Only the run's noise floor is kept, which its first steps set."""
        if len(self._first_steps) < FIRST_STEPS:
            sums, names = self._totals and self._totals[0], list(no_totals())
            kept = None if sums is None else [sums[names.index(name)] for name in STEP_SUMS]
            self._first_steps.append(torch.stack(kept) if kept else None)
        self._totals, self._sequences = None, 0

    @torch.no_grad()
    def update(
        self,
        trainer_logprobs: Any,
        rollout_logprobs: Any,
        mask: Any = None,
        *,
        targets: Any = None,
        trainer_ids: Any = None,
        rollout_ids: Any = None,
    ) -> None:
        """Add whole sequences, one in each row. It never waits for the device, and any thread may call it.

        Args:
            trainer_logprobs: The trainer's logprobs of the sampled tokens, `[..., positions]`, as a tensor or
                a NumPy or JAX array. A `Logits` or a model's output is scored at `targets` instead.
            rollout_logprobs: The engine's, in any of those forms, or the output of `generate()`.
            mask: True (or 1) for the tokens that count. It may select none.
            targets: The sampled ids, for a side that holds logits. By default, those of `generate()`.
            trainer_ids: The ids that the trainer scored. The check fails if they differ from `rollout_ids`
                where the mask counts.
            rollout_ids: The ids that the engine sampled.
        """
        given = {"trainer_logprobs": trainer_logprobs, "rollout_logprobs": rollout_logprobs}
        generated = next(filter(is_generated, given.values()), None)
        batch = {name: _as_logprobs(name, side, targets, generated) for name, side in given.items()}
        trainer, rollout, mask = _checked_batch(batch if mask is None else batch | {"mask": mask})
        if not mask.numel():
            return
        *named, gaps = batch_totals(trainer, rollout, mask, _are_other_ids(trainer_ids, rollout_ids, mask))
        sums, maxima = (torch.stack(list(totals.values())) for totals in named)
        with _ADDING:
            if self._totals is not None:
                sums, maxima = self._totals[0] + sums, torch.maximum(self._totals[1], maxima)
            self._totals = sums, maxima, worst_of(self._totals and self._totals[2], gaps, self._sequences)
            self._sequences += len(gaps)

    def compute(self, group: "dist.ProcessGroup | None" = None) -> dict[str, float]:
        """The metrics of the tokens since the last `reset`.

        Args:
            group: A process group whose ranks all make this call. Each gets the metrics of all their tokens,
                from one all-gather.

        Returns:
            Plain floats by name, for any logger. A mean over no tokens is NaN.
        """
        return metrics_of(self._gathered(group).totals)

    def result(
        self, group: "dist.ProcessGroup | None" = None, *, limits: Limits | None = None, **named_limits: Any
    ) -> MonitorResult:
        """Judge the tokens since the last `reset`.

        Args:
            group: A process group, as for `compute`.
            limits: Limits under the metrics' names. Each bounds its metric's absolute value, except that
                `rollout_is_eff_sample_size` is a least value. With none given, the defaults apply.
            **named_limits: Limits by name, such as `k3_kl=1e-3`.

        Returns:
            A `Result` that also has the `metrics`, and the four `worst` sequences, each with its `rank`, its
            number there as `sequence`, and its mean `gap`.

        Raises:
            ValueError: The monitor has seen no tokens, or no logprobs could break the limits given.
        """
        given = Limits.given(LIMITS, limits, **named_limits)
        on_metrics = metric_limits(given)  # refused before the collective
        return judge(
            self._gathered(group), on_metrics, given, with_default_tests=not given_metric_limits(given)
        )

    def step_result(self, group: "dist.ProcessGroup | None", given: Limits) -> MonitorResult | None:
        """`result` and then `reset`, for a loop that must go on: it is None for a step without tokens."""
        gathered = self._gathered(group)
        self.reset()
        return (
            judge(gathered, metric_limits(given), given, with_default_tests=True)
            if gathered.totals["chosen"]
            else None
        )

    def check(self, group: "dist.ProcessGroup | None" = None, **limits: Any) -> dict[str, float]:
        """Raise with the report unless `result` passes.

        Args:
            group: A process group, as for `compute`.
            **limits: Limits, as for `result`.

        Returns:
            The metrics, as `compute` gives them.

        Raises:
            AssertionError: The result failed, or is incomplete.
        """
        __tracebackhide__ = True
        result = self.result(group, **limits)
        if not result.passed:
            raise AssertionError(str(result))
        return result.metrics

    def _gathered(self, group: "dist.ProcessGroup | None") -> Gathered:
        names, steps = list(no_totals()), [*self._first_steps, *[None] * FIRST_STEPS][:FIRST_STEPS]
        sizes = [len(names), 2 * WORST_SEQUENCES, *[len(STEP_SUMS)] * FIRST_STEPS]
        parts = [torch.cat(self._totals[:2]), self._totals[2].flatten()] if self._totals else [None, None]
        device = next((one.device for one in (*parts, *steps) if one is not None), torch.device("cpu"))
        state = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        for place, one in zip(state.split(sizes), [*parts, *steps], strict=True):
            if one is not None:
                place.copy_(one)
        states = [state]
        if group is not None:
            # The group picks the device: a rank that saw no tokens has none of its own.
            state = state.to(device_of(group))
            states = [torch.empty_like(state) for _ in range(dist.get_world_size(group))]
            dist.all_gather(states, state, group=group)
        own, worst, first = torch.stack(states).cpu().tensor_split([sizes[0], sizes[0] + sizes[1]], 1)
        by_name = zip(names, own.T.tolist(), strict=True)
        totals = {name: max(values) if name.startswith("max_") else sum(values) for name, values in by_name}
        if totals["stray_mask"]:
            raise ValueError("a mask given to update held values other than 0 and 1")
        floor = floor_of(
            [dict(zip(STEP_SUMS, one, strict=True)) for one in first.sum(0).view(FIRST_STEPS, -1).tolist()],
            totals,
        )
        return Gathered(totals, worst_sequences(worst.unflatten(1, (-1, 2)).tolist()), floor, len(states))


def _are_other_ids(trainer_ids: Any, rollout_ids: Any, mask: Tensor) -> Tensor:
    if (trainer_ids is None) != (rollout_ids is None):
        raise TypeError("give both trainer_ids and rollout_ids, or neither")
    if trainer_ids is None:
        return torch.zeros_like(mask, dtype=torch.bool)
    ours, theirs = (sent_to(as_tensor(one), mask.device) for one in (trainer_ids, rollout_ids))
    if not ours.shape == theirs.shape == mask.shape:
        raise ValueError(
            f"the ids have shapes {list(ours.shape)} and {list(theirs.shape)}, but the logprobs "
            f"{list(mask.shape)}"
        )
    return ours != theirs


def _as_logprobs(name: str, side: Any, targets: Any, generated: Any) -> Any:
    if not (isinstance(side, ops.Logits) or is_generated(side) or logits_in(side) is not side):
        return side
    logits = read_logits(side)[0]
    if targets is None and generated is None:
        raise TypeError(f"{name} holds logits: give the sampled ids as targets=")
    ids = generated.sequences[:, -logits.shape[-2] :] if targets is None else as_tensor(targets)
    return ops.logprobs(logits, ids.to(logits.device))


def _checked_batch(given: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The trainer's and the rollout's logprobs and the mask. Arrays go to the device of the tensors."""
    home, device = next(((name, x.device) for name, x in given.items() if isinstance(x, Tensor)), ("", "cpu"))
    tensors = {name: x if isinstance(x, Tensor) else as_tensor(x) for name, x in given.items()}
    trainer = tensors["trainer_logprobs"]
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor or an array, not {type(tensor).__name__}")
        if name != "mask" and not tensor.is_floating_point():
            raise TypeError(f"{name} must hold floats, not {tensor.dtype}")
        if tensor.shape != trainer.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but trainer_logprobs has {list(trainer.shape)}"
            )
        if tensor is given[name] and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {home} is on {device}")
    trainer, rollout, *mask = (tensor.to(device) for tensor in tensors.values())
    return trainer, rollout, mask[0] if mask else torch.ones_like(trainer, dtype=torch.bool)
