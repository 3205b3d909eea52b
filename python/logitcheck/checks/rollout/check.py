"""`check_rollout`."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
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
from logitcheck.checks.rollout.floors import LogprobFloors
from logitcheck.checks.rollout.hypotheses import CleanPass
from logitcheck.checks.rollout.prediction import NO_FILTER
from logitcheck.checks.rollout.result import RolloutResult
from logitcheck.checks.rollout.sampler import RowCollector, head_advice
from logitcheck.checks.rollout.scoring import LISTED, Scorer, alone
from logitcheck.checks.rollout.sides import examine_sides
from logitcheck.checks.rollout.stale import changed_weights
from logitcheck.checks.rollout.verdict import judged
from logitcheck.checks.weights.sides import Weights
from logitcheck.errors import InputError, as_input_error
from logitcheck.logits.monitor import MismatchMonitor
from logitcheck.ops.filters import make_filter
from logitcheck.replay.precision import parsed_dtype
from logitcheck.verdict.noise import NOISE_FACTOR
from logitcheck.verdict.skip import Skip, checked_skip

_SCREENED = 4  # times as many sequences as are kept, where the trainer's logprobs are not given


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

    A few sequences are scored a third time: alone, unpadded and in float32. See docs/rollouts.md.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50))
    >>> ids, mask = torch.randint(50, (4, 32)), (torch.arange(32) >= 8).expand(4, 32)
    >>> logprobs = lc.logprobs(lc.Logits(model(ids).roll(1, 1), temperature=0.7), ids)
    >>> result = lc.check_rollout(model, ids, logprobs, mask)
    >>> result.side, result.causes[0].message
    ('rollout', 'the rollout engine gives logprobs at temperature 0.7, and not 1.')

    Args:
        model: the trainer's, with the weights that `trainer_logprobs` came from. It is left as it was.
        input_ids: prompts and completions, `[batch, length]` like the next four.
        rollout_logprobs: the engine's. Entry j is the logprob of token j.
        mask: True or 1 for the sampled tokens.
        trainer_logprobs: by default the model scores the padded rows, in eval mode.
        attention_mask: False or 0 for padding.
        temperature, top_p, top_k, min_p, filter_order: the sampler's, as in `Logits`. Both sides' logprobs
            must include them. A temperature of 0 is greedy decoding, with the model's plain logprobs.
        previous: earlier weights, as a module, a state dict or a checkpoint. They are tried as a cause.
        stale: the rollouts may come from `previous` on purpose.
        experts: those that the engine chose, `[batch, length, layers, k]`. They are tried as a cause.
        tokenizer: lets it prove that a completion's text was encoded again.
        precision: the coarser of the two sides' dtypes. By default it is the model's, and beside a float32
            model a side may be in 16 bits if its errors bear that out.
        sequences: how many to score again.
        noise_factor: how many times the floor an error may be.
        call: `call(model, input_ids, ...)` stands in for a model with another signature.
        skip: "sampling" leaves out the test that the tokens were drawn from the engine's logprobs.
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
    given |= {} if trainer_logprobs is None else {"trainer": trainer_logprobs}
    dtype = None if precision is None else parsed_dtype(precision)
    with ExitStack() as cleanup, torch.no_grad():
        cleanup.enter_context(
            torch.device("cpu") if torch.get_default_device().type != "cpu" else ExitStack()
        )
        batch = read_batch(input_ids, mask, attention_mask, given, vocabulary)
        batch = batch if experts is None else with_experts(batch, experts)
        changed = {} if previous is None else changed_weights(scorer, previous, cleanup)
        cleanup.enter_context(scorer.started())
        sample = _sample(batch, scorer, sequences)
        collector = RowCollector(sample)
        scores = scorer.score(
            [alone(one) for one in sample.rollouts], max(LISTED, 2 * declared.top_k), keep=collector
        )
        if scores.logprob.isnan().any():
            raise InputError("model gives NaN in a clean pass, so neither side can be judged")
        clean = CleanPass(
            scorer, sample, scores, declared, LogprobFloors(scorer, sample, scores, dtype, noise_factor)
        )
        warnings = ["previous equals the model's weights. A state_dict() shares them: clone it."] * (
            previous is not None and not changed
        )
        rows, monitor = collector.rows(), _monitor(batch)
        sides = list(examine_sides(clean, rows, monitor, changed, stale, tokenizer))
        result = judged(
            clean, sides, monitor.compute() if "trainer" in given else {}, tests_sampling, warnings
        )
        return (
            result if result.failures else replace(result, hints=[*result.hints, *head_advice(clean, rows)])
        )


def assert_rollouts_close(
    model: torch.nn.Module, input_ids: Any, rollout_logprobs: Any, mask: Any, **options: Any
) -> None:
    """Raise an AssertionError with the report unless `check_rollout` passes.

    >>> model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50))
    >>> ids, mask = torch.randint(50, (4, 32)), (torch.arange(32) >= 8).expand(4, 32)
    >>> lc.assert_rollouts_close(model, ids, lc.logprobs(model(ids).roll(1, 1), ids), mask, skip="sampling")
    """
    __tracebackhide__ = True
    result = check_rollout(model, input_ids, rollout_logprobs, mask, **options)
    if not result.passed:
        raise AssertionError(str(result))


def _sample(batch: RolloutBatch, scorer: Scorer, count: int) -> RolloutSample:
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
