"""The ids that a run was fed, which the Dumper keeps in the meta of each step's first hooked value."""

from typing import NamedTuple

import torch
from torch import Tensor

from logitcheck.checks.dumps.read.index import grouped
from logitcheck.checks.dumps.read.names import HOOK_PREFIX, INPUTS_KEY
from logitcheck.checks.dumps.run import DumpedRun
from logitcheck.errors import InputError
from logitcheck.verdict.gate import Cause


class InputIds(NamedTuple):
    ids: Tensor  # with the steps joined along the last axis
    steps: list[int]  # of each position


def recorded_inputs(run: DumpedRun) -> InputIds | None:
    """None unless every step has them, and the steps line up as the tensors' do."""
    if run.options.aligner == "smart":
        return None
    parts = {}
    hooked = (file for file in run.files if file.name.startswith(HOOK_PREFIX))
    for step, own in grouped(hooked, lambda file: file.step).items():
        try:
            ids = run.load(own[0]).meta.get(INPUTS_KEY)
        except InputError:  # its bundle reports that
            return None
        if not isinstance(ids, Tensor) or not ids.ndim or ids.dtype != torch.int64 or ids.is_meta:
            return None
        parts[step] = ids
    if len({ids.shape[:-1] for ids in parts.values()}) != 1:
        return None
    steps = [step for step, ids in parts.items() for _ in range(ids.shape[-1])]
    return InputIds(torch.cat(list(parts.values()), -1), steps)


def other_inputs(baseline: InputIds | None, run: DumpedRun) -> Cause | None:
    """Where `run` first read another token than the baseline. Either may be the longer."""
    other = recorded_inputs(run)
    if baseline is None or other is None or baseline.ids.shape[:-1] != other.ids.shape[:-1]:
        return None
    length = min(len(baseline.steps), len(other.steps))
    places = (baseline.ids[..., :length] != other.ids[..., :length]).nonzero()
    if not len(places):
        return None
    place = tuple(places[places[:, -1].argmin()].tolist())
    theirs, own, step = int(baseline.ids[place]), int(other.ids[place]), other.steps[place[-1]]
    remedy = "feed both the same ids"
    if step != other.steps[0]:
        remedy += f", or if they generated these, stop before with --end-step {step - 1}"
    return Cause(
        "inputs",
        f"the {run.label} read other tokens than the baseline, first at {list(place)}: "
        f"id {own} for {theirs}; {remedy}",
        {"place": list(place), "baseline_id": theirs, "id": own, "step": step},
    )
