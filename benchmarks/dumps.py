"""Time and peak memory of `logitcheck dumps`, beside a process that only loads and sums the same files.

Each command runs in a process of its own, with the files in the page cache. This one never imports torch:
a child's peak starts from its parent's. The files go in a temporary folder and are deleted. Exits with 1
if a target is missed.
"""

import argparse
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

from large_files import Run, measure, report_target, show

RANKS = 2
TIME_TARGET = 2.0
MEMORY_TARGET = 1.2e9
FEW_NAMES, MANY_NAMES = 250, 2500
# Ten times the files may cost this much more, start-up aside.
GROWTH_TARGET = 13.0

LOAD_AND_SUM = """
import pathlib, sys, torch
for path in pathlib.Path(sys.argv[1]).glob("*/*.pt"):
    torch.load(path, weights_only=True, mmap=sys.argv[2] == "mapped")["value"].sum()
"""


def write_dumps(folder: Path, names: int, shape: tuple[int, int], logits: tuple[int, int] | None) -> None:
    """Both sides at TP 2, in bfloat16. `shape` is one rank's; the target has 1% of noise."""
    import torch

    torch.manual_seed(0)
    groups = [([f"model.layers.{layer}.output" for layer in range(names)], "t h(tp)", shape)]
    if logits:
        groups.append((["logits"], "t v(tp)", (logits[0], logits[1] // RANKS)))
    for side in ("baseline", "target"):
        (folder / side).mkdir(parents=True)
    for rank in range(RANKS):
        index = 0
        for group, dims, size in groups:
            exact = 3 * torch.randn(size)
            values = {"baseline": exact.bfloat16(), "target": (exact + 0.03 * torch.randn(size)).bfloat16()}
            meta = {"dims": dims, "sglang_parallel_info": {"tp_rank": rank, "tp_size": RANKS}}
            for name in group:
                index += 1
                for side, value in values.items():
                    path = folder / side / f"step=0___rank={rank}___dump_index={index}___name={name}.pt"
                    torch.save({"value": value, "meta": meta}, path)


def prepare(folder: Path, names: int, shape: tuple[int, int], logits: tuple[int, int] | None = None) -> None:
    writer = multiprocessing.Process(target=write_dumps, args=(folder, names, shape, logits))
    writer.start()
    writer.join()


def fastest(repeats: int, *arguments: object) -> Run:
    runs = [measure(*arguments) for _ in range(repeats)]
    return min(runs)._replace(peak_bytes=max(run.peak_bytes for run in runs))


def compare(folder: Path, bundles: int, repeats: int) -> Run:
    sides = "--baseline-path", folder / "baseline", "--target-path", folder / "target"
    run = fastest(repeats, "-m", "logitcheck", "dumps", *sides, "--report-path", "")
    if not run.output.rstrip().endswith(f"; {bundles:,} passed"):
        sys.exit(f"{bundles} bundles should have passed:\n{run.output}")
    return run


def large_tensors(folder: Path, repeats: int) -> bool:
    prepare(folder, 64, (2048, 2048), (512, 151936))
    size = sum(path.stat().st_size for path in (folder / "target").iterdir())
    print(f"{size / 1e9:.2f} GB a side: 64 names of [2048, 2048] a rank, and [512, 151936] logits")
    floors = {how: fastest(repeats, "-c", LOAD_AND_SUM, folder, how) for how in ("read", "mapped")}
    for how, floor in floors.items():
        show(f"load ({how}) and sum", floor)
    run = compare(folder, 65, repeats)
    ratio = run.seconds / min(floors.values()).seconds
    show("logitcheck dumps", run, f"{ratio:.2f}x the faster")
    shutil.rmtree(folder)
    in_time = report_target(f"at most {TIME_TARGET}x the time", ratio <= TIME_TARGET)
    return report_target(f"within {MEMORY_TARGET / 1e9} GB", run.peak_bytes <= MEMORY_TARGET) and in_time


def many_files(folder: Path, repeats: int) -> bool:
    print("Small files, [8, 16] a rank")
    seconds = []
    for names in (1, FEW_NAMES, MANY_NAMES):
        prepare(folder, names, (8, 16))
        run = compare(folder, names, repeats)
        show(f"{RANKS * names} files a side", run)
        seconds.append(run.seconds)
        shutil.rmtree(folder)
    start_up, few, many = seconds
    growth = (many - start_up) / (few - start_up)
    print(f"  ten times the files: {many / few:.1f}x the time, or {growth:.1f}x without start-up")
    return report_target(f"at most {GROWTH_TARGET}x", growth <= GROWTH_TARGET)


def main() -> int:
    parts = {"large": large_tensors, "many": many_files}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, help="run one part")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest of this many runs counts")
    parser.add_argument("--folder", help="where to make the temporary folder; it needs 2.5 GB")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        met = [
            part(Path(folder, name), args.repeats)
            for name, part in parts.items()
            if args.only in (None, name)
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
