"""Measuring how much of an error is actual's own rounding, as in a kernel that always uses TF32.

A fault changes little when all values move by a thousandth. Rounding errors become other ones altogether.
"""

import math

from logitcheck.replay.baseline import Floors
from logitcheck.replay.distance import errors_between
from logitcheck.replay.engine import Replayer
from logitcheck.replay.points import Plan

NUDGE = 1.000618  # about TF32's last digit, and no power of two
LARGEST_JITTER = 5e-3  # TF32 stays below this error


def jitter(plain: Replayer, nudged: Replayer, plan: Plan) -> Floors:
    floors, others = {}, nudged.follow(plan, keeps=True).points
    for key, point in plain.follow(plan, keeps=True).points.items():
        other = others.get(key)
        if not (other and point.own and other.own and point.counterpart and other.counterpart):
            continue
        own = point.own()
        sides = [own, point.counterpart.load(own.device), other.own(), other.counterpart.load(own.device)]
        if not point.first and point.kind != "indices" and all(side.shape == own.shape for side in sides):
            change = (sides[1] - own) - (sides[3] - sides[2].to(own.device))
            floors[key] = (
                errors_between(own + change.nan_to_num(0, 0, 0), own, point.kind) / math.sqrt(2)
            ).clip(max=LARGEST_JITTER)
    return floors
