"""Run `check_model` on every causal language model of transformers: python -m benchmarks.models.sweep

Each is shrunk, and checked with SDPA against eager attention, and against itself.
"""

import argparse
import sys
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import logitcheck as lc
from logitcheck.errors import reason

from .tiny import cast, tiny_model


def results_of(expected: Any, dtype: torch.dtype) -> dict[str, lc.ModelResult]:
    actual = cast(expected, dtype, "sdpa" if expected._supports_sdpa else None)
    return {
        "paired": lc.check_model(actual, expected, max_tokens=400),
        "alone": lc.check_model(actual, max_tokens=400),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.sweep", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for model_type in options.models:
        try:
            model = tiny_model(model_type)
        except Exception as error:
            counts["not shrunk"] += 1
            print(f"{model_type}: not shrunk: {reason(error)}", flush=True)
            continue
        for check, result in results_of(model, getattr(torch, options.dtype)).items():
            counts[f"{check} {'passed' if result else 'failed'}"] += 1
            refusals = dict.fromkeys(run.remark for run in result.probes if run.remark)
            print(f"{model_type}, {check}: {result.headline}", *refusals, sep="; ", flush=True)
    print(dict(counts))
    sys.exit(counts["paired failed"] > 0)


if __name__ == "__main__":
    main()
