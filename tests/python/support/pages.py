"""A failing result of each kind, in which `name` is every text that a user can choose."""

import math

import torch

import logitcheck as lc
from support import replies
from support.commands import write_json_lines
from support.dump_runs import Runs
from support.live_models import plain_pair
from support.model_like import model_like, noisy
from support.stand_ins import serving

EXPECTED = model_like(2, 60, 200)
IDS = torch.arange(120).view(2, 60)
ACTUAL = torch.cat([noisy(EXPECTED, 1e-4)[:, :30], noisy(EXPECTED, 1.0)[:, 30:]], 1)


def _decode(name):
    return lambda token: f" {name}" if token % 5 == 0 else f" w{token}"


def compare(_, name):
    actual = ACTUAL.clone()
    actual[1, 3, 0] = math.nan
    return lc.compare(actual, EXPECTED, input_ids=IDS, decode=_decode(name), sequence_names=[name, "other"])


def ids_only(*_):
    return lc.compare(ACTUAL, EXPECTED, baseline=noisy(EXPECTED, 1e-4, seed=2))


def golden(folder, name):
    records = [{"prompt": name, "tokens": ids, "logits": x} for ids, x in zip(IDS, EXPECTED, strict=True)]
    path = write_json_lines(folder / "golden.jsonl", records)
    return lc.check_golden(path, lambda ids: ACTUAL[ids[0] // 60], decode=_decode(name))


def dumps(folder, name):
    runs = Runs(folder)
    for layer in range(12):
        size, x = 1e-3 if layer < 7 else 0.1 * layer, model_like(16, 32, seed=layer)
        runs.both(f"layers.{layer}.{name.replace('/', '')}", x, noisy(x, size))
    runs.both("logits", EXPECTED[0], ACTUAL[0], "t v")
    return runs.compare()


def models(_, name):
    actual, expected = plain_pair()
    for model in (actual, expected):
        model.body.add_module(name.replace(".", ""), torch.nn.GELU())
    actual.body[-1].approximate = "tanh"
    return lc.check_model(actual, expected)


def _forgetful(tokens):
    return torch.cat([replies.model(tokens)[:20], noisy(replies.model(tokens), 2)[20:]])


def server(_, name):
    with serving("sglang", _forgetful) as stand_in:
        prompts = [replies.TOKENS[:3], replies.TOKENS[5:15]]
        return lc.check_generation(
            lc.Server(stand_in.url), replies.model, prompts, max_tokens=20, decode=_decode(name)
        )


def rank(_, name):
    def with_noise(size, seed):
        return lambda tokens: noisy(replies.model(tokens), size, seed + tokens[0])

    candidates = {name: with_noise(0.5, 1), "near": with_noise(0.05, 1), "twin": with_noise(0.05, 1000)}
    sequences = torch.randint(1, 299, (8, 32), generator=torch.Generator().manual_seed(0)).tolist()
    return lc.rank(candidates, replies.model, sequences, limits=lc.Limits(mean_kl=0.01))


def monitor(*_):
    monitor = lc.MismatchMonitor()
    monitor.update(*(lc.logprobs(side, EXPECTED.argmax(-1)) for side in (ACTUAL, EXPECTED)))
    return monitor.result()


KINDS = (compare, ids_only, golden, dumps, models, server, rank, monitor)
