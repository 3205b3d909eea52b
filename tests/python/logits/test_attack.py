"""Every check of logits against seeded damage: a passing pair must fail once one side is damaged anywhere.

`LOGITCHECK_ATTACKS=1000 pytest tests/python/logits/test_attack.py` tries many more.
"""

import math
import os
import random
from dataclasses import dataclass, replace

import pytest
import torch

import logitcheck as lc
from support.model_like import model_like, noise, noisy

SEEDS = range(int(os.environ.get("LOGITCHECK_ATTACKS", 30)))


@dataclass
class Case:
    seed: int
    rng: random.Random
    expected: torch.Tensor
    actual: torch.Tensor
    baseline: torch.Tensor | None
    mask: torch.Tensor
    limits: lc.Limits


def draw(seed):
    """Two sides that differ by rounding alone, at a random scale and offset, with outliers and options."""
    rng = random.Random(seed)
    shape = rng.choice([2, 3, 6]), rng.choice([9, 24, 70]), rng.choice([48, 256, 1000])
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    has_baseline = rng.random() < 0.6
    # A profile's limits are for logits of ordinary size, and a baseline's follow any.
    reach = 3000 if dtype == torch.float32 and has_baseline else 30 if has_baseline else 4
    expected = (model_like(*shape, seed=seed) - 8) * rng.uniform(0.6, 1.6) + rng.uniform(-reach, reach)
    if rng.random() < 0.3:  # a row that is all but certain
        expected[rng.randrange(shape[0]), rng.randrange(shape[1]), 0] += rng.choice([50, 1e4])
    if rng.random() < 0.3:
        expected[..., -3:] = rng.choice([-math.inf, -3e4])
    size = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 1e-2}[dtype]
    actual, baseline = (noisy(expected, size, seed + offset).to(dtype) for offset in (10**6, 2 * 10**6))
    if has_baseline and rng.random() < 0.3 and shape[0] * shape[1] > 100:
        baseline[0, 3] = noisy(expected[0, 3], rng.choice([0.3, 1])).to(dtype)
    mask = torch.ones(shape[:2], dtype=torch.bool)
    mask[:, 0] = rng.random() < 0.7
    limits = lc.Limits(**rng.choice([{}, {}, {"profile": "bfloat16"}, {"max_kl": 0.1, "logprob_atol": 2}]))
    return Case(seed, rng, expected, actual, baseline if has_baseline else None, mask, limits)


def damage(case):
    """One side is changed in a way that moves the likeliest tokens of a row that counts. Returns how, too."""
    rng, name = case.rng, case.rng.choice(["actual", "expected"])
    x = getattr(case, name).clone()
    sequences, positions, width = x.shape
    # A row that is certain stays so under most changes.
    doubtful = (
        case.mask & (case.expected.log_softmax(-1).amax(-1) > -20) & (lc.entropy(case.expected) > 0.3)
    ).nonzero()
    b, t = doubtful[rng.randrange(len(doubtful))].tolist()
    top, centre = int(x[b, t].argmax()), x.float().nan_to_num(neginf=0).median()
    kind = rng.choice(
        ["token", "nan", "logit", "channel", "shard", "sequence", "tail", "zeros", "temperature"]
    )
    if kind == "token":
        x[b, t, :-3] = x[b, t, :-3].roll(rng.randrange(1, width - 3))
    elif kind == "nan":
        x[b, t, rng.randrange(width)] = rng.choice([math.nan, math.inf])
    elif kind == "logit":
        x[b, t, top] += rng.choice([-8, 8])
    elif kind == "channel":
        x[..., top] -= 8
    elif kind == "shard":
        shard = slice(top // (width // 4) * (width // 4), (top // (width // 4) + 1) * (width // 4))
        x[..., shard] = rng.choice([x[..., shard].flip(-1), centre - 20, x[..., shard] - 8])
    elif kind == "sequence":
        x[b] = x[(b + 1) % sequences]
    elif kind == "tail":
        x[:, t:] += 3 * noise(sequences, positions - t, width, seed=5).to(x.dtype)
    elif kind == "zeros":
        x[b] = 0
    else:
        x = ((x - x.amax(-1, keepdim=True)) * rng.choice([0.5, 2])).to(x.dtype)
    return replace(case, **{name: x}), f"{kind} in {name}"


def compared(case, tmp_path, form=lambda x: x):
    sides = [x if x is None else form(x) for x in (case.actual, case.expected, case.baseline)]
    return lc.compare(*sides[:2], baseline=sides[2], mask=case.mask, limits=case.limits)


def in_shards(case, tmp_path):
    return compared(case, tmp_path, lambda x: [shard.clone() for shard in x.tensor_split([5, 31], -1)])


def as_fingerprints(case, tmp_path):
    return compared(case, tmp_path, lambda x: lc.fingerprint(x) if case.rng.random() < 0.7 else x)


def streamed(case, tmp_path):
    stream = lc.ComparisonStream(limits=case.limits)
    for b, mask in enumerate(case.mask):
        stream.add(
            case.actual[b],
            case.expected[b],
            mask=mask,
            baseline=None if case.baseline is None else case.baseline[b],
        )
    return stream.finish(case.mask.shape)


def running(case, tmp_path):
    """It takes no baseline, only the limits that one gave to a sound step."""
    limits = case.limits
    if case.baseline is not None:
        limits = compared(draw(case.seed), tmp_path).limits
    steps = lc.RunningComparison(limits=limits)
    for b, mask in enumerate(case.mask):
        steps.add(case.actual[b], case.expected[b], mask=mask)
    return steps.result()


def golden(case, tmp_path):
    """Each sequence is a record, whose tokens are its index."""
    path = tmp_path / case.rng.choice(["golden.safetensors", "golden.jsonl"])
    tokenizer = type("Tokenizer", (), {"encode": lambda text: [int(text)] * case.mask.shape[1]})

    def model(logits):
        return None if logits is None else lambda tokens: logits[tokens[0]]

    lc.record_golden(path, model(case.expected), tokenizer, [str(b) for b in range(len(case.mask))])
    options = {
        "baseline": model(case.baseline),
        "skip_first_token": not case.mask[0, 0],
        "limits": case.limits,
    }
    return lc.check_golden(path, model(case.actual), **options)


def monitored(case, tmp_path):
    """It sees one token a row, here the likeliest on either side, and is held to the largest gap."""
    monitor = lc.MismatchMonitor()
    for side in (case.actual, case.expected):
        ids = side.float().nan_to_num(0).argmax(-1)
        monitor.update(lc.logprobs(case.actual, ids), lc.logprobs(case.expected, ids), case.mask)
    return monitor.result(logprob_abs_diff_max=0.3)


every_check = pytest.mark.parametrize(
    "check", [compared, in_shards, as_fingerprints, streamed, running, golden, monitored]
)


@every_check
def test_damage_never_passes(check, tmp_path):
    missed = []
    for seed in SEEDS:
        case, how = damage(draw(seed))
        if check is monitored and "logit" in how:
            continue  # lifting the likeliest token may barely move its own logprob
        if check(case, tmp_path):
            missed.append((seed, how))
    assert missed == []


@every_check
def test_rounding_alone_passes(check, tmp_path):
    results = {seed: check(draw(seed), tmp_path) for seed in SEEDS}
    assert {seed: result.headline for seed, result in results.items() if not result} == {}
