"""A convergence test in one call: train both models alike, and compare what they have become."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitcheck.checks.live.first_gradients import Sketches, actual_sketches, expected_sketches, gradient_gate
from logitcheck.checks.live.probes.landmarks import landmarks_of
from logitcheck.checks.live.probes.probe import Batch
from logitcheck.checks.live.probes.tokens import Tokens, special_tokens
from logitcheck.checks.live.side import Side, Values
from logitcheck.checks.live.subjects import Subjects
from logitcheck.checks.live.trace.ties import Ties
from logitcheck.checks.live.trace.twin import shaken
from logitcheck.checks.live.whole_run import widened
from logitcheck.errors import InputError
from logitcheck.logits.comparison import ComparisonStream, warn_of_blind_spots
from logitcheck.logits.result import Comparison
from logitcheck.report.text import counted, printable
from logitcheck.runners.models.borrowing import borrowed, differentiable
from logitcheck.runners.models.convention import checked_logits
from logitcheck.runners.models.hooks import hooked
from logitcheck.runners.models.loading import token_decoder
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import Limits

MakeOptimizer = Callable[[list[Tensor]], torch.optim.Optimizer]
_Sketcher = Callable[[Mapping[str, Tensor]], Sketches]

_SEQUENCES, _LENGTH = 6, 24
_IGNORED = -100
_LOSS_NOISE_FACTOR = 4.0
# One element in so many moves by its last bit, which is as much as rounding all of them once.
_SHAKEN_ONE_IN = 16
_DROPOUT = "Training draws random numbers, as dropout does, and their noise hides small faults."
_NO_GRADIENTS = "No gradient was compared, so one that is only scaled would pass."
_NEXT = (
    "check_model(actual, expected) can name the module. If that passes, look at the loss and training mode."
)


class _Run(NamedTuple):
    losses: Tensor
    first_gradients: Sketches
    logits: Tensor  # for the held-out batch
    is_random: bool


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
    subjects = Subjects(actual, expected, (call, call_expected), None, None)
    tokens = Tokens(subjects.vocabulary, tokenizer, seed, special_tokens(expected))
    if batches is None:
        ends = [mark.position for mark in landmarks_of(expected, "expected") if mark.kind == "end"]
        ids = tokens.learnable((steps + 1) * _SEQUENCES, min([_LENGTH, *ends]))
        data = [Batch(part) for part in ids.split(_SEQUENCES)]
    else:
        data = [tokens.given(batch) for _, batch in zip(range(steps + 1), batches, strict=False)]
        if len(data) <= steps:
            raise InputError(
                f"{steps} steps need {steps + 1} batches, with one held out, but there are {len(data)}"
            )
    # AdamW's usual epsilon is 0 in float16.
    epsilon = 1e-4 if subjects.actual.dtype == torch.float16 else 1e-8
    course = _Course(data, optimizer or partial(torch.optim.AdamW, lr=learning_rate, eps=epsilon))
    ours = course.run(subjects.actual, {}, partial(actual_sketches, subjects.gradients), seed)
    stock = partial(course.run, subjects.expected, sketch=partial(expected_sketches, subjects.gradients))
    theirs = stock(subjects.twin(), seed=seed)
    # Two implementations need not draw the same dropout, so the baseline draws another.
    baseline = stock(subjects.twin(), seed=seed + theirs.is_random, shakes=True)

    last = data[-1]
    width = max(ours.logits.shape[-1], theirs.logits.shape[-1])
    sides = [widened(run.logits, width, ours.logits.device) for run in (ours, theirs, baseline)]
    mask, targets = last.counted.to(ours.logits.device), _targets(last).to(ours.logits.device)
    stream.add(sides[0], sides[1], baseline=sides[2], mask=mask, targets=targets)
    floor = max(_loss_gap(baseline, theirs), subjects.precision.least_floor)
    gates = [Gate("loss_gap", _loss_gap(ours, theirs), _LOSS_NOISE_FACTOR * floor)]
    routes = _routes(subjects.expected, last)
    sketches = (run.first_gradients for run in (ours, theirs, baseline))
    may_flip = routes and subjects.precision.dtype != torch.float32
    warnings = [_DROPOUT] * theirs.is_random
    if gate := gradient_gate(subjects.gradients, *sketches, may_flip=may_flip):
        gates.append(gate)
    else:
        warnings.append(_NO_GRADIENTS)
    if unpaired := [name for name in subjects.actual.weights if not subjects.gradients.candidates(name)]:
        warnings.append(
            f"The gradients of {counted(len(unpaired), 'weight')}, such as {printable(unpaired[0])}, were "
            "not compared: expected has no single counterpart with the same values."
        )
    decode = token_decoder(tokenizer) if hasattr(tokenizer, "decode") else None
    comparison = stream.finish(last.ids.shape, extra_gates=gates, input_ids=last.ids, decode=decode)
    comparison = replace(comparison, warnings=[*comparison.warnings, *warnings])
    return comparison if comparison.passed else _explained(comparison, gates, routes)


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


@dataclass(frozen=True)
class _Course:
    batches: Sequence[Batch]
    make_optimizer: MakeOptimizer

    def run(self, side: Side, values: Values, sketch: _Sketcher, seed: int, *, shakes: bool = False) -> _Run:
        weights = list(side.weights.values())
        trained = [weight for weight in weights if weight.requires_grad] or weights
        start = {**values, **{weight: values.get(weight, weight).detach().clone() for weight in weights}}
        leaves = {
            name: module for name, module in side.modules.items() if shakes and not any(module.children())
        }
        with ExitStack() as context:
            for weight in weights:
                context.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            context.enter_context(borrowed(side.model, start, training=True, seed=seed))
            context.enter_context(differentiable(trained))
            context.enter_context(hooked(leaves, after=_shake))
            optimizer, state = self.make_optimizer(trained), _random_state(side.device)
            losses = []
            for batch in self.batches[:-1]:
                losses.append(_loss(side, batch))
                losses[-1].backward()
                if len(losses) == 1:
                    first_gradients = sketch(_gradients(side))
                optimizer.step()
                optimizer.zero_grad()
            is_random = not torch.equal(state, _random_state(side.device))
            with borrowed(side.model, {}), torch.no_grad():
                logits = _logits(side, self.batches[-1])
        return _Run(torch.stack(losses).detach().double().cpu(), first_gradients, logits, is_random)


def _gradients(side: Side) -> dict[str, Tensor]:
    return {
        name: weight.new_zeros(()).expand_as(weight) if weight.grad is None else weight.grad
        for name, weight in side.weights.items()
        if weight.requires_grad
    }


def _routes(side: Side, batch: Batch) -> bool:
    """Whether the model picks among scores for each token, as a mixture of experts does."""
    margins: list[object] = []
    with Ties(batch.whole()[0], margins.append):
        side.run(batch.whole(), {})
    return bool(margins)


def _explained(comparison: Comparison, training_gates: Sequence[Gate], routes: bool) -> Comparison:
    """Without the causes that fit the logits, but that the training rules out."""
    names = {gate.name for gate in training_gates}
    if all(gate.name in names for gate in comparison.failures):
        return replace(comparison, causes=[], hints=[_NEXT])
    is_real = not all(gate.passed for gate in training_gates)
    ruled_out = {"precision": is_real, "routing": is_real or not routes}
    causes = [cause for cause in comparison.causes if not ruled_out.get(cause.kind)]
    return replace(comparison, causes=causes, hints=[*comparison.hints, _NEXT])


def _logits(side: Side, batch: Batch) -> Tensor:
    mask = None if batch.mask is None else batch.mask.to(side.device)
    return checked_logits(side.caller(batch.ids.to(side.device), mask=mask).logits, batch.ids)


def _loss(side: Side, batch: Batch) -> Tensor:
    """The model's own where it has one, since a fused loss is often what is under test."""
    ids, mask = batch.ids.to(side.device), None if batch.mask is None else batch.mask.to(side.device)
    output = side.caller(ids, mask=mask, labels=ids.masked_fill(~batch.counted.to(side.device), _IGNORED))
    loss = output.loss
    if loss is None:
        logits = checked_logits(output.logits, ids).flatten(0, 1).float()
        loss = nn.functional.cross_entropy(logits, _targets(batch).flatten().to(logits.device))
    if not loss.requires_grad:
        raise InputError(f"{side.name} computes no gradients, so it cannot be trained")
    return loss


def _targets(batch: Batch) -> Tensor:
    return nn.functional.pad(batch.ids.masked_fill(~batch.counted, _IGNORED)[:, 1:], (0, 1), value=_IGNORED)


def _loss_gap(run: _Run, expected: _Run) -> float:
    gap = float((run.losses - expected.losses).abs().mean() / expected.losses.abs().mean())
    return math.nan if math.isinf(gap) else gap


def _shake(_: str, __: nn.Module, ___: object, output: Any) -> Any:
    is_float = isinstance(output, Tensor) and output.is_floating_point()
    return shaken(output, one_in=_SHAKEN_ONE_IN if output.itemsize == 2 else 1) if is_float else output


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
