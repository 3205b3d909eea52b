"""Holding each token and each channel to a limit."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitcheck.replay.tensors.floor import UNRELATED, Allowance, Floor
from logitcheck.replay.tensors.folding import Folding
from logitcheck.replay.tensors.measure import Measurement
from logitcheck.replay.tensors.routing import Rerouted, excused_rows
from logitcheck.replay.tensors.slices import Slices
from logitcheck.report.text import counted
from logitcheck.verdict.gate import Gate
from logitcheck.verdict.notes import Notes

# Multiples of the limit on rel_diff, for slices and for their cores. docs/dumps.md has the measurements.
_MEAN_HEADROOM = np.array([2.0, 20.0])
_WORST_HEADROOM = np.array([[50.0], [200.0]])
EXCUSED_GATE = "excused_tokens"
_VIEWS = ("", ""), ("core_", "without offsets, masks and outliers, ")


class _Finding(NamedTuple):
    gate: Gate
    words: str
    breadth: float  # the share of the slices that it blames


def judge_slices(
    found: Measurement, limit: float, floor: Floor | None, rerouted: Rerouted | None, baseline_name: str
) -> tuple[list[Gate], Notes]:
    """`limit` is the one on the whole tensor's `rel_diff`, and may be infinite."""
    gates, notes, slices = [], Notes(), Slices(found)
    flipped = unsampled = np.zeros(slices.tokens.shape[1], bool)
    if floor and rerouted and (rerouted := rerouted.along(found.folding.leading, found.folding.token_axis)):
        flipped, allowed = excused_rows(slices.tokens, floor, rerouted)
        unsampled = flipped | (
            rerouted.actual & (slices.tokens[0] > floor.far)
        )  # it would show in every channel
        if count := int(flipped.sum()):
            gates.append(Gate(EXCUSED_GATE, count, allowed))
            notes.warn(
                "routing", f"{count:,} of {len(flipped):,} tokens went to other experts, and are excused"
            )
    tokens, channels = slices.tokens * ~flipped, slices.channels(unsampled)
    allowances = {}
    if limit < math.inf:
        fixed = Allowance(limit * _MEAN_HEADROOM, limit * _WORST_HEADROOM, np.ones((2, 1)))
        allowances[""] = fixed, fixed
    if floor:
        allowances[f", which the {baseline_name} sets"] = floor.tokens, floor.channels
    for source, (of_tokens, of_channels) in allowances.items():
        findings = [
            *_findings("token", tokens, of_tokens, found.folding),
            *_findings("channel", channels, of_channels, found.folding),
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
        notes.warn(
            "wrong_tokens",
            f"{len(unrelated):,} of {len(flipped):,} tokens are unrelated; the first is {first}",
        )
    return gates, notes


def _findings(noun: str, errors: np.ndarray, allowed: Allowance, folding: Folding) -> Iterator[_Finding]:
    """On the worst slice and on their mean, then the same for their cores."""
    for (prefix, opening), own, mean, each, weights in zip(_VIEWS, errors, *allowed, strict=True):
        limits = np.broadcast_to(each, own.shape)
        worst, beyond = int(np.argmax(own / np.maximum(limits, 1e-300))), int((own > limits).sum())
        where = folding.label(noun, worst)
        yield _Finding(
            Gate(f"{prefix}{noun}_rel_diff", float(own[worst]), float(limits[worst]), where),
            f"{opening}{beyond:,} of {counted(len(own), noun)} differ too much; the worst is {where}, with",
            min(beyond / len(own), 0.5),
        )
        gate = Gate(f"mean_{prefix}{noun}_rel_diff", float((own * weights).mean()), float(mean))
        yield _Finding(gate, f"{opening}the average {noun} has", 1.0)
