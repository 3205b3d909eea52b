"""Holding each token and each channel to a limit."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitcheck.checks.dumps.tensors.floor import UNRELATED, Allowance, Floor
from logitcheck.checks.dumps.tensors.folding import Folding
from logitcheck.checks.dumps.tensors.measure import Measurement
from logitcheck.checks.dumps.tensors.slices import Slices
from logitcheck.report.text import counted
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.notes import Notes

# Multiples of the limit on rel_diff, for slices and for their cores.
_MEAN_HEADROOM, _WORST_HEADROOM = (2.0, 20.0), (50.0, 200.0)
_VIEWS = ("", ""), ("core_", "without offsets, masks and outliers, ")


class _Finding(NamedTuple):
    gate: Gate
    words: str
    breadth: float  # the share of the slices that it blames


def judge_slices(
    found: Measurement, limits: list[float], floor: Floor | None, baseline_name: str
) -> tuple[list[Gate], Notes]:
    """`limits` on `rel_diff`, which may be infinite, are what the slices and their cores get multiples of."""
    gates, notes, slices = [], Notes(), Slices(found)
    tokens, channels = slices.tokens, slices.channels()
    allowances = {}
    if limits[0] < math.inf:
        allowances[""] = _fixed(tokens, limits), _fixed(channels, limits)
    if floor:
        measured = floor.allowances(tokens, of_channels=False), floor.allowances(channels, of_channels=True)
        allowances[f", which the {baseline_name} sets"] = measured
    for source, (of_tokens, of_channels) in allowances.items():
        findings = [
            *_findings("token", of_tokens, found.folding),
            *_findings("channel", of_channels, found.folding),
        ]
        gates += [finding.gate for finding in findings]
        if failed := {finding.gate.name: finding for finding in findings if not finding.gate.passed}:
            # A wrong token shows in every channel too, so tell the narrowest story, in the plainest terms.
            for name in [name for name in failed if "core_" in name and name.replace("core_", "") in failed]:
                del failed[name]
            gate, words, _ = min(failed.values(), key=lambda finding: finding.breadth)
            notes.error(
                "slices", f"{words} rel_diff {gate.value:.3g} against a limit of {gate.limit:.3g}{source}"
            )
    if not notes.errors and (unrelated := np.flatnonzero(tokens[0] > UNRELATED)).size:
        first = found.folding.label("token", unrelated[0])
        notes.resolution(
            "wrong_tokens",
            f"the limits allow that {len(unrelated):,} of {tokens.shape[1]:,} tokens are unrelated; "
            f"the first is {first}",
        )
    return gates, notes


def _fixed(errors: np.ndarray, limits: list[float]) -> list[Allowance]:
    return [
        Allowance(own, worst * limit, float(own.mean()), mean * limit)
        for own, limit, mean, worst in zip(errors, limits, _MEAN_HEADROOM, _WORST_HEADROOM, strict=True)
    ]


def _findings(noun: str, views: list[Allowance], folding: Folding) -> Iterator[_Finding]:
    """On the worst slice and on their mean, then the same for their cores."""
    for (prefix, opening), (own, each, mean, most_mean) in zip(_VIEWS, views, strict=True):
        limits = np.broadcast_to(each, own.shape)
        worst, beyond = int(np.argmax(own / np.maximum(limits, 1e-300))), int((own > limits).sum())
        where = folding.label(noun, worst)
        yield _Finding(
            Gate(f"{prefix}{noun}_rel_diff", float(own[worst]), float(limits[worst]), where),
            f"{opening}{beyond:,} of {counted(len(own), noun)} differ too much; the worst is {where}, with",
            min(beyond / len(own), 0.5),
        )
        gate = Gate(f"mean_{prefix}{noun}_rel_diff", mean, most_mean)
        yield _Finding(gate, f"{opening}the average {noun} has", 1.0)
