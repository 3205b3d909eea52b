"""Showing what explains a fault: the module's weights, or one factor on its result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from logitcheck.replay.blame import Fault
from logitcheck.replay.distance import errors_between
from logitcheck.replay.engine import Replayer
from logitcheck.replay.links import Link
from logitcheck.replay.points import Plan
from logitcheck.replay.reference import Reference
from logitcheck.replay.weights.differences import WeightDifference
from logitcheck.traces.names import is_within, owner_of
from logitcheck.traces.recording import Site


def weights_of_fault(fault: Fault, weights: Sequence[WeightDifference]) -> list[WeightDifference]:
    """Those that the faulty module holds, and those that it lacks."""
    own = [one for one in weights if owner_of(one.name) == fault.call.module]
    lacking = [
        one for one in weights if one.kind == "missing" and owner_of(one.name) == fault.point.maker.module
    ]
    inner = [one for one in weights if fault.call.module and is_within(one.name, fault.call.module)]
    return [] if fault.point.site.is_gradient else own or lacking or inner


def is_mended_by_weights(fault: Fault, replayer: Replayer, weights: Sequence[WeightDifference]) -> bool:
    """Whether the reference, given those weights, gives what actual gave."""
    substitutes: dict[str, Tensor] = {}
    for difference in weights_of_fault(fault, weights):
        substitutes |= _substitute(difference, replayer.reference)
    if not substitutes or fault.point.counterpart is None:
        return False
    # All before it is patched, since a tied weight changes more than this module.
    replay, key = fault.replay, fault.point.key
    earlier = replay.points[: replay.index[replay.run.points[key]]]
    patches = {
        one.site: one.counterpart.link for one in earlier if one.counterpart and one.patch and not one.first
    }
    tried = replayer.trial(replace(_up_to(fault, patches), substitutes=substitutes), replay)
    return bool(tried and tried.agrees(tried.run.points.get(key)))


def factor_of(fault: Fault, replayer: Replayer) -> float | None:
    """The number that actual's tensor is the reference's times, if they then agree within the noise."""
    point = fault.point
    if fault.event or not (point.counterpart and point.kind in ("tokens", "pooled") and not point.remark):
        return None
    plan = _up_to(fault, fault.replay.run.plan.always_patched)
    now = replayer.run_reference(plan, stores=True).points.get(point.key)
    if not (now and now.own and now.counterpart):
        return None
    expected = now.own().float()
    actual = now.counterpart.load(expected.device).float()
    factor = float((actual * expected).sum() / expected.square().sum())
    if not (math.isfinite(factor) and factor):
        return None
    rest = replace(now, errors=errors_between(actual / factor, expected, now.kind))
    return factor if fault.replay.noise.allows(rest) else None


def _up_to(fault: Fault, patches: Mapping[Site, Link]) -> Plan:
    """For a replay with these patches, which compares the fault's tensor however far off it is, and stops."""
    point = fault.point
    assert point.counterpart is not None
    patches = patches if point.is_final else {**patches, point.site: point.counterpart.link}
    return replace(fault.replay.run.plan, always_patched=patches, stop_at=point.key, stop_after=1)


def _substitute(difference: WeightDifference, reference: Reference) -> dict[str, Tensor]:
    pairing, own = reference.pairing, reference.runner.tensors()
    assert pairing.actual is not None
    if difference.kind == "missing" and difference.name not in pairing.pairs:
        return {difference.name: torch.zeros_like(own[difference.name])}
    name, pair = pairing.renaming.weight_in_expected(difference.name), pairing.pairs.get(difference.name)
    if pair:
        name = pair.namesake or (pair.origins[0][0].name if pair.origins else None)
    values = pairing.actual[difference.name].detach()
    return {name: values} if name and name in own and own[name].shape == values.shape else {}
