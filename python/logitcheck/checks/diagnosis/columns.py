"""The values are right but the columns are not: live padding, or shards joined in the wrong order."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from logitcheck.checks.bound import top_token_kl
from logitcheck.checks.diagnosis.evidence import MOST_LEFT, Evidence, Finding
from logitcheck.checks.wording import number
from logitcheck.formats.fingerprint import range_edges

_MOST_SHARDS = 64
_PROBES_A_SHARD = 64
_CHANCE_MATCHES = 3
_LOWEST_LOGPROB = -100.0


def padding(evidence: Evidence) -> Finding | None:
    """The sides agree up to some column, and differ on the columns after it."""
    sample, vocab_size = evidence.sample, evidence.setting.vocab_size
    width = sample.expected.shape[-1]
    half = (width + 1) // 2
    if half == width:
        return None
    change = sample.actual - sample.expected
    offset = change[:, :half].where(change[:, :half].isfinite(), math.nan).nanmedian(-1, keepdim=True).values
    gap = (change - offset).abs().nan_to_num(nan=0).median(0).values
    differs = gap[half:] > 5 * gap[:half].median() + 1e-3
    score = torch.where(differs, 1, -1).flip(0).cumsum(0)
    if score.max() <= 0:
        return None
    cut = width - 1 - int(score.argmax())

    expected_mass, actual_mass = (
        evidence.sample_mean(rows.double().softmax(-1)[:, cut:].sum(-1))
        for rows in (sample.expected, sample.actual)
    )
    less, more = sorted((expected_mass, actual_mass))
    if less > more / 100 and width - cut > width / 16:  # a wide block with mass on both sides is real tokens
        return None
    before = evidence.sample_kl(sample.expected, sample.actual)
    if before < evidence.sample_mean(sample.kl) / 2:  # the ranges of a fingerprint do not show this error
        return None
    after = evidence.sample_kl(sample.expected[:, :cut], sample.actual[:, :cut])
    start = vocab_size * cut // width
    if evidence.setting.is_lower_bound:
        where, option = f"the last ids (somewhere from {start} on)", "vocab_size"
    else:
        where, option = f"ids {start} to {vocab_size - 1}", f"vocab_size={start}"
    claim = f"actual puts {number(actual_mass)} of its mass on {where}, and expected {number(expected_mass)}"
    return evidence.finding("padding", claim, before, after, advice=f"If those are padding, give {option}.")


def shard_order(evidence: Evidence) -> Finding | None:
    """Actual holds expected's columns in another order."""
    sample, rows = evidence.sample, evidence.rows[evidence.some_rows]
    for claim, source in _column_orders(evidence):
        if evidence.setting.is_lower_bound:
            expected, actual = rows.expected, rows.actual
            moved = source[expected.top_ids.long()]
            before, after = (
                float(top_token_kl(ids, expected.top_logprobs, actual.top_ids, actual.top_logprobs).mean())
                for ids in (expected.top_ids, moved)
            )
            if before < MOST_LEFT * float(rows.errors.kl.mean()):  # the top tokens did not move much
                continue
        else:
            before = evidence.sample_mean(sample.kl)
            after = evidence.sample_kl(sample.expected, sample.actual[:, source])
        found = evidence.finding(
            "shard_order", claim, before, after, on_top_tokens=evidence.setting.is_lower_bound
        )
        if found:
            return found
    return None


def _column_orders(evidence: Evidence) -> Iterator[tuple[str, Tensor]]:
    """Plausible orders, each with the column of actual that holds each of expected's."""
    yield from _block_orders(evidence)
    vocab_size, rows = evidence.setting.vocab_size, evidence.rows[evidence.some_rows]
    ids = torch.arange(vocab_size)
    expected, actual = (side.top_ids.flatten().long() for side in (rows.expected, rows.actual))

    def moves_top_tokens(source: Tensor) -> bool:
        by_chance = max(len(actual) // 2, int((expected == actual).sum()), _CHANCE_MATCHES)
        return int((source[expected] == actual).sum()) > by_chance

    offset = int(((actual - expected) % vocab_size).mode().values)
    if moves_top_tokens(rotated := (ids + offset) % vocab_size):
        yield f"actual has expected's columns rotated by {offset}, as when two uneven shards swap", rotated
    for shards in range(2, min(_MOST_SHARDS, vocab_size // 2) + 1):
        if vocab_size % shards == 0 and moves_top_tokens(mixed := ids.reshape(-1, shards).T.flatten()):
            yield f"actual has {shards} shards interleaved column by column, not laid end to end", mixed


def _block_orders(evidence: Evidence) -> Iterator[tuple[str, Tensor]]:
    """For each number of equal shards, match them by a few of their columns."""
    sample, vocab_size = evidence.sample, evidence.setting.vocab_size
    edges = torch.tensor(range_edges(vocab_size, sample.expected.shape[-1]))
    expected, actual = (
        rows.log_softmax(-1).clamp(min=_LOWEST_LOGPROB) for rows in (sample.expected, sample.actual)
    )
    for shards in range(2, min(_MOST_SHARDS, vocab_size // 2) + 1):
        width = -(-vocab_size // shards)
        blocks = vocab_size // width  # a narrower last shard stays where it is
        probes = torch.arange(blocks)[:, None] * width + torch.linspace(0, width - 1, _PROBES_A_SHARD).long()
        columns = torch.bucketize(probes, edges, right=True) - 1
        cost = torch.cdist(*(rows[:, columns].transpose(0, 1).flatten(1) for rows in (expected, actual)), p=1)
        cost += 1e-6 * (1 - torch.eye(blocks))  # equal blocks, such as masked ones, stay in place
        best, holder = cost.min(-1)
        if len(holder.unique()) == blocks and best.sum() < cost.trace() / 2:
            source = torch.arange(vocab_size)
            source[: blocks * width] = (holder[:, None] * width + torch.arange(width)).flatten()
            order = holder.argsort().tolist() + list(range(blocks, -(-vocab_size // width)))
            yield f"actual has expected's {len(order)} shards of {width} columns in the order {order}", source
