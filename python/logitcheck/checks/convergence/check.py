"""`check_convergence`: the first gradients, the losses and the final logits of two models that are trained alike."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from logitcheck.checks.convergence.course import (
    Course,
    MakeOptimizer,
    Trained,
    labels_of,
    trained_weights,
    training_step,
)
from logitcheck.checks.convergence.first_gradients import gradient_gate
from logitcheck.checks.model.end_to_end import widened
from logitcheck.checks.model.examination import Examiner
from logitcheck.checks.model.probes.inputs import batch_of
from logitcheck.checks.model.probes.landmarks import landmarks_of
from logitcheck.checks.model.probes.probe import Batch, Probe
from logitcheck.checks.model.probes.tokens import Tokens, special_tokens
from logitcheck.checks.model.subjects import Subjects, started
from logitcheck.checks.model.wording import account_of
from logitcheck.errors import InputError
from logitcheck.logits.comparison import ComparisonStream, warn_of_blind_spots
from logitcheck.logits.result import Comparison
from logitcheck.replay.tensors.matching import on_kernel_device
from logitcheck.report.text import counted, printable
from logitcheck.runners.models.convention import IGNORED_LABEL
from logitcheck.runners.models.loading import token_decoder
from logitcheck.runners.module import ModuleRunner
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import Limits

_SEQUENCES, _LENGTH = 6, 24
_LOSS_NOISE_FACTOR = 4.0
_DROPOUT = "Training draws random numbers, as dropout does, and their noise hides small faults."
_NO_GRADIENTS = "No gradient was compared, so one that is only scaled would pass."
_NEXT = "The first step names no module. check_model(actual, expected) tries other inputs, and sees smaller faults."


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
    call: Callable[..., Any] | None = None,
    call_expected: Callable[..., Any] | None = None,
    seed: int = 0,
    limits: Limits | None = None,
    **named_limits: Any,
) -> Comparison:
    """Train copies of both models for `steps` at actual's dtype, and compare how they learn.

    The first gradients, the losses and the final logits are judged.
    The baseline is a third run: expected again, with its rounding disturbed. The models stay as they are.

    >>> import copy
    >>> reference = nn.Sequential(nn.Embedding(50, 16), nn.GELU(), nn.Linear(16, 50))
    >>> port = copy.deepcopy(reference)
    >>> hook = port[1].register_forward_hook(lambda module, args, output: output.detach())
    >>> check_convergence(port, reference, steps=4).passed
    False

    Args:
        batches: `steps + 1` inputs as `check_model` takes them, of which the last is held out.
        optimizer: makes an optimizer from a list of parameters. The default is AdamW at `learning_rate`.
        tokenizer, call, call_expected, limits: as for `check_model`.
    """
    if steps < 1:
        raise InputError(f"steps must be 1 or more, not {steps}")
    stream = ComparisonStream(limits=limits, **named_limits)
    ours, theirs = ModuleRunner("actual", actual, call), ModuleRunner("expected", expected, call_expected)
    with started(ours, theirs):
        subjects = Subjects(ours, theirs)
        data = _batches(subjects, batches, steps, tokenizer, seed)
        # AdamW's usual epsilon is 0 in float16.
        epsilon = 1e-4 if ours.facts.dtype == torch.float16 else 1e-8
        course = Course(data, optimizer or partial(torch.optim.AdamW, lr=learning_rate, eps=epsilon))
        return _judged(subjects, ours, course, seed, stream, tokenizer)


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
    warn_of_blind_spots(comparison)


def _batches(
    subjects: Subjects, given: Iterable[Any] | None, steps: int, tokenizer: Any, seed: int
) -> list[Batch]:
    vocabulary, settings = subjects.vocabulary(), subjects.expected.facts.settings
    if subjects.has_decoder or not subjects.has_logits:
        raise InputError("a convergence test needs decoders that return logits; check_model takes any model")
    if given is None:
        ends = [mark.position for mark in landmarks_of(settings, "expected") if mark.kind == "end"]
        tokens = Tokens(vocabulary, tokenizer, seed, special_tokens(settings))
        return list(
            map(Batch, tokens.learnable((steps + 1) * _SEQUENCES, min([_LENGTH, *ends])).split(_SEQUENCES))
        )
    data = [batch_of(batch, tokenizer, vocabulary) for _, batch in zip(range(steps + 1), given, strict=False)]
    if len(data) <= steps:
        raise InputError(
            f"{steps} steps need {steps + 1} batches, with one held out, but there are {len(data)}"
        )
    return data


def _judged(
    subjects: Subjects,
    actual: ModuleRunner,
    course: Course,
    seed: int,
    stream: ComparisonStream,
    tokenizer: Any,
) -> Comparison:
    first, last = course.batches[0], course.batches[-1]
    probe = Probe("backward", "first training step", [training_step(first)], first.counted, backward=True)
    ours = course.run(actual, {}, seed)
    # Two implementations need not draw the same dropout, so gradients are then compared without it.
    examiner = Examiner(subjects, None, training=not ours.is_random)
    step = examiner.replayed(probe)
    reference = step.replayer.reference
    stock = partial(
        course.run, subjects.expected, reference.casts(reference.baseline_dtype(reference.precision))
    )
    theirs = stock(seed)
    baseline = stock(seed + theirs.is_random, shakes=True)

    width = max(ours.logits.shape[-1], theirs.logits.shape[-1])
    device = on_kernel_device(ours.logits[:0]).device
    sides = [widened(run.logits, width, device) for run in (ours, theirs, baseline)]
    targets = nn.functional.pad(labels_of(last)[:, 1:], (0, 1), value=IGNORED_LABEL)
    stream.add(
        sides[0], sides[1], baseline=sides[2], mask=last.counted.to(device), targets=targets.to(device)
    )
    floor = max(_loss_gap(baseline, theirs), reference.precision.least_floor)
    gates = [Gate("loss_gap", _loss_gap(ours, theirs), _LOSS_NOISE_FACTOR * floor)]
    warnings = [_DROPOUT] * theirs.is_random
    if gate := gradient_gate(
        step.replayer, step.replay, trained_weights(actual), trained_weights(subjects.expected)
    ):
        gates.append(gate)
    else:
        warnings.append(_NO_GRADIENTS)
    if unpaired := [name for name in actual.weights if name not in reference.gradients.pairs]:
        warnings.append(
            f"The gradients of {counted(len(unpaired), 'weight')}, such as {printable(unpaired[0])}, were "
            "not compared: expected has no single counterpart with the same values."
        )
    decode = token_decoder(tokenizer) if hasattr(tokenizer, "decode") else None
    comparison = stream.finish(last.ids.shape, extra_gates=gates, input_ids=last.ids, decode=decode)
    comparison = replace(comparison, warnings=[*comparison.warnings, *warnings])
    if comparison.passed:
        return comparison
    if (outcome := examiner.examine(probe)).findings:
        account = account_of(outcome, subjects, [])
        return replace(
            comparison,
            causes=list(account.causes),
            hints=[f"{account.finding}.", *account.details, *account.hints],
        )
    return _explained(comparison, gates, routes=any(point.selection for point in step.replay.points))


def _explained(comparison: Comparison, training_gates: Sequence[Gate], *, routes: bool) -> Comparison:
    """Without the causes that fit the logits, but that the training rules out."""
    if not all(gate.passed for gate in training_gates):  # the weights have parted, so the logits say nothing
        return replace(comparison, causes=[], hints=[_NEXT])
    causes = [cause for cause in comparison.causes if routes or cause.kind != "routing"]
    return replace(comparison, causes=causes, hints=[*comparison.hints, _NEXT])


def _loss_gap(run: Trained, expected: Trained) -> float:
    gap = float((run.losses - expected.losses).abs().mean() / expected.losses.abs().mean())
    return math.nan if math.isinf(gap) else gap
