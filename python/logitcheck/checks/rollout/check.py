"""`check_rollout`: do a trainer and its rollout engine agree?"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from logitcheck.checks.rollout.batch import (
    RolloutBatch,
    RolloutSample,
    SideName,
    chosen_rows,
    read_batch,
    spread,
    with_experts,
)
from logitcheck.checks.rollout.clean_pass import run_clean_pass
from logitcheck.checks.rollout.prediction import NO_FILTER
from logitcheck.checks.rollout.result import RolloutResult
from logitcheck.checks.rollout.scoring import Scorer, alone
from logitcheck.checks.rollout.sides import examine_sides
from logitcheck.checks.rollout.stale import changed_weights
from logitcheck.checks.rollout.verdict import judged
from logitcheck.checks.weights.sides import Weights
from logitcheck.errors import InputError, as_input_error
from logitcheck.logits.inputs import cpu_by_default
from logitcheck.logits.monitor import MismatchMonitor
from logitcheck.ops.filters import make_filter
from logitcheck.replay.precision import parsed_dtype
from logitcheck.verdict.noise import NOISE_FACTOR
from logitcheck.verdict.skip import Skip, checked_skip

_SCREENED = 4  # without the trainer's logprobs, the sample is picked from so many times its size
_SHARED_PREVIOUS = "previous equals the model's weights. A state_dict() shares them: clone it."


def check_rollout(
    model: torch.nn.Module,
    input_ids: Any,
    rollout_logprobs: Any,
    mask: Any,
    *,
    trainer_logprobs: Any = None,
    attention_mask: Any = None,
    temperature: float = 1.0,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    filter_order: str = "transformers",
    previous: Weights | None = None,
    stale: bool = False,
    experts: Any = None,
    tokenizer: Any = None,
    precision: torch.dtype | str | None = None,
    sequences: int = 16,
    noise_factor: float = NOISE_FACTOR,
    call: Callable[..., Any] | None = None,
    skip: Skip = None,
) -> RolloutResult:
    """Tell whether a trainer and its rollout engine differ by rounding alone, or which is wrong and why.

    A few sequences are scored a third time in a clean pass: one at a time, unpadded and in float32. The side
    that is further from that than rounding explains is wrong.

    Args:
        model: The trainer's model, whole and with the weights that `trainer_logprobs` came from. It is left
            as it was.
        input_ids: The prompts and their completions, `[batch, length]`. The other tensors have this shape.
        rollout_logprobs: The engine's logprobs. Entry j is the logprob of token j.
        mask: True or 1 for the sampled tokens.
        trainer_logprobs: The trainer's logprobs. Without them, faults in the trainer's own code are not seen.
        attention_mask: False or 0 for padding.
        temperature: The sampler's temperature, which both sides' logprobs must include. 0 stands for greedy
            decoding, with the model's plain logprobs.
        top_p: The sampler's top-p, which both sides' logprobs must include.
        top_k: The sampler's top-k, likewise.
        min_p: The sampler's min-p, likewise.
        filter_order: The order in which those filters are applied, as in `Logits`.
        previous: Earlier weights under the model's names, as a module, a state dict or a checkpoint. With
            them, the check can tell that the engine's weights are stale, and in which modules.
        stale: Whether the rollouts may come from `previous` on purpose.
        experts: The experts that the engine chose, `[batch, length, layers, k]`. With them, the check can
            tell that the engine routes tokens differently.
        tokenizer: With it, the check can prove that a completion was decoded and encoded again.
        precision: The coarser of the two sides' dtypes. By default it is the model's. Beside a float32
            model, a side may then compute in 16 bits, unless its errors show that it does not.
        sequences: How many sequences to score again.
        noise_factor: How many times the noise floor an error may be.
        call: For a model with another signature, a function `call(model, input_ids, ...)` that runs it.
        skip: "sampling" leaves out the test that the tokens were drawn from the engine's logprobs.

    Returns:
        The verdict, with the side that is wrong and the causes that were proven.

    Raises:
        InputError: If the tensors do not fit each other or the model, or if the model is sharded.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50))
        >>> ids, mask = torch.randint(50, (4, 32)), (torch.arange(32) >= 8).expand(4, 32)
        >>> logprobs = lc.logprobs(lc.Logits(model(ids).roll(1, 1), temperature=0.7), ids)
        >>> result = lc.check_rollout(model, ids, logprobs, mask)
        >>> result.side, result.causes[0].message
        ('rollout', 'the rollout engine gives logprobs at temperature 0.7, and not 1.')
    """
    if not (0 <= temperature < math.inf and 1 <= noise_factor < math.inf and sequences >= 1):
        raise InputError("temperature must be 0 or more, and noise_factor and sequences 1 or more")
    if stale and previous is None:
        raise InputError("stale=True needs the weights that the rollouts came from, as previous=")
    tests_sampling = "sampling" not in checked_skip(skip, ["sampling"]) and temperature > 0 and not stale
    scorer = Scorer(model, call, temperature or 1.0)
    vocabulary = (scorer.runner.facts.table or [1 << 62])[0]
    with as_input_error():
        declared = make_filter(top_k, top_p, min_p, filter_order, vocabulary) or NO_FILTER
    given: dict[SideName, Any] = {"rollout": rollout_logprobs}
    if trainer_logprobs is not None:
        given["trainer"] = trainer_logprobs
    dtype = None if precision is None else parsed_dtype(precision)
    with ExitStack() as cleanup, torch.no_grad():
        cleanup.enter_context(cpu_by_default())
        batch = read_batch(input_ids, mask, attention_mask, given, vocabulary)
        batch = batch if experts is None else with_experts(batch, experts)
        changed = {} if previous is None else changed_weights(scorer, previous, cleanup)
        cleanup.enter_context(scorer.started())
        clean = run_clean_pass(scorer, _sample(batch, scorer, sequences), declared, dtype, noise_factor)
        monitor = _monitor(batch)
        sides = list(examine_sides(clean, monitor, changed, stale, tokenizer))
        metrics = monitor.compute() if "trainer" in given else {}
        warnings = [_SHARED_PREVIOUS] if previous is not None and not changed else []
        return judged(clean, sides, metrics, tests_sampling, warnings)


def assert_rollouts_close(
    model: torch.nn.Module, input_ids: Any, rollout_logprobs: Any, mask: Any, **options: Any
) -> None:
    """Raise an AssertionError with the report unless `check_rollout` passes.

    Args:
        model: The trainer's model.
        input_ids: The prompts and their completions, `[batch, length]`.
        rollout_logprobs: The engine's logprobs. Entry j is the logprob of token j.
        mask: True or 1 for the sampled tokens.
        **options: Those of `check_rollout`.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50))
        >>> ids, mask = torch.randint(50, (4, 32)), (torch.arange(32) >= 8).expand(4, 32)
        >>> logprobs = lc.logprobs(model(ids).roll(1, 1), ids)
        >>> lc.assert_rollouts_close(model, ids, logprobs, mask, skip="sampling")
    """
    __tracebackhide__ = True
    result = check_rollout(model, input_ids, rollout_logprobs, mask, **options)
    if not result.passed:
        raise AssertionError(str(result))


def _sample(batch: RolloutBatch, scorer: Scorer, count: int) -> RolloutSample:
    """Without the trainer's logprobs, a quick pass of the model shows which sequences are worst."""
    rows, gaps = batch.rows, batch.gaps()
    if "trainer" not in batch.logprobs and len(rows) > count:
        means = (batch.logprobs["rollout"].sum(1) / batch.is_sampled.sum(1))[rows].argsort().tolist()
        rows = sorted({*spread(rows, _SCREENED * count - 2), rows[means[0]], rows[means[-1]]})
        screened = RolloutSample(batch, batch.rollouts(rows))
        scores = scorer.score([alone(one) for one in screened.rollouts], 1, dtype=None)
        found = (scores.logprob - screened.logprobs["rollout"]).abs().nan_to_num(1e9, 1e9)
        for at, one in enumerate(screened.rollouts):
            gaps[one.row, one.columns[one.places]] = found[screened.sequences == at]
    return RolloutSample(batch, batch.rollouts(chosen_rows(rows, gaps, count)))


def _monitor(batch: RolloutBatch) -> MismatchMonitor:
    monitor, rollout = MismatchMonitor(), batch.logprobs["rollout"]
    monitor.update(batch.logprobs.get("trainer", rollout), rollout, batch.is_sampled)
    return monitor
