"""What each side should have given, and how its logprobs stand to that."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from logitcheck.checks.rollout.batch import RolloutBatch
from logitcheck.checks.rollout.clean_pass import CleanPass
from logitcheck.checks.rollout.findings import SideFindings, examine
from logitcheck.checks.rollout.hypotheses import TITLES, SideErrors
from logitcheck.checks.rollout.prediction import Prediction
from logitcheck.checks.rollout.scoring import padded
from logitcheck.checks.rollout.stale import with_weights
from logitcheck.logits.monitor import MismatchMonitor
from logitcheck.logits.monitor.causes import WRONG_VALUES
from logitcheck.logits.monitor.totals import SENTINEL
from logitcheck.report.text import counted
from logitcheck.verdict.gate import Cause, Gate


def examine_sides(
    clean: CleanPass,
    monitor: MismatchMonitor,
    changed: Mapping[str, Tensor],
    is_stale: bool,
    tokenizer: Any,
) -> Iterator[SideFindings]:
    sample = clean.sample
    logprobs = dict(sample.logprobs)
    is_padded = any(one.is_padded for one in sample.rollouts)
    if "trainer" not in logprobs and is_padded and clean.scorer.runner.takes("attention_mask"):
        # The model on the padded rows stands in for the trainer.
        queries = [padded(sample.batch, one) for one in sample.rollouts]
        scores = clean.scorer.score(queries, clean.listed, dtype=None)
        logprobs["trainer"] = clean.predict(scores, sample.tokens).logprob
    wrong_values = _wrong_values(sample.batch, monitor)
    for role, own in logprobs.items():
        expected = _old_then_new(clean, own, changed) if is_stale and role == "rollout" else clean.prediction
        side = SideErrors(clean, role, own, expected)
        # A sampler that keeps one token rightly gives it 0.
        is_greedy = bool((own == 0).any()) and (clean.scores.rank[own == 0] == 1).double().mean() > 0.9
        if causes := [
            one
            for one in wrong_values
            if one.evidence["side"] == role and not (one.kind == "fill" and is_greedy)
        ]:
            yield SideFindings(side, role, [Gate(f"{role}_error", math.inf, clean.floors.factor)], causes)
        elif expected is not clean.prediction:
            gate = Gate(f"{role}_error", side.measured.ratio, clean.floors.factor)
            yield SideFindings(
                side, role, [gate], hints=["To find the cause, give a model that has the rollouts' weights."]
            )
        else:
            yield examine(side, changed, tokenizer)


def _old_then_new(clean: CleanPass, logprobs: Tensor, changed: Mapping[str, Tensor]) -> Prediction:
    """For each sequence, the earlier weights up to some token and today's from there on."""
    old, new = with_weights(clean, changed, range(len(clean.sample.rollouts))), clean.prediction
    losses = old.errors(logprobs).abs().clamp(max=10) - new.errors(logprobs).abs().clamp(max=10)
    parts = (losses[clean.sample.sequences == at] for at in range(len(clean.sample.rollouts)))
    is_old = torch.cat(
        [torch.arange(len(one)) < torch.cat([one.new_zeros(1), one.cumsum(0)]).argmin() for one in parts]
    )
    return old.where(is_old, new)


def _wrong_values(batch: RolloutBatch, monitor: MismatchMonitor) -> list[Cause]:
    """Values that are no logprobs, anywhere in the batch."""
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
