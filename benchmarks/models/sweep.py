"""Run `check_model` on every causal language model of transformers: python -m benchmarks.models.sweep

Each is shrunk, and checked with SDPA against eager attention, and against itself. An alarm counts as real
only if `witness` shows the same difference by calling the model directly.
"""

import argparse
import sys
import warnings
from collections import Counter
from functools import partial

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import logitcheck as lc
from logitcheck.errors import reason

from .ledger import Ledger, add_ledger_option
from .tiny import cast, tiny_model
from .witness import witness

_MAX_TOKENS = 400
_UNEXPLAINED = "unexplained alarm"


def findings(model_type: str, dtype: torch.dtype) -> list[tuple[str, str]]:
    """For each check, its outcome and the words for it."""
    try:
        expected = tiny_model(model_type)
    except Exception as error:
        return [("not shrunk", reason(error))]
    actual = cast(expected, dtype, "sdpa" if expected._supports_sdpa else None)
    found = []
    for check, other in (("paired" if expected._supports_sdpa else "copied", expected), ("alone", None)):
        result = lc.check_model(actual, other, max_tokens=_MAX_TOKENS)
        words = [result.headline, *result.unseen]
        evidence = witness(actual, other, result) if result.failures else None
        outcome = "real difference" if evidence else _UNEXPLAINED if result.failures else result.status
        found.append((f"{check}, {outcome}", "; ".join([*words, evidence] if evidence else words)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.sweep", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    add_ledger_option(parser)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    ledger, dtype = Ledger(options.resume), getattr(torch, options.dtype)
    for name in options.models:
        for outcome, words in ledger.result(f"{name}, {options.dtype}", partial(findings, name, dtype)):
            counts[outcome] += 1
            print(f"{name}, {outcome}: {words}", flush=True)
    print(dict(sorted(counts.items())))
    sys.exit(any(outcome.endswith(_UNEXPLAINED) for outcome in counts))


if __name__ == "__main__":
    main()
