"""Random pairs of runs: rounding alone passes, and damage anywhere does not.

LOGITCHECK_SEEDS=0:2000 tries more of them.
"""

import os
import random
from dataclasses import dataclass

import pytest
import torch

import logitcheck as lc
from support.dump_runs import Run
from support.slow import mostly_slow

SEEDS = mostly_slow(range(*map(int, os.environ.get("LOGITCHECK_SEEDS", "0:100").split(":"))))
PLACES = ["token", "channel", "bundle", "shard", "step"]
KINDS = ["unrelated", "mirrored", "constant", "amplified", "nan"]


@dataclass
class Value:
    """`[tokens, width]`. It is `offset + spread * varying`, but for the elements that `fixed` gives."""

    varying: torch.Tensor
    offset: float
    spread: float
    fixed: torch.Tensor

    def whole(self, varying=None):
        values = self.offset + self.spread * (self.varying if varying is None else varying)
        return values.where(self.fixed.isnan(), self.fixed)


class Case:
    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        pick = self.random.choice
        self.dtype = pick([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16])
        self.tokens, self.width = pick([8, 32, 96, 600]), pick([64, 96, 256, 1024])
        self.has_dims, self.is_renamed, self.has_noise = (
            self.random.random() < odds for odds in (0.7, 0.25, 0.3)
        )
        self.values = [self._value() for _ in range(3)]
        self.options = pick(
            [{}, {}, {"strict": True}, {"diff_threshold": 2e-3}, {"diff_threshold": {".*": "rel <= 1e-3"}}]
        )
        self.layouts = {side: self._layout() for side in ("baseline", "target", "noise")}

    def _normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def _value(self):
        pick, is_half = self.random.choice, self.dtype == torch.float16
        spread = pick([1e-2, 1, 3] if is_half else [1e-9, 1e-4, 1, 1, 1e3, 1e9])
        offset = spread * pick([0, 0, 1, -8] + [30, -100] * (self.dtype != torch.bfloat16))
        fixed = torch.full((self.tokens, self.width), torch.nan, dtype=torch.float64)
        token, channel = self.random.randrange(self.tokens), self.random.randrange(self.width)
        massive = offset + spread * pick([300, 8000, -8000])
        for outlier in self.random.sample(["value", "channel", "token", "mask"], pick([0, 1, 1, 2])):
            if outlier == "mask" and 1e-4 <= spread <= 3:
                fixed[:, 3::4] = pick(
                    [-torch.inf, -3e4, torch.finfo(self.dtype).min / 4 if self.dtype.itemsize < 8 else -1e30]
                )
            elif outlier != "mask":
                place = {"value": (token, channel), "channel": (slice(None), channel), "token": (token,)}[
                    outlier
                ]
                fixed[place] = massive * (1 + 0.1 * self._normal(*fixed[place].shape))
        return Value(self._normal(self.tokens, self.width), offset, spread, fixed)

    def _layout(self):
        """Steps, ranks, and the dims that divide a step."""
        if not self.has_dims:
            return self.random.choice([1, 2, 4]), 1, None
        choices = [
            (1, "t h"),
            (1, "h t"),
            (2, "t h[tp]"),
            (4, "t h[tp]"),
            (2, "t[tp] h"),
            (2, "h[tp] t"),
            (2, "t h"),
        ]
        return self.random.choice([1, 2, 4]), *self.random.choice(choices)

    def rounded(self, values):
        """An error of about one step of the dtype in each element, apart from masks."""
        error = torch.finfo(self.dtype).eps / 4 * self._normal(*values.shape)
        return (values * (1 + error)).to(self.dtype)

    def damaged(self, value, side):
        """The varying part, changed in one place that has some."""
        steps = self.layouts[side][0]
        while True:
            place, kind = self.random.choice(PLACES), self.random.choice(KINDS)
            token, channel = self.random.randrange(self.tokens), self.random.randrange(self.width)
            step, shard = self.tokens // steps, self.width // 4
            index = {
                "token": (slice(token, token + 1),),
                "channel": (slice(None), channel),
                "bundle": (slice(None),),
                "shard": (slice(None), slice(channel // shard * shard, (channel // shard + 1) * shard)),
                "step": (slice(token // step * step, (token // step + 1) * step),),
            }[place]
            if value.fixed[index].isnan().float().mean() > 0.5:
                break
        varying = value.varying.clone()
        part = varying[index]
        changes = {
            "unrelated": self._normal(*part.shape),
            "mirrored": -part,
            "constant": 0,
            "amplified": 4 * part,
        }
        varying[index] = changes.get(kind, torch.nan)
        self.damage = side, place, kind
        return value.whole(varying)

    def write(self, path, side, tensors):
        run, (steps, ranks, dims) = Run(path / side), self.layouts[side]
        for step in range(steps):
            for number, tensor in enumerate(tensors):
                name = f"{'block' if self.is_renamed and side == 'target' else 'layer'}{number}"
                piece = tensor.chunk(steps)[step]
                piece = piece.T if dims and dims.startswith("h") else piece
                split = [word.endswith("]") for word in (dims or "").split()]
                pieces = piece.chunk(ranks, split.index(True)) if any(split) else [piece] * ranks
                run.spread(name, pieces, dims, step=step)
        return run.path

    def compare(self, path, with_damage):
        truth = {side: [value.whole() for value in self.values] for side in self.layouts}
        if with_damage:
            side, number = self.random.choice(["baseline", "target"]), self.random.randrange(len(self.values))
            truth[side][number] = self.damaged(self.values[number], side)
        precise = torch.float64 if self.dtype == torch.float64 else torch.float32
        baseline = self.write(path, "baseline", [tensor.to(precise) for tensor in truth["baseline"]])
        target = self.write(path, "target", [*map(self.rounded, truth["target"])])
        noise = self.write(path, "noise", [*map(self.rounded, truth["noise"])]) if self.has_noise else None
        return lc.compare_dumps(
            baseline, target, noise_path=noise, match_by_value=self.is_renamed, **self.options
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_damage_fails(tmp_path, seed):
    case = Case(seed)
    result = case.compare(tmp_path, with_damage=True)
    assert not result.passed, (case.damage, case.dtype, case.tokens, case.width, case.options)
    assert (result.summary["failed"], result.summary["errored"]) == (1, 0), str(result)


@pytest.mark.parametrize("seed", SEEDS)
def test_rounding_passes(tmp_path, seed):
    result = Case(seed).compare(tmp_path, with_damage=False)
    assert result.passed, str(result)
    assert (result.summary["passed"], result.coverage.values) == (3, 1)
