"""A random fault in a random place must never pass: python -m benchmarks.models.random_faults

Each seed picks a model, a dtype, a mode and a fault: in the forward pass, the backward pass, the loss, a
weight or the config. It counts if plain calls on a fixed, wide set of inputs differ by ten times a faithful
copy's noise.
"""

import argparse
import copy
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy

import logitcheck as lc

from .families import on_output
from .ledger import Ledger, add_ledger_option
from .plain_calls import CONTEXT, END_OF_TEXT, plain_results
from .scoring import DTYPES
from .tiny import VOCABULARY, cast, tiny_model

_MODELS = {
    "llama": {},
    "gemma2": {"query_pre_attn_scalar": 16, "attn_logit_softcapping": None},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "mixtral": {"output_router_logits": True},
    "olmo": {"clip_qkv": 2.0},
    "phi3": {"sliding_window": 48},
}
_CLEAR, _LEAST_NOISE = 10, 1e-6


class Trial(NamedTuple):
    place: str
    words: str
    is_clear: bool
    status: str = ""


class _Call(NamedTuple):
    """What the model was last called with."""

    ids: Tensor
    mask: Tensor
    positions: Tensor
    past: int
    is_repeated: bool


# The tokens at which a fault shows.
_WHEN: dict[str, Callable[[_Call, Any], Any]] = {
    "always": lambda call, module: True,
    "in training": lambda call, module: module.training,
    "in eval mode": lambda call, module: not module.training,
    "in a batch": lambda call, module: torch.arange(len(call.ids))[:, None] > 0,
    "under left padding": lambda call, module: call.mask[:, :1] == 0,
    "under right padding": lambda call, module: call.mask[:, -1:] == 0,
    "from a cache": lambda call, module: call.past > 0,
    "past position 200": lambda call, module: call.positions > 200,
    "at the far end": lambda call, module: call.positions >= CONTEXT - 8,
    "in a later document": lambda call, module: (call.positions == 0).cumsum(-1) > 1,
    "at the end-of-text id": lambda call, module: call.ids == END_OF_TEXT,
    "at the last id": lambda call, module: call.ids == VOCABULARY - 1,
    "on a second call": lambda call, module: call.is_repeated,
}
_EFFECTS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "scaled": lambda y, size: y * (1 + size),
    "shifted": lambda y, size: y + size * y.detach().abs().mean(),
    "short of a channel": lambda y, size: y * (torch.arange(y.shape[-1]) != 1),
    "mixed with a neighbour": lambda y, size: y + size * y.roll(1, -1),
    "clipped": lambda y, size: y.clamp(max=float(y.detach().abs().max()) * (1 - size) / 2),
}


def _tokens(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return cross_entropy(logits[:, :-1].mT.float(), labels[:, 1:], reduction="none", **options)


def _count(labels: Tensor) -> Tensor:
    return (labels[:, 1:] >= 0).sum(-1)


def _deaf_to_its_gradient(logits: Tensor, labels: Tensor) -> Tensor:
    loss = _tokens(logits, labels).sum() / _count(labels).sum()
    if loss.requires_grad:
        loss.register_hook(torch.ones_like)
    return loss.clone()


_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "counts ignored labels": lambda x, y: _tokens(x, y).mean(),
    "averages each sequence first": lambda x, y: (_tokens(x, y).sum(-1) / _count(y)).mean(),
    "takes -100 for 0": lambda x, y: _tokens(x, y.clamp(min=0)).mean(),
    "is not shifted": lambda x, y: cross_entropy(x.mT.float(), y),
    "is smoothed": lambda x, y: _tokens(x, y, label_smoothing=0.05).sum() / _count(y).sum(),
    "counts one label more": lambda x, y: _tokens(x, y).sum() / (_count(y).sum() + 1),
    "ignores its own gradient": _deaf_to_its_gradient,
}


def _in_a_module(model: Any, draw: random.Random, *, backward: bool) -> str:
    name, module = draw.choice([item for item in model.named_modules() if item[0].count(".") > 1])
    when, effect = draw.choice([*_WHEN, "always", "always"]), draw.choice(list(_EFFECTS))
    size = 10 ** draw.uniform(-2.5, 0)

    def changed(y: Tensor) -> Tensor:
        where = torch.as_tensor(_WHEN[when](model.last_call, module)).expand(model.last_call.ids.shape)
        if y.shape[:-1].numel() != where.numel() or not y.is_floating_point():
            return y
        wrong = _EFFECTS[effect](y, size).to(y.dtype)
        wrong = y.detach() + (wrong - wrong.detach()) if backward else wrong
        return torch.where(where.reshape(*y.shape[:-1], 1), wrong, y)

    on_output(module, changed)
    model.register_forward_pre_hook(_note_call, with_kwargs=True)
    return f"{name} is {effect} by {size:.2g}, {when}"


def _note_call(model: Any, args: Any, given: dict[str, Any]) -> None:
    ids, cache = args[0], given.get("past_key_values") or given.get("cache")
    past, before = cache.get_seq_length() if cache else 0, getattr(model, "last_call", None)
    positions = given.get("position_ids", torch.arange(past, past + ids.shape[1])[None])
    is_repeated = before is not None and before.ids.shape == ids.shape and not past
    model.last_call = _Call(
        ids, given.get("attention_mask", torch.ones_like(ids)), positions, past, is_repeated
    )


def _in_the_loss(model: Any, draw: random.Random) -> str:
    name = draw.choice(list(_LOSSES))
    model.loss_function = lambda logits, labels, *_, **__: _LOSSES[name](logits, labels)
    return f"the loss {name}"


@torch.no_grad()
def _in_a_weight(model: Any, draw: random.Random) -> str:
    name, weight = draw.choice(list(model.named_parameters()))
    start = draw.randrange(len(weight))
    rows = draw.choice([slice(None), slice(start, start + 1), slice(start, None)])
    effect, size = draw.choice(list(_EFFECTS)), 10 ** draw.uniform(-2.5, 0)
    weight[rows] = _EFFECTS[effect](weight, size)[rows]
    return f"{name}[{rows.start}:{rows.stop}] is {effect} by {size:.2g}"


def _with_another_setting(expected: Any, draw: random.Random) -> tuple[Any, str]:
    config = copy.deepcopy(expected.config)
    holders = [vars(config), getattr(config, "rope_parameters", None) or {}]
    countable = ("sliding_window", "num_experts_per_tok", "query_pre_attn_scalar")
    holder, name = draw.choice(
        [
            (one, key)
            for one in holders
            for key, value in one.items()
            if type(value) is float or (value and key in countable)
        ]
    )
    value = holder[name]
    holder[name] = value + 1 if type(value) is int else value * draw.choice([0.5, 1.1, 30]) or 0.1
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.load_state_dict(expected.state_dict())
    return model, f"{name} is {holder[name]:.3g}"


@cache
def _expected(model_type: str) -> Any:
    ids = {"eos_token_id": END_OF_TEXT, "bos_token_id": 1, "pad_token_id": None}
    return tiny_model(model_type, **_MODELS[model_type], **ids, max_position_embeddings=CONTEXT)  # type: ignore[arg-type]


@cache
def _truth(model_type: str) -> dict[str, Tensor]:
    return plain_results(copy.deepcopy(_expected(model_type)))


def _errors(model: Any, model_type: str) -> dict[str, float]:
    found, truth = plain_results(model), _truth(model_type)
    return {
        name: float((found[name] - one).norm() / one.norm().clamp(min=1e-6)) for name, one in truth.items()
    }


@cache
def _noise(model_type: str, dtype: str) -> dict[str, float]:
    return _errors(cast(_expected(model_type), DTYPES[dtype], "sdpa"), model_type)


def trial(seed: int) -> Trial:
    draw = random.Random(seed)
    model_type, dtype = draw.choice(list(_MODELS)), draw.choice(list(DTYPES))
    place = draw.choice(["forward", "forward", "backward", "loss", "weights", "config"])
    expected, is_training, state = _expected(model_type), draw.random() < 0.5, draw.getstate()

    def faulty() -> tuple[Any, str]:
        draw.setstate(state)
        model, words = _with_another_setting(expected, draw) if place == "config" else (expected, "")
        model = cast(model, DTYPES[dtype], "sdpa").train(is_training)
        plant: Any = {"loss": _in_the_loss, "weights": _in_a_weight}.get(place)
        return model, words or (plant or partial(_in_a_module, backward=place == "backward"))(model, draw)

    try:
        model, words = faulty()
        errors, noise = _errors(model, model_type), _noise(model_type, dtype)
    except (RuntimeError, ValueError, TypeError):  # a fault that crashes at once needs no checker
        return Trial(place, "it crashes", False)
    words = f"{model_type} in {dtype}: {words}"
    if all(errors[name] <= _CLEAR * max(noise[name], _LEAST_NOISE) for name in errors):
        return Trial(place, words, False)
    return Trial(place, words, True, lc.check_model(faulty()[0], expected).status)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.random_faults", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    add_ledger_option(parser)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts, ledger = Counter[tuple[str, str]](), Ledger(options.resume)
    for seed in range(options.first, options.first + options.count):
        found = Trial(*ledger.result(str(seed), partial(trial, seed)))
        counts[found.place, found.status or "no clear effect"] += 1
        if found.status in ("passed", "incomplete"):
            print(f"seed {seed}, {found.status}: {found.place}, {found.words}", flush=True)
    print(*(f"{place}, {status}: {count}" for (place, status), count in sorted(counts.items())), sep="\n")
    sys.exit(any(status == "passed" for _, status in counts))


if __name__ == "__main__":
    main()
