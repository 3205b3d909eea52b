"""`check_step`: does a sharded training step equal the one-device step?"""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from logitcheck.checks.model.skips import Skips
from logitcheck.checks.step.examination import examine
from logitcheck.checks.step.gathering import gather_files
from logitcheck.checks.step.job import Job
from logitcheck.checks.step.result import StepResult
from logitcheck.errors import InputError
from logitcheck.replay.ranks.reference import StepReference, TrainingStep, check_reference, loss_in
from logitcheck.runners.models.state import RandomState
from logitcheck.traces.file import write_trace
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
    """Judge one training step of a sharded model, and name the first wrong phase, its module and its rank.

    Every rank calls it, and gets the result. The step really happens, once, as it would unwatched.

    >>> import copy
    >>> reference = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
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
    >>> print(check_step(copy.deepcopy(reference), reference, accumulating_step, one_device_step).headline)
    FAILED (loss): the loss is a mean of means.

    Args:
        actual: this rank's model, sharded in any way; or a `Trace` of a step, which one process can check.
        expected: the whole model with the same weights, on the first rank only. It is left as it was.
        step: `step(actual)` runs one training step, as far as it likes, and returns the loss or None.
        step_expected: the same step on the whole batch, with no collective; by default, `step`. It is run a
            few times on copies of expected, so it must make its optimizer from the model that it is given.
        group: the process group whose ranks all call; by default, the world.
        skip: patterns, as in a shell, for the phases, modules and weights to leave out on purpose.
        activation_memory: how many bytes of activations stay in memory. The rest go to a temporary file.
        activation_limit: the most bytes of activations that a rank keeps. Past it, the check raises.
        limits: a `Limits`, whose names are also taken as keywords. It measures `noise_factor`.
    """
    given = Limits.given(["noise_factor"], limits, **named_limits)
    judge = partial(examine, factor=given.get("noise_factor", NOISE_FACTOR), skips=Skips(skip))
    one_device_step: Any = step_expected or step
    if isinstance(actual, Trace):
        _check_trace(actual, step, step_expected)
        check_reference(expected)
        state = RandomState(expected.parameters())  # type: ignore[union-attr]
        return judge(actual.steps, StepReference(expected, one_device_step, state, activation_memory))  # type: ignore[arg-type]

    job = Job(group)
    is_first = job.rank == job.ranks[0]
    with ExitStack() as context:

        def prepare() -> tuple[Tracer, Path]:
            if not (callable(step) and callable(one_device_step)):
                raise TypeError("step must be a function that takes the model and runs one training step")
            tracer = Tracer(actual, Store(activation_memory, activation_limit), source=False, weights=True)
            if is_first:
                check_reference(expected)
                _check_apart(actual, expected)  # type: ignore[arg-type]
            return tracer, Path(context.enter_context(tempfile.TemporaryDirectory(prefix="logitcheck-")))

        def run() -> Any:
            with tracer.recording():
                returned = step(actual)  # type: ignore[misc]
                tracer.keep_weights()
            return returned

        def write() -> None:
            tracer.step.loss, number = loss_in(returned, "the step"), job.ranks.index(job.rank)
            tracer.step.is_longer = tracer.step.has_later_steps
            write_trace(rank_file(folder, number), tracer.contents(), number, len(job.ranks))

        def conclude() -> StepResult:
            spared = [*actual.parameters(), *tracer.watcher.optimizers]  # type: ignore[union-attr]
            reference = StepReference(expected, one_device_step, state, activation_memory, spared)  # type: ignore[arg-type]
            return judge(Trace.load(folder).steps, reference)

        tracer, folder = job.together(prepare)
        state = RandomState(
            [*actual.parameters(), *(expected.parameters() if is_first and expected is not None else ())]
        )
        returned = job.together(run)
        job.together(write)
        job.together(partial(gather_files, job, folder))
        return job.shared(job.together(conclude if is_first else nullcontext))  # type: ignore[arg-type]


def assert_steps_close(
    actual: nn.Module | Trace,
    expected: nn.Module | None,
    step: TrainingStep | None = None,
    step_expected: TrainingStep | None = None,
    **options: Any,
) -> None:
    """Raise an AssertionError with the report, on every rank, unless `check_step` passes.

    >>> import copy
    >>> reference, batch = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)), torch.randn(6, 8)
    >>> def step(model):
    ...     model(batch).square().mean().backward()
    ...     torch.optim.AdamW(model.parameters()).step()
    >>> assert_steps_close(copy.deepcopy(reference), reference, step)
    """
    __tracebackhide__ = True
    result = check_step(actual, expected, step, step_expected, **options)
    if not result.passed:
        raise AssertionError(str(result))


def _check_trace(trace: Trace, step: TrainingStep | None, step_expected: TrainingStep | None) -> None:
    if step is not None and step_expected is not None:
        raise InputError("a trace holds the step that was run, so give step=None")
    if not callable(step_expected or step):
        raise TypeError("step_expected must be a function that takes a model and runs the one-device step")
    if not trace.steps:
        raise InputError(
            "this trace holds no training step; record a block in which a backward pass runs, without "
            "weights=False, or check it with check_model"
        )


def _check_apart(actual: nn.Module, expected: nn.Module) -> None:
    def storages(model: nn.Module) -> set[int]:
        own = (getattr(one, "_local_tensor", one) for one in model.parameters() if one.requires_grad)
        return {one.untyped_storage()._cdata for one in own if one.layout == torch.strided}

    if storages(actual) & storages(expected):
        raise InputError("actual shares weights with expected, which its step would change; shard a copy")
