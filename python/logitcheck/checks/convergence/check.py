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

from logitcheck.checks.convergence.first_step import gradient_gate
from logitcheck.checks.convergence.training import MakeOptimizer, Perturbation, TrainedRun, Training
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
from logitcheck.checks.model.unprobed import shared_modules, trained_on_one_side
from logitcheck.errors import InputError
from logitcheck.logits.comparison import ComparisonStream
from logitcheck.logits.result import Comparison
from logitcheck.replay.matching import on_kernel_device
from logitcheck.report.text import counted, printable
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

Judge = Callable[[TrainedRun, TrainedRun, TrainedRun, float], Comparison]

_SEQUENCES, _LENGTH = 6, 24
# Training can amplify one rounding a lot, as when it tips a router, so one baseline may be lucky.
_MOST_BASELINES = 6
_DROPOUT = (
    "Training draws random numbers, as dropout does, so after the first step only a larger fault shows."
)
_LATER_FAULT = (
    "Every module agrees in the first step, so the runs part later. Look for a value that is kept from one "
    "step to the next, such as a copy of a weight. check_model(actual, expected) tries other inputs."
)
_UNSTABLE = (
    "Two runs of expected itself end far apart, so this training cannot tell a fault from noise. Lower "
    "learning_rate or steps, or turn dropout off."
)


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
    """Train two models alike for some steps, and judge whether they learn the same.

    The first step is judged module by module, as in `check_model`. Then the losses of all steps, and the
    logits after the last, are held against a baseline: a further run of `expected` with its rounding
    disturbed. Copies of the weights are trained, at `actual`'s dtype, so both models stay as they are. One
    such copy is held at a time, with its gradients and the optimizer's state.

    Args:
        actual: The model under test, such as one with a new kernel.
        expected: The reference, with the same weights.
        batches: `steps + 1` batches, each in a form that `check_model` takes as `inputs`. The last is not
            trained on, and gives the final logits. A batch keeps all its keys, such as `labels`,
            `position_ids` and `pixel_values`. By default they are seeded token ids that a small model learns
            quickly, with padding and labels of -100.
        steps: How many optimizer steps to take.
        learning_rate: That of the default optimizer. It has no effect if you give `optimizer`.
        optimizer: A function that makes an optimizer from a list of parameters. The default is AdamW.
        tokenizer: Makes the default batches real text, and encodes batches that are text.
        skip: Patterns for the modules and weights to leave out of the first step, as for `check_model`. They
            still take part in training, so a fault there still shows in the losses and the logits.
        call: `function(model, input_ids, ...)`, which is called in place of `actual`.
        call_expected: The same for `expected`.
        seed: Seeds the default batches, and dropout.
        limits: Limits on the final logits, as for `compare`. Its `noise_factor` also applies to the first
            step and to the losses.
        **named_limits: Limits by name, such as `noise_factor=5`.

    Returns:
        The comparison of the final logits, with the gates `error_ratio`, `gradient_gap` and `loss_gap`
        added. Its `module` names the faulty module, if the first step showed one.

    Raises:
        InputError: There are too few batches, or a model cannot be trained on them.

    Examples:
        >>> import copy
        >>> reference = nn.Sequential(nn.Embedding(50, 16), nn.GELU(), nn.Linear(16, 50))
        >>> port = copy.deepcopy(reference)
        >>> hook = port[1].register_forward_hook(lambda module, args, output: output.detach())
        >>> check_convergence(port, reference, steps=4).passed
        False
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
        # AdamW's usual epsilon rounds to 0 in float16.
        epsilon = 1e-4 if ours.facts.dtype == torch.float16 else 1e-8
        make_optimizer = optimizer or partial(torch.optim.AdamW, lr=learning_rate, eps=epsilon)
        training = Training(
            data[:-1], data[-1] if models.has_decoder else _without_labels(data[-1]), make_optimizer
        )
        judge = partial(_compared, data[-1], given, tokenizer, [*first.gates, *gradients])
        comparison = _trained(models, ours, training, seed, judge, first.passed)
        comparison = replace(comparison, meaning=f"the models train alike for {counted(steps, 'step')}")
        return _explained(comparison, first, next(trained_on_one_side(models), None))


def assert_converges_alike(actual: nn.Module, expected: nn.Module, **options: Any) -> None:
    """Run `check_convergence`, and raise with its report unless it passes.

    Args:
        actual: The model under test.
        expected: The reference, with the same weights.
        **options: Any other arguments of `check_convergence`.

    Raises:
        AssertionError: The check failed, or is incomplete.

    Examples:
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
        raise InputError("no batches can be made up for this kind of model; give batches= with labels")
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
    """A model with a fused loss returns no logits when it is given labels."""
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
    models: ModelPair, actual: ModuleRunner, training: Training, seed: int, judge: Judge, may_pass: bool
) -> Comparison:
    reference = models.reference
    assert reference is not None
    precision = reference.precision
    # Under autocast the weights stay as they are stored, and only the products are rounded.
    dtype = (
        reference.baseline_dtype(precision) if precision.dtype == reference.stored_dtype else reference.dtype
    )
    stock = partial(training.run, models.expected, reference.casts(dtype))
    ours, theirs, comparisons = training.run(actual, {}, seed), stock(seed), []
    loss_floor = precision.least_floor
    for turn in range(1, _MOST_BASELINES + 1 if may_pass else 2):
        baseline = stock(seed + turn * theirs.is_random, Perturbation(precision.dtype, turn))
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
    ours: TrainedRun,
    theirs: TrainedRun,
    baseline: TrainedRun,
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
    stream = ComparisonStream(
        limits=limits, skip="baseline"
    )  # this baseline is trusted, even if it equals actual
    stream.add(sides[0], sides[1], baseline=sides[2], **options)
    gap, factor = _loss_gap(ours, theirs), limits.get("noise_factor", NOISE_FACTOR)
    floor = against_floor(np.array([gap]), np.array([loss_floor]), factor, least=loss_floor).bulk_floor
    return stream.finish(shape, extra_gates=[Gate("loss_gap", gap, factor * floor), *gates], **text)


def _explained(comparison: Comparison, first: ModelResult, frozen: str | None) -> Comparison:
    """`frozen` is a weight that only one side trains."""
    comparison = replace(
        comparison,
        gaps=[*first.gaps, *comparison.gaps],
        resolution=[*first.resolution, *comparison.resolution],
    )
    if first.failures:
        # check_model's advice to skip its training probe makes no sense in a test of training.
        advice = [hint for hint in first.hints if "skip='training'" not in hint]
        hints = [f"{first.finding}.", *first.details, *advice]
        return replace(comparison, module=first.module, causes=list(first.causes), hints=hints)
    if frozen is not None:
        hints = [f"Only one side trains {printable(frozen)}: their requires_grad differs."]
        return replace(comparison, module=owner_of(frozen), causes=[], hints=hints)
    if not comparison.failures:
        return comparison
    # The weights have parted, so a cause that fits the logits says nothing.
    causes = [cause for cause in comparison.causes if cause.kind == "non_finite"]
    is_unstable = any(gate.name == "baseline_mean_kl" for gate in comparison.failures)
    return replace(comparison, causes=causes, hints=[_UNSTABLE if is_unstable else _LATER_FAULT])


def _loss_gap(run: TrainedRun, expected: TrainedRun) -> float:
    gap = float((run.losses - expected.losses).abs().mean() / expected.losses.abs().mean())
    return math.nan if math.isinf(gap) else gap
