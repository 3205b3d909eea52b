"""Harmless mixtures of experts must pass on every seed: python -m benchmarks.models.mixtures

A fresh Mixtral in bfloat16 with SDPA is held against the same in float32 with eager attention.
"""

import argparse
import sys
from collections import Counter
from typing import Any

import torch
import transformers

import logitcheck as lc

from .tiny import VOCABULARY, cast

_SIZES: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def mixtral(seed: int) -> Any:
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(**_SIZES, vocab_size=VOCABULARY, num_hidden_layers=2)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


@torch.no_grad()
def compare(actual: Any, expected: Any) -> lc.Comparison:
    ids = torch.randint(VOCABULARY, (8, 64))
    return lc.compare(actual(ids).logits, expected(ids).logits)


def main() -> None:
    checks: dict[str, Any] = {one.__name__: one for one in (lc.check_model, lc.check_convergence, compare)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.mixtures", description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=checks, default=list(checks))
    parser.add_argument("--seeds", type=int, default=50)
    options = parser.parse_args()
    passes = Counter[str]()
    for seed in range(options.seeds):
        expected = mixtral(seed)
        for name in options.checks:
            result = checks[name](cast(expected, torch.bfloat16, "sdpa"), expected)
            passes[name] += result.passed
            if not result.passed:
                print(f"seed {seed}, {name}: {result.headline}", *result.hints[:1], flush=True)
    print(*(f"{name}: {count} of {options.seeds} pass" for name, count in passes.items()), sep="\n")
    sys.exit(min(passes.values()) < options.seeds)


if __name__ == "__main__":
    main()
