"""What each side should have given, and how its logprobs stand to that."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from logitcheck.checks.rollout.batch import Batch
from logitcheck.checks.rollout.findings import SideFindings, examine
from logitcheck.checks.rollout.prediction import Prediction
from logitcheck.checks.rollout.sampler import LogitRows
from logitcheck.checks.rollout.scoring import padded
from logitcheck.checks.rollout.stale import with_weights
from logitcheck.checks.rollout.trial import TITLES, Bench, Witness
from logitcheck.logits.monitor import MismatchMonitor
from logitcheck.logits.monitor.causes import WRONG_VALUES
from logitcheck.logits.monitor.totals import SENTINEL
from logitcheck.report.text import counted
from logitcheck.verdict.gate import Cause, Gate


def examine_sides(
    bench: Bench,
    rows: LogitRows,
    monitor: MismatchMonitor,
    changed: Mapping[str, Tensor],
    is_stale: bool,
    tokenizer: Any,
) -> Iterator[SideFindings]:
    sample = bench.sample
    logprobs = dict(sample.logprobs)
    if (
        "trainer" not in logprobs
        and any(one.is_padded for one in sample.rollouts)
        and bench.scorer.runner.takes("attention_mask")
    ):
        questions = [padded(sample.batch, one) for one in sample.rollouts]
        logprobs["trainer"] = bench.predict(
            bench.scorer.score(questions, bench.listed, dtype=None), sample.tokens
        ).logprob
    wrong_values = _wrong_values(sample.batch, monitor)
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


def _wrong_values(batch: Batch, monitor: MismatchMonitor) -> list[Cause]:
    """Of the whole batch."""
    causes = []
    for role, values in batch.logprobs.items():
        is_dropped = (values == -torch.inf) & (role == "trainer")
        if count := int(((~values.isfinite() | (values <= SENTINEL)) & ~is_dropped).sum()):
            message = (
                f"the {TITLES[role]} gives NaN, an infinity or a sentinel such as -9999 for "
                f"{counted(count, 'sampled token')}."
            )
            causes.append(Cause("non_finite", message, {"side": role, "tokens": count}))
    return causes + [
        one
        for one in monitor.result().causes
        if one.kind in WRONG_VALUES and one.evidence["side"] in batch.logprobs
    ]
