"""`check_step`: does a sharded training step equal the one-device step?"""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.step.diagnosis import judge_steps
from logitcheck.checks.step.gathering import gather_files
from logitcheck.checks.step.job import Job
from logitcheck.checks.step.result import StepResult
from logitcheck.errors import InputError
from logitcheck.replay.ranks.reference import StepReference, TrainingStep, checked_reference, loss_in
from logitcheck.runners.models.state import RandomState
from logitcheck.traces.file import write_trace
from logitcheck.traces.ranks import local_tensor
from logitcheck.traces.store import ACTIVATION_LIMIT, ACTIVATION_MEMORY, Store
from logitcheck.traces.trace import Trace, rank_file
from logitcheck.traces.tracing import Tracer
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.noise import NOISE_FACTOR


def check_step(
    actual: nn.Module | Trace,
    expected: nn.Module | None,
    step: TrainingStep | None = None,
    step_expected: TrainingStep | None = None,
    *,
    group: Any = None,
    skip: Sequence[str] | str | None = None,
    activation_memory: int = ACTIVATION_MEMORY,
    activation_limit: int = ACTIVATION_LIMIT,
    limits: Limits | None = None,
    **named_limits: Any,
) -> StepResult:
    """Compare one training step of a sharded model with the same step on one device.

    Every rank calls it, and gets the result. The step really happens, once, with the same bits as without
    the check. An exception on one rank is raised on all.

    Args:
        actual: This rank's model, sharded in any way. Or a `Trace` of a step, which one process can check.
        expected: The whole model, with the same weights. Only the first rank needs it. It is left as it was.
        step: `step(actual)` runs one training step, and returns the loss or None. It may stop after the
            forward or the backward pass. For a trace it is None.
        step_expected: The same step on the whole batch, with no collective. By default it is `step`. It runs
            a few times on copies of `expected`, so it must make its optimizer from the model that it is
            given, and use the same batch each time.
        group: The process group whose ranks all make the call. By default it is the world.
        skip: The phases to leave out on purpose, and shell patterns for modules and weights.
        activation_memory: How many bytes of recorded tensors stay in memory. The rest go to a temporary file.
        activation_limit: The most bytes of activations that a rank records. Past it, the check raises.
        limits: A `Limits`. This check uses only its `noise_factor`.
        **named_limits: `noise_factor`, which is how many times its rounding noise an error may be.

    Returns:
        The verdict, with the first wrong phase, and the module and rank in which it shows.

    Raises:
        InputError: If `expected` is sharded or shares weights with `actual`, or if the one-device step breaks
            one of its rules.

    Examples:
        >>> import copy
        >>> reference = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 8))
        >>> batch = torch.randn(6, 8)
        >>> def one_device_step(model):
        ...     loss = model(batch).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> def accumulating_step(model):
        ...     losses = [model(part).square().mean() / 2 for part in batch.split([2, 4])]
        ...     for loss in losses:
        ...         loss.backward()
        ...     return sum(losses)
        >>> lc.check_step(copy.deepcopy(reference), reference, accumulating_step, one_device_step).headline
        'FAILED (loss): the loss is a mean of means.'
    """
    given = Limits.given(["noise_factor"], limits, **named_limits)
    if not (step_expected is None or callable(step_expected)):
        raise TypeError("step_expected must be a function that takes a model and runs the one-device step")
    judge = partial(judge_steps, factor=given.get("noise_factor", NOISE_FACTOR), skips=Skips(skip))
    if isinstance(actual, Trace):
        one_device_step, reference = _of_trace(actual, step, step_expected), checked_reference(expected)
        state = RandomState(reference.parameters())
        return judge(actual.steps, StepReference(reference, one_device_step, state, activation_memory))
    job = Job(group)
    with ExitStack() as context:
        store = Store(activation_memory, activation_limit)
        live = job.together(lambda: _LiveStep(job, actual, expected, step, store, context))
        job.together(live.run)
        job.together(lambda: gather_files(job, live.folder))
        return job.shared(job.together(lambda: live.judged(judge, step_expected, activation_memory)))


def assert_steps_close(
    actual: nn.Module | Trace,
    expected: nn.Module | None,
    step: TrainingStep | None = None,
    step_expected: TrainingStep | None = None,
    **options: Any,
) -> None:
    """Raise an AssertionError with the report, on every rank, unless `check_step` passes.

    Args:
        actual: This rank's model, or a `Trace` of a step.
        expected: The whole model, with the same weights, on the first rank.
        step: Runs one training step on `actual`.
        step_expected: Runs the same step on one device. By default it is `step`.
        **options: Those of `check_step`.

    Examples:
        >>> import copy
        >>> reference, batch = torch.nn.Linear(8, 32), torch.randn(6, 8)
        >>> def step(model):
        ...     model(batch).square().mean().backward()
        ...     torch.optim.AdamW(model.parameters()).step()
        >>> lc.assert_steps_close(copy.deepcopy(reference), reference, step)
    """
    __tracebackhide__ = True
    result = check_step(actual, expected, step, step_expected, **options)
    if not result.passed:
        raise AssertionError(str(result))


class _LiveStep:
    """One rank's part. Making it checks the arguments, so that a wrong one stops all before the step runs."""

    def __init__(
        self,
        job: Job,
        actual: nn.Module,
        expected: object,
        step: TrainingStep | None,
        store: Store,
        context: ExitStack,
    ) -> None:
        if not callable(step):
            raise TypeError("step must be a function that takes the model and runs one training step")
        self._job, self._actual, self._step = job, actual, step
        self._tracer = Tracer(actual, store, source=False, weights=True)
        self._expected = checked_reference(expected) if job.rank == job.ranks[0] else None
        weights = [] if self._expected is None else list(self._expected.parameters())
        if _storages(weights) & _storages(actual.parameters()):
            raise InputError("actual shares weights with expected, which its step would change; shard a copy")
        self._state = RandomState([*actual.parameters(), *weights])
        self.folder = Path(context.enter_context(tempfile.TemporaryDirectory(prefix="logitcheck-")))

    def run(self) -> None:
        tracer, ranks = self._tracer, self._job.ranks
        with tracer.recording():
            returned = self._step(self._actual)
            tracer.keep_weights()
        tracer.step.loss, tracer.step.is_longer = loss_in(returned, "the step"), tracer.step.has_later_steps
        number = ranks.index(self._job.rank)
        write_trace(rank_file(self.folder, number), tracer.contents(), number, len(ranks))

    def judged(
        self, judge: Callable[..., StepResult], step_expected: TrainingStep | None, memory: int
    ) -> Any:
        """None on all ranks but the first."""
        if self._expected is None or self._tracer.watcher is None:
            return None
        protected = [*self._actual.parameters(), *self._tracer.watcher.optimizers]
        reference = StepReference(self._expected, step_expected or self._step, self._state, memory, protected)
        return judge(Trace.load(self.folder).steps, reference)


def _of_trace(trace: Trace, step: TrainingStep | None, step_expected: TrainingStep | None) -> TrainingStep:
    if step is not None and step_expected is not None:
        raise InputError("a trace holds the step that was run, so give step=None")
    if not callable(one_device_step := step_expected or step):
        raise TypeError("step_expected must be a function that takes a model and runs the one-device step")
    if not trace.steps:
        raise InputError(
            "this trace holds no training step; record a block in which a backward pass runs, without "
            "weights=False, or check it with check_model"
        )
    return one_device_step


def _storages(weights: Iterable[Tensor]) -> set[int]:
    own = (local_tensor(one) for one in weights if one.requires_grad)
    return {one.untyped_storage()._cdata for one in own if one.layout == torch.strided}
