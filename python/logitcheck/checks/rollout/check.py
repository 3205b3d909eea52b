"""`check_rollout`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from logitcheck.checks.rollout.batch import Batch, Role, Sample, chosen_rows, read_batch, spread, with_experts
from logitcheck.checks.rollout.drawing import how_drawn
from logitcheck.checks.rollout.findings import SideFindings, examine
from logitcheck.checks.rollout.floors import Floors
from logitcheck.checks.rollout.prediction import NO_FILTER, Prediction
from logitcheck.checks.rollout.result import RolloutResult
from logitcheck.checks.rollout.sampler import LogitRows, RowKeeper, head_advice
from logitcheck.checks.rollout.scoring import LISTED, Scorer, alone, padded
from logitcheck.checks.rollout.stale import changed_weights, with_weights
from logitcheck.checks.rollout.trial import TITLES, Bench, Witness
from logitcheck.checks.weights.sides import Weights
from logitcheck.errors import InputError, as_input_error
from logitcheck.logits.monitor import MismatchMonitor
from logitcheck.logits.monitor.causes import WRONG_VALUES
from logitcheck.ops.filters import make_filter
from logitcheck.replay.precision import parsed_dtype
from logitcheck.report.text import counted, number, some_of
from logitcheck.traces.facts import name_of
from logitcheck.verdict.gate import Cause, Gate
from logitcheck.verdict.limits import USELESS_FLOOR
from logitcheck.verdict.noise import NOISE_FACTOR
from logitcheck.verdict.skip import Skip, checked_skip

_SCREENED = 4  # times as many sequences as are kept, where the trainer's logprobs are not given
_SENTINEL = -9000.0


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
    is_drawn = "sampling" not in checked_skip(skip, ["sampling"]) and temperature > 0 and not stale
    scorer = Scorer(model, call, temperature or 1.0)
    vocabulary = (scorer.runner.facts.table or [1 << 62])[0]
    with as_input_error():
        declared = make_filter(top_k, top_p, min_p, filter_order, vocabulary) or NO_FILTER
    given: dict[Role, Any] = {"rollout": rollout_logprobs}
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
        sample, keeper = (sample := _sample(batch, scorer, sequences)), RowKeeper(sample)
        scores = scorer.score(
            [alone(one) for one in sample.rollouts], max(LISTED, 2 * declared.top_k), keep=keeper
        )
        if scores.logprob.isnan().any():
            raise InputError("model gives NaN in a clean pass, so neither side can be judged")
        bench = Bench(scorer, sample, scores, declared, Floors(scorer, sample, scores, dtype, noise_factor))
        warnings = ["previous equals the model's weights. A state_dict() shares them: clone it."] * (
            previous is not None and not changed
        )
        rows = keeper.rows()
        result = _judged(bench, list(_sides(bench, rows, changed, stale, tokenizer)), is_drawn, warnings)
        return (
            result if result.failures else replace(result, hints=[*result.hints, *head_advice(bench, rows)])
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


def _sample(batch: Batch, scorer: Scorer, count: int) -> Sample:
    rows, gaps = batch.rows, batch.gaps()
    if "trainer" not in batch.logprobs and len(rows) > count:
        means = (batch.logprobs["rollout"].sum(1) / batch.is_sampled.sum(1))[rows].argsort().tolist()
        rows = sorted({*spread(rows, _SCREENED * count - 2), rows[means[0]], rows[means[-1]]})
        screened = Sample(batch, batch.rollouts(rows))
        scores = scorer.score([alone(one) for one in screened.rollouts], 1, dtype=None)
        found = (scores.logprob - screened.logprobs["rollout"]).abs().nan_to_num(1e9, 1e9)
        for at, one in enumerate(screened.rollouts):
            gaps[one.row, one.columns[one.places]] = found[screened.owners == at]
    return Sample(batch, batch.rollouts(chosen_rows(rows, gaps, count)))


def _sides(
    bench: Bench, rows: LogitRows, changed: Mapping[str, Tensor], is_stale: bool, tokenizer: Any
) -> Iterator[SideFindings]:
    sample = bench.sample
    logprobs = dict(sample.logprobs)
    if (
        "trainer" not in logprobs
        and any(one.columns[-1] >= len(one.ids) for one in sample.rollouts)
        and bench.scorer.runner.takes("attention_mask")
    ):
        questions = [padded(sample.batch, one) for one in sample.rollouts]
        logprobs["trainer"] = bench.predict(
            bench.scorer.score(questions, bench.listed, dtype=None), sample.tokens
        ).logprob
    wrong_values = _wrong_values(sample.batch)
    for role, own in logprobs.items():
        expected = _either(bench, own, changed) if is_stale and role == "rollout" else bench.clean
        witness = Witness(bench, role, own, expected)
        # A sampler that keeps one token rightly gives it 0.
        is_greedy = bool((own == 0).any()) and (bench.scores.rank[own == 0] == 1).double().mean() > 0.9
        if causes := [
            one
            for one in wrong_values
            if one.evidence["side"] == role and not (one.kind == "fill" and is_greedy)
        ]:
            yield SideFindings(witness, role, [Gate(f"{role}_error", math.inf, bench.floors.factor)], causes)
        elif expected is not bench.clean:
            gate = Gate(f"{role}_error", witness.verdict.ratio, bench.floors.factor)
            yield SideFindings(
                witness, role, [gate], hints=["For a cause, check a model that has the rollouts' weights."]
            )
        else:
            yield examine(witness, rows, changed, tokenizer)


def _either(bench: Bench, logprobs: Tensor, changed: Mapping[str, Tensor]) -> Prediction:
    """For each sequence, the earlier weights up to some token and today's from there on."""
    old, new = with_weights(bench, changed, range(len(bench.sample.rollouts))), bench.clean
    losses = old.errors(logprobs).abs().clamp(max=10) - new.errors(logprobs).abs().clamp(max=10)
    parts = (losses[bench.sample.owners == at] for at in range(len(bench.sample.rollouts)))
    is_old = torch.cat(
        [torch.arange(len(one)) < torch.cat([one.new_zeros(1), one.cumsum(0)]).argmin() for one in parts]
    )
    return old.where(is_old, new)


def _wrong_values(batch: Batch) -> list[Cause]:
    """Of the whole batch."""
    causes = []
    for role, values in batch.logprobs.items():
        is_dropped = (values == -torch.inf) & (role == "trainer")
        if count := int(((~values.isfinite() | (values <= _SENTINEL)) & ~is_dropped).sum()):
            message = (
                f"the {TITLES[role]} gives NaN, an infinity or a sentinel such as -9999 for "
                f"{counted(count, 'sampled token')}."
            )
            causes.append(Cause("non_finite", message, {"side": role, "tokens": count}))
    return causes + [
        one
        for one in _monitor(batch).result().causes
        if one.kind in WRONG_VALUES and one.evidence["side"] in batch.logprobs
    ]


def _monitor(batch: Batch) -> MismatchMonitor:
    monitor, rollout = MismatchMonitor(), batch.logprobs["rollout"]
    monitor.update(batch.logprobs.get("trainer", rollout), rollout, batch.is_sampled)
    return monitor


def _judged(bench: Bench, sides: list[SideFindings], is_drawn: bool, warnings: list[str]) -> RolloutResult:
    sample, wrong = bench.sample, [one for one in sides if one.is_wrong]
    gates = [gate for one in sides for gate in one.gates]
    causes = list(dict.fromkeys(cause for one in wrong for cause in one.causes))
    hints = list(dict.fromkeys(hint for one in wrong for hint in one.hints))
    at_fault, gaps, resolution = {one.at_fault for one in wrong}, list[str](), list(_resolution(bench, sides))
    if (
        len(wrong) == 2
        and not any(one.kind in WRONG_VALUES for one in causes)
        and _agree(bench, *(one.witness for one in wrong))
    ):
        gates, at_fault, hints = [gate for gate in gates if gate.passed], set(), []
        causes = [one for one in causes if one.kind != "input_padding"]  # it is the mask that was not given
        gaps.append(
            "The sides agree with each other, but not with a clean pass, so the floor says nothing of them. "
            "Give the sampler's settings and the attention mask, and the model as it was when it scored them."
        )
    if not wrong and is_drawn and bench.declared == NO_FILTER:
        drawing = how_drawn(bench)
        gates, causes, hints = gates + drawing.gates, drawing.causes, drawing.hints
        resolution += drawing.resolution
        at_fault = {"rollout"} if any(not gate.passed for gate in drawing.gates) else set()
    floor = max((one.witness.verdict.floor for one in sides), key=lambda one: one.typical)
    if (floor.typical * bench.clean.noise).square().mean() / 2 > USELESS_FLOOR:
        gaps.append(
            f"Rounding to {name_of(floor.dtype)} moves this model's logprobs so far that it would excuse "
            "almost anything. Run both sides in a finer dtype."
        )
    worst = list(
        dict.fromkeys(sample.rollouts[owner].row for one in wrong for owner in one.witness.wrong_owners)
    )
    if at_fault and 0 < len(worst) < len(sample.rollouts):
        hints.append(
            f"Of the {len(sample.rollouts)} rows that were scored again, these are wrong: "
            f"{some_of(list(map(str, worst)), 8)}."
        )
    return RolloutResult(
        side=at_fault.pop() if len(at_fault) == 1 else None,
        rows=[one.row for one in sample.rollouts],
        worst=worst,
        tokens=len(sample.tokens),
        metrics=_monitor(sample.batch).compute() if "trainer" in sample.logprobs else {},
        gates=gates,
        causes=causes,
        hints=hints,
        gaps=gaps,
        resolution=resolution,
        warnings=warnings,
    )


def _agree(bench: Bench, one: Witness, other: Witness) -> bool:
    """Whether two wrong sides are far nearer to each other than to the clean pass, and as near as noise."""
    apart = ((one.logprobs - other.logprobs) / bench.clean.noise).nan_to_num(0, 0, 0)
    is_near = bench.floors.ratio(apart / 2, bench.sample.tokens, bench.floors.coarse) <= bench.floors.factor
    return is_near and bool(
        apart.abs().mean() < 0.5 * min(own.errors.abs().clamp(max=10).mean() for own in (one, other))
    )


def _resolution(bench: Bench, sides: list[SideFindings]) -> Iterator[str]:
    sample, floors = bench.sample, bench.floors
    floor = max((one.witness.verdict.floor for one in sides), key=lambda one: one.typical)
    size = floor.typical * float(bench.clean.noise.square().mean().sqrt())
    yield (
        f"Rounding to {name_of(floor.dtype)} moves a logprob by about {number(size)}, and a fault shows "
        f"from {floors.factor:g} times that."
    )
    if floor.dtype != floors.own.dtype:
        yield (
            "The model is in float32, and a side was taken to compute in 16 bits. If none does, give "
            "precision='float32'."
        )
    if floor.rerouting:
        yield (
            f"Rounding may send a token to another expert, so up to {floor.rerouting.share:.0%} of the "
            "tokens may "
            "be further off."
        )
    if "trainer" not in sample.logprobs:
        yield (
            "The trainer's own logprobs were not given, so its dropout, packing and loss code were not seen."
        )
    if len(sample.tokens) < (total := int(sample.batch.is_sampled.sum())):
        chosen = (
            "The sides' largest gaps are among them"
            if "trainer" in sample.logprobs
            else "With trainer_logprobs, the worst are picked from all"
        )
        yield f"{len(sample.tokens):,} of {total:,} tokens were scored again. {chosen}."
