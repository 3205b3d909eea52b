"""The values are right but the columns are not: live padding, or shards joined in the wrong order."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from logitcheck.formats.fingerprint import range_edges
from logitcheck.logits.bound import top_token_kl
from logitcheck.logits.diagnosis.evidence import MOST_LEFT, Evidence, Finding
from logitcheck.report.text import number

_SHARD_COUNTS = (2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64)
_COLUMNS_A_SHARD = 32
_CHANCE_MATCHES = 3
_LOWEST_LOGPROB = -100.0

_Orders = Iterator[tuple[str, dict[str, Any], Tensor]]


def padding(evidence: Evidence) -> Finding | None:
    """The sides agree up to some column, and differ on the columns after it."""
    sample, vocab_size = evidence.sample, evidence.vocab_size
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
    if (before := _visible_kl(evidence)) is None:
        return None
    after = evidence.sample_kl(sample.expected[:, :cut], sample.actual[:, :cut])
    start = int(_sample_edges(evidence)[cut])
    if evidence.setting.is_lower_bound:
        where, option = f"the last ids (somewhere from {start} on)", "vocab_size"
    else:
        where, option = f"ids {start} to {vocab_size - 1}", f"vocab_size={start}"
    claim = f"actual puts {number(actual_mass)} of its mass on {where}, and expected {number(expected_mass)}"
    advice = f"If those are padding, give {option}."
    facts: dict[str, Any] = {"first_id": start, "actual_mass": actual_mass, "expected_mass": expected_mass}
    return evidence.finding("padding", claim, before, after, advice=advice, **facts)


def shard_order(evidence: Evidence) -> Finding | None:
    """Actual holds expected's columns in another order."""
    for claim, facts, source in _column_orders(evidence) if evidence.vocab_size else ():
        found = _on_sample(evidence, claim, source)
        if not found and evidence.setting.is_lower_bound:
            found = _on_top_tokens(evidence, claim, source)
        if found:
            found.cause.evidence.update(facts)
            return found
    return None


def _on_sample(evidence: Evidence, claim: str, source: Tensor) -> Finding | None:
    sample, edges = evidence.sample, _sample_edges(evidence)
    middles = (edges[:-1] + edges[1:]) // 2
    columns = torch.bucketize(source[middles], edges, right=True) - 1
    cuts_through_ranges = len(columns.unique()) < len(columns)
    if cuts_through_ranges or (before := _visible_kl(evidence)) is None:
        return None
    after = evidence.sample_kl(sample.expected, sample.actual[:, columns])
    return evidence.finding("shard_order", claim, before, after)


def _on_top_tokens(evidence: Evidence, claim: str, source: Tensor) -> Finding | None:
    rows = evidence.rows[evidence.some_rows]
    expected, actual = rows.expected, rows.actual
    before, after = (
        float(top_token_kl(ids, expected.top_logprobs, actual.top_ids, actual.top_logprobs).mean())
        for ids in (expected.top_ids, source[expected.top_ids.long()])
    )
    if before < MOST_LEFT * float(rows.errors.kl.mean()):  # the error is elsewhere
        return None
    return evidence.finding("shard_order", claim, before, after, on_top_tokens=True)


def _sample_edges(evidence: Evidence) -> Tensor:
    """The ids at which the sample's columns begin: every id, or a fingerprint's ranges."""
    vocab_size, width = evidence.vocab_size, evidence.sample.expected.shape[-1]
    return torch.arange(width + 1) if width == vocab_size else torch.tensor(range_edges(vocab_size, width))


def _visible_kl(evidence: Evidence) -> float | None:
    """The mean KL between the sample's columns, unless they are ranges that hide most of the error."""
    visible = evidence.sample_kl(evidence.sample.expected, evidence.sample.actual)
    return None if visible < evidence.sample_mean(evidence.sample.kl) / 2 else visible


def _column_orders(evidence: Evidence) -> _Orders:
    """Plausible orders, each with the column of actual that holds each of expected's."""
    yield from _block_orders(evidence)
    vocab_size, rows = evidence.vocab_size, evidence.rows[evidence.some_rows]
    ids = torch.arange(vocab_size)
    top_k = min(side.top_ids.shape[-1] for side in (rows.expected, rows.actual))
    expected, actual = (side.top_ids[:, :top_k].flatten().long() for side in (rows.expected, rows.actual))

    def moves_top_tokens(source: Tensor) -> bool:
        by_chance = max(len(actual) // 2, int((expected == actual).sum()), _CHANCE_MATCHES)
        return int((source[expected] == actual).sum()) > by_chance

    offset = int(((actual - expected) % vocab_size).mode().values)
    if moves_top_tokens(rotated := (ids + offset) % vocab_size):
        claim = f"actual has expected's columns rotated by {offset}, as when two uneven shards swap"
        yield claim, {"rotation": offset}, rotated
    for shards in _shard_counts(vocab_size):
        if vocab_size % shards == 0 and moves_top_tokens(mixed := ids.reshape(-1, shards).T.flatten()):
            claim = f"actual has {shards} shards interleaved column by column, not laid end to end"
            yield claim, {"shards": shards}, mixed


def _block_orders(evidence: Evidence) -> _Orders:
    """For each number of equal shards, match them by a few of their columns."""
    sample, vocab_size = evidence.sample, evidence.vocab_size
    edges = _sample_edges(evidence)
    expected, actual = (
        rows.log_softmax(-1).clamp(min=_LOWEST_LOGPROB) for rows in (sample.expected, sample.actual)
    )
    for shards in _shard_counts(vocab_size):
        width = -(-vocab_size // shards)
        blocks = vocab_size // width  # a narrower last shard stays where it is
        offsets = torch.arange(_COLUMNS_A_SHARD) * (width - 1) // (_COLUMNS_A_SHARD - 1)
        columns = torch.bucketize(torch.arange(blocks)[:, None] * width + offsets, edges, right=True) - 1
        wanted, found = (rows[:, columns].transpose(0, 1).flatten(1) for rows in (expected, actual))
        cost = torch.cdist(wanted, found, p=1)
        # Equal blocks, such as masked ones, stay in place.
        cost += 1e-6 * (1 - torch.eye(blocks, dtype=cost.dtype))
        best, holder = cost.min(-1)
        if len(holder.unique()) == blocks and best.sum() < cost.trace() / 2:
            source = torch.arange(vocab_size)
            source[: blocks * width] = (holder[:, None] * width + torch.arange(width)).flatten()
            order = holder.argsort().tolist() + list(range(blocks, -(-vocab_size // width)))
            claim = f"actual has expected's {len(order)} shards of {width} columns in the order {order}"
            yield claim, {"shards": len(order), "width": width, "order": order}, source


def _shard_counts(vocab_size: int) -> list[int]:
    return [count for count in _SHARD_COUNTS if count <= vocab_size // 2]
