"""Peak resident memory and time of the command line on large files.

It compares two safetensors files, then checks JSON Lines goldens with few and with many records, and
then compares and ranks llama.cpp's base files. Each command runs in a process of its own.
This one never imports torch: a child's peak starts from its parent's.
The files go in a temporary folder and are deleted. Exits with 1 if a memory target is missed.
"""

import argparse
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

VOCABULARY = 151936
BLOCK_ROWS = 64
MEMORY_TARGET = 1.5e9
RECORD_SHAPE = (8, 50257)
FEW_RECORDS, MANY_RECORDS = 6, 60
# Ten times the records may cost this much more memory.
GROWTH_TARGET = 1.1
BASE_CONTEXT = 512
BASE_TARGET = 4e8  # beyond importing torch

# What any comparison must at least do.
READ_ONLY = """
import sys, torch
buffer = bytearray(2**26)
for name in sys.argv[1:]:
    with open(name, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
"""


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def measure(*arguments: object, status: int = 0) -> Run:
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(wait_status) != status:
        sys.exit(f"{arguments} should have exited with {status}:\n{output}")
    peak_unit = 1 if sys.platform == "darwin" else 1024
    return Run(time.perf_counter() - start, usage.ru_maxrss * peak_unit, output)


def show(name: str, run: Run, remark: str = "") -> None:
    print(f"  {name:<34}{run.seconds:6.1f} s{run.peak_bytes / 1e9:7.2f} GB  {remark}".rstrip(), flush=True)


def write_safetensors(path: Path, block: np.ndarray, repeats: int) -> None:
    """`block`, cut to bfloat16, `repeats` times over."""
    data = (block.view(np.uint32) >> 16).astype("<u2").tobytes()
    entry = {
        "dtype": "BF16",
        "shape": [repeats * len(block), VOCABULARY],
        "data_offsets": [0, repeats * len(data)],
    }
    header = json.dumps({"logits": entry}).ljust(248).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _ in range(repeats):
            file.write(data)


def compare_tensor_files(folder: Path, gigabytes: float) -> bool:
    rng = np.random.default_rng(0)
    block = 3 * rng.standard_normal((BLOCK_ROWS, VOCABULARY), dtype=np.float32)
    repeats = int(np.ceil(gigabytes * 1e9 / (2 * block.size)))
    rows = repeats * BLOCK_ROWS
    actual, expected = folder / "actual.safetensors", folder / "expected.safetensors"
    write_safetensors(expected, block, repeats)
    write_safetensors(actual, block + 0.01 * rng.standard_normal(block.shape, dtype=np.float32), repeats)
    print(f"Two safetensors files of {actual.stat().st_size / 1e9:.2f} GB, bfloat16 [{rows}, {VOCABULARY}]")

    reading = measure("-c", READ_ONLY, actual, expected)
    show("import torch and read both", reading)
    command = ("-m", "logitcheck", "compare", actual, expected, "--json")
    passing = measure(*command)
    show("compare, passing", passing, f"{passing.seconds / reading.seconds:.1f}x the time")
    with actual.open("rb+") as file:
        file.seek(-2 * VOCABULARY, os.SEEK_END)
        file.write(bytes(2 * VOCABULARY))
    failing = measure(*command, status=1)
    show("compare, last row wrong", failing, f"{failing.seconds / reading.seconds:.1f}x the time")
    if json.loads(failing.output)["worst"][0]["position"] != rows - 1:
        sys.exit(f"the wrong row was not found:\n{failing.output}")
    actual.unlink()
    expected.unlink()
    peak = max(passing.peak_bytes, failing.peak_bytes)
    return report_target(f"within {MEMORY_TARGET / 1e9} GB", peak <= MEMORY_TARGET)


def check_json_lines(folder: Path) -> bool:
    logits = 3 * np.random.default_rng(0).standard_normal(RECORD_SHAPE)
    record = {"prompt": "text", "tokens": list(range(len(logits))), "logits": logits.round(7).tolist()}
    line = json.dumps(record) + "\n"
    print(f"JSON Lines on both sides, {len(line) / 1e6:.0f} MB a record")
    golden = folder / "golden.jsonl"
    peaks = []
    for count in (FEW_RECORDS, MANY_RECORDS):
        with golden.open("w") as file:
            file.writelines([line] * count)
        run = measure("-m", "logitcheck", "golden", "--golden_logits_path", golden, "--actual", golden)
        show(f"golden, {count} records ({golden.stat().st_size / 1e6:.0f} MB)", run)
        peaks.append(run.peak_bytes)
    return report_target(f"memory grows at most {GROWTH_TARGET}x", peaks[1] <= GROWTH_TARGET * peaks[0])


def write_base_file(path: Path, logits: np.ndarray, chunks: int) -> None:
    """As llama-perplexity does, with the rows of `logits` over and over."""
    top = logits.max(-1, keepdims=True)
    lowest = -16 - np.log(np.exp(logits - top).sum(-1, keepdims=True))
    heads = np.hstack([np.full_like(top, 16 / 65535), lowest])
    codes = np.rint(np.maximum(logits - top + 16, 0) * (65535 / 16)).astype(np.uint16)
    rows = np.hstack([heads.view(np.uint16), codes])
    with path.open("wb") as file:
        file.write(struct.pack("=8s3i", b"_logits_", BASE_CONTEXT, VOCABULARY, chunks))
        file.write(np.arange(chunks * BASE_CONTEXT, dtype=np.int32).tobytes())
        for row in range(chunks * (BASE_CONTEXT // 2 - 1)):
            file.write(rows[row % len(rows)].tobytes())


def stream_base_files(folder: Path, gigabytes: float) -> bool:
    rng = np.random.default_rng(0)
    block = 4 * rng.standard_normal((16, VOCABULARY), dtype=np.float32)
    chunks = int(np.ceil(gigabytes * 1e9 / (BASE_CONTEXT * VOCABULARY)))
    actual, expected = folder / "actual.kld", folder / "expected.kld"
    write_base_file(expected, block, chunks)
    write_base_file(actual, block + 0.002 * rng.standard_normal(block.shape, dtype=np.float32), chunks)
    print(f"Two base files of {actual.stat().st_size / 1e9:.2f} GB, {chunks} chunks of {BASE_CONTEXT} tokens")
    show("import torch", bare := measure("-c", "import torch"))
    commands: dict[str, tuple[object, ...]] = {
        "compare": (actual, expected),
        "golden": ("--golden-logits-path", expected, "--actual", actual),
        "rank": (actual, "--reference", expected),
    }
    extras = []
    for name, arguments in commands.items():
        run = measure("-m", "logitcheck", name, *arguments)
        extras.append(run.peak_bytes - bare.peak_bytes)
        show(name, run, f"{extras[-1] / 1e6:.0f} MB more")
    return report_target(f"within {BASE_TARGET / 1e6:.0f} MB more", max(extras) <= BASE_TARGET)


def report_target(target: str, is_met: bool) -> bool:
    print(f"  target, {target}: {'met' if is_met else 'MISSED'}")
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0, help="size of each safetensors file")
    parser.add_argument("--base-gigabytes", type=float, default=1.0, help="size of each base file")
    parser.add_argument("--folder", help="where to make the temporary folder; it must be on a disk")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        met = [compare_tensor_files(Path(folder), args.gigabytes), check_json_lines(Path(folder))]
        met.append(stream_base_files(Path(folder), args.base_gigabytes))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
