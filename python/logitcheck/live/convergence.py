"""A convergence test in one call: train both models alike, and compare what they have become."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitcheck.checks.comparison import ComparisonStream, warn_of_blind_spots
from logitcheck.checks.result import Comparison
from logitcheck.errors import InputError
from logitcheck.live.probes.landmarks import landmarks_of
from logitcheck.live.probes.probe import Batch
from logitcheck.live.probes.tokens import Tokens, special_tokens
from logitcheck.live.side import Side, Values
from logitcheck.live.subjects import Subjects
from logitcheck.live.trace.twin import shaken
from logitcheck.models.borrowing import borrowed, differentiable
from logitcheck.models.convention import checked_logits
from logitcheck.models.hooks import hooked
from logitcheck.models.loading import token_decoder
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.limits import Limits

MakeOptimizer = Callable[[list[Tensor]], torch.optim.Optimizer]

_SEQUENCES, _LENGTH = 6, 24
_IGNORED = -100
_LOSS_NOISE_FACTOR = 4.0
# One element in so many moves by its last bit, which is as much as rounding all of them once.
_SHAKEN_ONE_IN = 16


class _Run(NamedTuple):
    losses: Tensor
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
    """Train copies of both models for `steps` at actual's dtype, and compare their losses and final logits.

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
    ours = course.run(subjects.actual, {}, seed)
    theirs = course.run(subjects.expected, subjects.twin(), seed)
    # Two implementations need not draw the same dropout, so the baseline draws another.
    baseline = course.run(subjects.expected, subjects.twin(), seed + theirs.is_random, shakes=True)

    last = data[-1]
    sides = [run.logits.to(ours.logits.device) for run in (ours, theirs, baseline)]
    mask, targets = last.counted.to(ours.logits.device), _targets(last).to(ours.logits.device)
    stream.add(sides[0], sides[1], baseline=sides[2], mask=mask, targets=targets)
    floor = max(_loss_gap(baseline, theirs), subjects.precision.least_floor)
    gate = Gate("loss_gap", _loss_gap(ours, theirs), _LOSS_NOISE_FACTOR * floor)
    decode = token_decoder(tokenizer) if hasattr(tokenizer, "decode") else None
    comparison = stream.finish(last.ids.shape, extra_gates=[gate], input_ids=last.ids, decode=decode)
    dropout = ["Training draws random numbers, as dropout does, and their noise hides small faults."]
    return replace(comparison, warnings=[*comparison.warnings, *dropout * theirs.is_random])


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

    def run(self, side: Side, values: Values, seed: int, *, shakes: bool = False) -> _Run:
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
                optimizer.step()
                optimizer.zero_grad()
            is_random = not torch.equal(state, _random_state(side.device))
            with borrowed(side.model, {}), torch.no_grad():
                logits = _logits(side, self.batches[-1])
        return _Run(torch.stack(losses).detach().double().cpu(), logits, is_random)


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
