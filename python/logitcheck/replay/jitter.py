"""Measuring how much of an error is actual's own rounding, as in a kernel that always uses TF32.

A fault changes little when all values move by a thousandth. Rounding errors become other ones altogether.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from logitcheck.replay.baseline import Floors
from logitcheck.replay.distance import errors_between
from logitcheck.replay.engine import Replayer
from logitcheck.replay.points import Plan, Point

NUDGE = 1.000618  # about TF32's last digit, and no power of two
LARGEST_JITTER = 5e-3  # TF32 stays below this error
_STRIDE = 7  # between the columns that are sampled, to keep within the limit on activations
_CPU = torch.device("cpu")


def jitter(plain: Replayer, nudged: Replayer, plan: Plan) -> Floors:
    plan, floors = replace(plan, stored_stride=_STRIDE), {}
    others = nudged.run_reference(plan, stores=True).points
    for key, point in plain.run_reference(plan, stores=True).points.items():
        other = others.get(key)
        if point.first or point.kind == "indices" or not (other and other.shape == point.shape):
            continue
        if (first := _difference(point)) is not None and (second := _difference(other)) is not None:
            assert point.counterpart is not None
            values = point.counterpart.load(_CPU).float()
            moved = values.clone()
            # Each of the two runs brings its own rounding, and the columns stand for all.
            moved[:, ::_STRIDE] += (first - second).nan_to_num(0, 0, 0) * math.sqrt(
                values.shape[1] / first.shape[1] / 2
            )
            floors[key] = errors_between(moved, values, point.kind).clip(max=LARGEST_JITTER)
    return floors


def _difference(point: Point) -> Tensor | None:
    if not (point.own and point.counterpart) or (values := point.counterpart.load(_CPU)).shape != point.shape:
        return None
    return values[:, ::_STRIDE].float() - point.own().cpu()
