"""The time and memory of checking a step from its files, as its layers and its ranks grow."""

import multiprocessing
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import logitcheck as lc

from .cases import LAYOUTS
from .model import Setup
from .ranks import on_ranks

# Each rank keeps four sequences, so the traces grow with the ranks.
_CASES = [
    ("megatron_sequence", 2, 4),
    ("megatron_sequence", 2, 40),
    ("fsdp", 2, 4),
    ("fsdp", 4, 4),
    ("fsdp", 8, 4),
]


def main() -> None:
    print("layout             ranks  layers  traces, MB  seconds  growth of peak memory, MB")
    for layout, ranks, layers in _CASES:
        setup = Setup(layers=layers, sequences=4 * ranks)
        with tempfile.TemporaryDirectory() as folder:
            on_ranks(ranks, partial(_record, layout, setup, folder))
            with multiprocessing.get_context("fork").Pool(1) as process:
                seconds, memory = process.apply(_check, (setup, folder))
            size = sum(one.stat().st_size for one in Path(folder).iterdir()) / 1e6
        print(f"{layout:18} {ranks:5} {layers:7} {size:11.1f} {seconds:8.2f} {memory:10.0f}", flush=True)


def _record(layout: str, setup: Setup, folder: str) -> None:
    model, step = LAYOUTS[layout].build(setup)
    with lc.trace(model, folder, source=False):
        step(model)


def _check(setup: Setup, folder: str) -> tuple[float, float]:
    small = Setup(layers=1)
    lc.assert_steps_close(small.model(), small.model(), small.one_device_step)  # so that all is imported
    expected, before, start = setup.model(), _peak(), time.process_time()
    lc.assert_steps_close(lc.Trace.load(folder), expected, None, setup.one_device_step)
    return time.process_time() - start, _peak() - before


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


if __name__ == "__main__":
    main()
