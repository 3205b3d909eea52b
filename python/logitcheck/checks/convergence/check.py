"""`check_convergence`: the first step, the losses and the final logits of two models trained alike."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from logitcheck.checks.convergence.course import Course, MakeOptimizer, Shake, Trained
from logitcheck.checks.convergence.first_step import gradient_gate
from logitcheck.checks.model.end_to_end import widened
from logitcheck.checks.model.judging import ProbeJudge
from logitcheck.checks.model.pair import ModelPair, started
from logitcheck.checks.model.probes.inputs import parsed_inputs
from logitcheck.checks.model.probes.probe import TokenBatch
from logitcheck.checks.model.probes.tokens import TokenSource
from logitcheck.checks.model.probes.training import fine_tuning_step, probe_of_training, with_labels
from logitcheck.checks.model.replaying import ProbeReplayer
from logitcheck.checks.model.result import ModelResult
from logitcheck.checks.model.result_builder import ResultBuilder
from logitcheck.checks.model.skips import Skips
from logitcheck.checks.model.unprobed import shared_modules
from logitcheck.errors import InputError
from logitcheck.logits.comparison import ComparisonStream
from logitcheck.logits.result import Comparison
from logitcheck.replay.tensors.matching import on_kernel_device
from logitcheck.report.text import printable
from logitcheck.runners.models.convention import IGNORED_LABEL
from logitcheck.runners.models.loading import token_decoder
from logitcheck.runners.module import ModuleRunner
from logitcheck.traces.names import owner_of
from logitcheck.traces.outputs import has_labels
from logitcheck.traces.recording import Step
from logitcheck.traces.store import ACTIVATION_LIMIT, ACTIVATION_MEMORY
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import LOGIT_LIMITS, Limits
from logitcheck.verdict.noise import NOISE_FACTOR, against_floor

Judge = Callable[[Trained, Trained, Trained, float], Comparison]

_SEQUENCES, _LENGTH = 6, 24
# Training can amplify one rounding a lot, as when it tips a router, so one baseline may be lucky.
_MOST_BASELINES = 6
_DROPOUT = (
    "Training draws random numbers, as dropout does, so after the first step only a larger fault shows."
)
_NEXT = "The first step names no module. check_model(actual, expected) tries other inputs."


@torch.inference_mode(False)
def check_convergence(
    actual: nn.Module,
    expected: nn.Module,
    *,
    batches: Iterable[Any] | None = None,
    steps: int = 32,
    learning_rate: float = 1e-3,
    optimizer: MakeOptimizer | None = None,
    tokenizer: Any = None,
    skip: Sequence[str] | str | None = None,
    call: Callable[..., Any] | None = None,
    call_expected: Callable[..., Any] | None = None,
    seed: int = 0,
    limits: Limits | None = None,
    **named_limits: Any,
) -> Comparison:
    """Train copies of both models for `steps` at actual's dtype, and compare how they learn.

    The first step is judged module by module, as `check_model` does, and `.module` names a faulty one.
    Then the losses and the final logits are judged. Their baseline is a third run: expected again, with its
    rounding disturbed. The models stay as they are.

    >>> import copy
    >>> reference = nn.Sequential(nn.Embedding(50, 16), nn.GELU(), nn.Linear(16, 50))
    >>> port = copy.deepcopy(reference)
    >>> hook = port[1].register_forward_hook(lambda module, args, output: output.detach())
    >>> check_convergence(port, reference, steps=4).passed
    False

    Args:
        batches: `steps + 1` inputs as `check_model` takes them, with any keys. The last is held out.
        optimizer: makes an optimizer from a list of parameters. The default is AdamW at `learning_rate`.
        tokenizer, skip, call, call_expected, limits: as for `check_model`.
    """
    if steps < 1:
        raise InputError(f"steps must be 1 or more, not {steps}")
    given = Limits.given(LOGIT_LIMITS, limits, **named_limits)
    ours, theirs = ModuleRunner("actual", actual, call), ModuleRunner("expected", expected, call_expected)
    with started(ours, theirs):
        models = ModelPair(ours, theirs, Skips(skip))
        models.shared = shared_modules(ours, theirs) if call is call_expected else []
        if batches is None:
            data = _seeded_steps(models, ours, steps + 1, tokenizer, seed)
        else:
            data = _users_steps(models, batches, steps + 1, tokenizer)
        first, gradients = _first_step(models, data[0], given.get("noise_factor", NOISE_FACTOR))
        # AdamW's usual epsilon is 0 in float16.
        epsilon = 1e-4 if ours.facts.dtype == torch.float16 else 1e-8
        make_optimizer = optimizer or partial(torch.optim.AdamW, lr=learning_rate, eps=epsilon)
        course = Course(
            data[:-1], data[-1] if models.has_decoder else _without_labels(data[-1]), make_optimizer
        )
        judge = partial(_compared, data[-1], given, tokenizer, [*first.gates, *gradients])
        return _explained(_trained(models, ours, course, seed, judge, first.passed), first, gradients)


def assert_converges_alike(actual: nn.Module, expected: nn.Module, **options: Any) -> None:
    """Raise an AssertionError with the report unless `check_convergence` passes.

    >>> import copy
    >>> reference = nn.Sequential(nn.Embedding(50, 16), nn.GELU(), nn.Linear(16, 50))
    >>> assert_converges_alike(copy.deepcopy(reference), reference, learning_rate=0.03)
    """
    __tracebackhide__ = True
    comparison = check_convergence(actual, expected, **options)
    if not comparison.passed:
        raise AssertionError(str(comparison))


def _seeded_steps(
    models: ModelPair, actual: ModuleRunner, count: int, tokenizer: Any, seed: int
) -> list[Step]:
    vocabulary, settings = models.vocabulary(), models.expected.facts.settings
    if models.has_decoder or models.labels is None:
        raise InputError("this model has no seeded batches; give batches= with labels")
    length = min([_LENGTH, *(mark.position for mark in models.lengths if mark.kind == "end")])
    tokens = TokenSource(vocabulary, tokenizer, seed, settings)
    first, *others = tokens.learnable(count * _SEQUENCES, length).split(_SEQUENCES)
    is_padded = actual.takes("attention_mask") and models.expected.takes("attention_mask")
    return [
        fine_tuning_step(ids, models.labels, is_padded=is_padded)
        for ids in (tokens.with_rare(first, 4), *others)
    ]


def _users_steps(models: ModelPair, batches: Iterable[Any], count: int, tokenizer: Any) -> list[Step]:
    steps, facts = [], (models.actual.facts, models.expected.facts)
    for batch in islice(batches, count):
        parsed = parsed_inputs(batch, tokenizer, *facts, is_function=False)
        step = parsed.plain() if isinstance(parsed, TokenBatch) else parsed
        if not has_labels(step.arguments) and (models.has_decoder or "input_ids" not in step.arguments):
            raise InputError(f"a batch for this model needs labels, but it holds {list(step.arguments)}")
        steps.append(with_labels(step))
    if len(steps) < count:
        raise InputError(
            f"{count - 1} steps need {count} batches, with one held out, but there are {len(steps)}"
        )
    return steps


def _without_labels(step: Step) -> Step:
    """With them, a fused loss returns no logits."""
    arguments = {name: value for name, value in step.arguments.items() if name != "labels"}
    return replace(step, arguments=arguments, needs_loss=False)


def _first_step(models: ModelPair, step: Step, factor: float) -> tuple[ModelResult, list[Gate]]:
    probe_judge = ProbeJudge(ProbeReplayer(models, factor, ACTIVATION_MEMORY, ACTIVATION_LIMIT), None)
    outcome = probe_judge.judge(probe_of_training(step, "first training step"))
    if outcome.crash:
        raise InputError(f"the first training step cannot be run: actual raises {outcome.crash}")
    if outcome.not_run:
        raise InputError(f"the first training step cannot be run: {outcome.not_run.reason}")
    builder = ResultBuilder(models, factor)
    builder.add(outcome)
    return builder.result("batches"), list(filter(None, [gradient_gate(outcome, models)]))


def _trained(
    models: ModelPair, actual: ModuleRunner, course: Course, seed: int, judge: Judge, may_pass: bool
) -> Comparison:
    reference = models.reference
    assert reference is not None
    precision = reference.precision
    # Under autocast the weights stay as they are stored, and only the products are rounded.
    dtype = (
        reference.baseline_dtype(precision) if precision.dtype == reference.stored_dtype else reference.dtype
    )
    stock = partial(course.run, models.expected, reference.casts(dtype))
    ours, theirs, comparisons = course.run(actual, {}, seed), stock(seed), []
    loss_floor = precision.least_floor
    for turn in range(1, _MOST_BASELINES + 1 if may_pass else 2):
        baseline = stock(seed + turn * theirs.is_random, Shake(precision.dtype, turn))
        loss_floor = max(loss_floor, _loss_gap(baseline, theirs))
        comparisons.append(judge(ours, theirs, baseline, loss_floor))
        if not comparisons[-1].failures:
            break
    best = min(comparisons, key=lambda one: one.tightest.usage)
    return replace(best, resolution=[*best.resolution, *[_DROPOUT] * theirs.is_random])


def _compared(
    held_out: Step,
    limits: Limits,
    tokenizer: Any,
    gates: Sequence[Gate],
    ours: Trained,
    theirs: Trained,
    baseline: Trained,
    loss_floor: float,
) -> Comparison:
    width = max(ours.logits.shape[-1], theirs.logits.shape[-1])
    device = on_kernel_device(ours.logits[:0]).device
    sides = [widened(run.logits, width, device) for run in (ours, theirs, baseline)]
    shape, options, text = sides[0].shape[:-1], dict[str, Any](), dict[str, Any]()
    if (grid := held_out.grid) and grid.places.shape == shape:
        options = {"mask": (grid.places >= 0).to(device)}
        if held_out.needs_loss and (labels := held_out.arguments["labels"]).shape == shape:
            options["targets"] = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).to(device)
        decode = token_decoder(tokenizer) if hasattr(tokenizer, "decode") else None
        text = {"input_ids": held_out.arguments["input_ids"].cpu(), "decode": decode}
    stream = ComparisonStream(limits=limits, skip="baseline")  # it is our own, and may well equal actual
    stream.add(sides[0], sides[1], baseline=sides[2], **options)
    gap, factor = _loss_gap(ours, theirs), limits.get("noise_factor", NOISE_FACTOR)
    floor = against_floor(np.array([gap]), np.array([loss_floor]), factor, least=loss_floor).bulk_floor
    return stream.finish(shape, extra_gates=[Gate("loss_gap", gap, factor * floor), *gates], **text)


def _explained(comparison: Comparison, first: ModelResult, gradients: Sequence[Gate]) -> Comparison:
    comparison = replace(
        comparison,
        gaps=[*first.gaps, *comparison.gaps],
        resolution=[*first.resolution, *comparison.resolution],
    )
    if first.failures:
        hints = [f"{first.finding}.", *first.details, *first.hints]
        return replace(comparison, module=first.module, causes=list(first.causes), hints=hints)
    if frozen := [gate.where or "" for gate in gradients if not gate.passed]:
        hints = [f"Only one side trains {printable(frozen[0])}: their requires_grad differs."]
        return replace(comparison, module=owner_of(frozen[0]), causes=[], hints=hints)
    # The weights have parted, so a cause that fits the logits says nothing.
    causes = [cause for cause in comparison.causes if cause.kind == "non_finite"]
    return replace(comparison, causes=causes, hints=[_NEXT]) if comparison.failures else comparison


def _loss_gap(run: Trained, expected: Trained) -> float:
    gap = float((run.losses - expected.losses).abs().mean() / expected.losses.abs().mean())
    return math.nan if math.isinf(gap) else gap
