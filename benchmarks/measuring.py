"""Time and peak memory of a call, on CPU or CUDA."""

import ctypes
import gc
import platform
import statistics
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import logitcheck as lc

MIB = 1 << 20
TURNS = 9


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, {lc.build_info()['cpu_isa']}"


def reuse_freed_memory() -> None:
    """By default glibc may return each of torch's temporaries to the system, which makes torch look slow."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 * MIB)
    ctypes.CDLL(None).mallopt(trim_threshold, 1024 * MIB)


def free_bytes(device: str) -> int:
    if device == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    return _proc_bytes("/proc/meminfo", "MemAvailable")


def seconds(call: Callable[[], Any], device: str, repeats: int) -> float:
    """The median. Call it once beforehand to warm up."""
    if device == "cpu":
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)
    # Calls are queued back to back, so that the card does not wait for Python between events.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    call()
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(repeats)) / 1e3


def _least_seconds(call: Callable[[], Any], repeats: int) -> float:
    """One thread is timed by its own clock, which stops while other processes have the core."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    return min(timeit.repeat(call, timer=clock, repeat=repeats, number=1))


def seconds_in_turns(calls: dict[str, Callable[[], Any]], device: str, budget: float) -> dict[str, float]:
    """Each call's best turn in about `budget` seconds. Taking turns lets a busy spell slow all alike."""

    def turn_of(call: Callable[[], Any], repeats: int) -> float:
        return _least_seconds(call, repeats) if device == "cpu" else seconds(call, device, repeats)

    least = {name: turn_of(call, 1) for name, call in calls.items()}
    for turn in range(1, TURNS):
        for name, call in calls.items():
            if (fitting := int(budget / least[name])) >= turn:
                least[name] = min(least[name], turn_of(call, min(max(1, fitting // TURNS), 200)))
    return least


def peak_bytes(call: Callable[[], Any], device: str) -> int:
    """The most memory that a call held at once, results included."""
    gc.collect()
    gc.freeze()  # or each call would walk the peers' modules again
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    # Freed memory that the allocator still held would be reused unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _proc_bytes("/proc/self/status", "VmHWM")
    call()
    return _proc_bytes("/proc/self/status", "VmHWM") - before


def _proc_bytes(path: str, field: str) -> int:
    return 1024 * int(Path(path).read_text().partition(f"{field}:")[2].split()[0])
