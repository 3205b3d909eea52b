"""Time and memory of `check_model`, beside plain float32 passes: python -m benchmarks.models.cost"""

import argparse
import copy
import ctypes
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import logitcheck as lc
from logitcheck.checks.model.probes.catalogue import Catalogue, chosen_probes
from logitcheck.checks.model.probes.lengths import length_settings
from logitcheck.checks.model.probes.tokens import TokenSource
from logitcheck.runners.models.loading import load_model, load_tokenizer
from logitcheck.runners.module import ModuleRunner, fixed_cotangents

from .tiny import cast

_MIB = 1 << 20


def measured(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the CPU seconds, and the MiB by which the resident set grew at its peak."""

    def status(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would hide the growth
    Path("/proc/self/clear_refs").write_text("5")
    resident, start = status("VmRSS"), time.process_time()
    return work(), time.process_time() - start, status("VmHWM") - resident


def plain_passes(model: Any, tokenizer: Any, probes: list[str] | None) -> None:
    runner = ModuleRunner("expected", model)
    tokens, marks = (
        TokenSource(model.config.vocab_size, tokenizer, 0, runner.facts.settings),
        length_settings(runner.facts.settings, "expected"),
    )
    catalogue = Catalogue(tokens, marks, max_tokens=8300, may_overrun=True)
    with runner.started():
        for name in chosen_probes(probes, is_self_check=False, has_inputs=False):
            for probe in catalogue.probes(name):
                runner.run(
                    probe.steps,
                    cotangents=fixed_cotangents if probe.backward else None,
                    training=probe.is_training,
                )


def set_depth(model: Any, count: int) -> None:
    own = model.model.layers
    model.model.layers = torch.nn.ModuleList(
        own[index]
        if index < len(own)
        else copy.deepcopy(own[index % len(own)], {id(model.config): model.config})
        for index in range(count)
    )
    model.config.num_hidden_layers = count
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = index


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.cost", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="so many, by cutting or repeating the model's own")
    parser.add_argument("--probes", nargs="+")
    parser.add_argument("--dtype", default="bfloat16", choices=("float32", "bfloat16"))
    parser.add_argument("--activation-memory", type=int, default=256, metavar="MIB")
    options = parser.parse_args()
    torch.set_num_threads(1)
    expected, tokenizer = load_model(options.model, attention="eager"), load_tokenizer(options.model)
    if options.layers:
        set_depth(expected, options.layers)
    actual = cast(expected, getattr(torch, options.dtype), "sdpa")

    def check() -> lc.ModelResult:
        memory = options.activation_memory * _MIB
        return lc.check_model(
            actual, expected, tokenizer=tokenizer, probes=options.probes, activation_memory=memory
        )

    expected(torch.tensor([[1, 2]]))  # so that the weights are read from the disk
    _, plain_seconds, plain_peak = measured(lambda: plain_passes(expected, tokenizer, options.probes))
    print(f"float32 weights {4 * sum(weight.numel() for weight in expected.parameters()) / _MIB:.0f} MiB")
    print(f"plain passes: {plain_seconds:.1f} s, {plain_peak:.0f} MiB")
    layer, verdicts = actual.model.layers[len(actual.model.layers) // 2], []
    for title, factor in (("faithful", 1), ("attention scale 1.02", 1.02)):
        layer.self_attn.scaling *= factor
        result, seconds, peak = measured(check)
        print(
            f"{title}: {seconds:.1f} s, {seconds / plain_seconds:.1f}x, {peak:.0f} MiB\n  {result.headline}",
            flush=True,
        )
        verdicts.append((result.passed, result.module))
    sys.exit(verdicts != [(True, None), (False, f"model.layers.{layer.self_attn.layer_idx}.self_attn")])


if __name__ == "__main__":
    main()
