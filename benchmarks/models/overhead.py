"""The share of `check_model`'s time outside the models' own passes: python -m benchmarks.models.overhead

Each pass that the check makes is made again at once, on a plain copy of the model in that pass's dtype, and
with nothing watching. Those are the models' own passes. All else is the check's, casting weights included.
"""

import argparse
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

import logitcheck as lc
from logitcheck.runners.models.loading import load_model, load_tokenizer
from logitcheck.runners.module import ModuleRunner, fixed_cotangents
from logitcheck.traces.recording import Step

from .tiny import cast

_ATTENTIONS = {"actual": "sdpa", "expected": "eager"}
_run = ModuleRunner.run


def plain_seconds(runner: ModuleRunner, steps: Sequence[Step], *, backward: bool, training: bool) -> float:
    """Less what it takes to run no step: to seed the generators, and to put the model's state back."""
    times = [time.process_time()]
    for own in (steps, []):
        _run(runner, own, cotangents=fixed_cotangents if backward else None, training=training)
        times.append(time.process_time())
    return 2 * times[1] - times[0] - times[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.overhead", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--probes", nargs="+")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    expected, tokenizer = load_model(options.model, attention="eager"), load_tokenizer(options.model)
    actual = cast(expected, getattr(torch, options.dtype), "sdpa")
    copies = {
        (name, dtype): ModuleRunner(name, cast(expected, dtype, attention))
        for name, attention in _ATTENTIONS.items()
        for dtype in {torch.float32, actual.dtype}
    }
    seconds = {"passes": 0.0, "measuring": 0.0}

    def run_twice(runner: ModuleRunner, steps: Sequence[Step], *args: Any, **given: Any) -> None:
        _run(runner, steps, *args, **given)
        start, backward = time.process_time(), given.get("cotangents") is not None
        if backward and runner.name == "actual":  # it also makes the unwatched first call with its backward
            steps = [replace(one, is_second=False) for one in steps for _ in range(1 + one.is_second)]
        copy = copies[runner.name, given.get("dtype") or runner.facts.dtype or torch.float32]
        seconds["passes"] += plain_seconds(
            copy, steps, backward=backward, training=given.get("training", False)
        )
        seconds["measuring"] += time.process_time() - start

    lc.check_model(actual, expected, tokenizer=tokenizer, probes=["short"])  # for the imports
    with ExitStack() as context:
        for copy in copies.values():
            context.enter_context(copy.in_mode(training=False))
        context.enter_context(patch.object(ModuleRunner, "run", run_twice))
        start = time.process_time()
        result = lc.check_model(actual, expected, tokenizer=tokenizer, probes=options.probes)
        whole = time.process_time() - start - seconds["measuring"]
    print(result.headline)
    print(f"{whole:.1f} s, of which {seconds['passes']:.1f} s are the models' passes")
    print(f"outside them: {1 - seconds['passes'] / whole:.0%}")


if __name__ == "__main__":
    main()
