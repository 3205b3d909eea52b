"""How many correct layouts pass, and how many planted bugs get the right phase and module."""

import argparse
import json
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import logitcheck as lc

from .cases import BUGS, LAYOUTS, Bug, check, is_located, setup_of
from .model import Setup
from .ranks import on_ranks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="for 'layout/bug'; a correct one is 'layout/'"
    )
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--files", action="store_true", help="record each step, and check it from its files")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    cases = [*(Bug(layout, "", "") for layout in LAYOUTS), *BUGS]
    cases = [
        one for one in cases if any(fnmatchcase(f"{one.layout}/{one.name}", own) for own in options.patterns)
    ]
    tally: Counter[str] = Counter()
    for ranks in sorted({LAYOUTS[one.layout].ranks for one in cases}):
        with tempfile.TemporaryDirectory() as folder:
            own = [one for one in cases if LAYOUTS[one.layout].ranks == ranks]
            on_ranks(ranks, partial(_run, own, options, Path(folder)))
            tally.update(json.loads((Path(folder) / "tally").read_text()))
    for name in options.dtypes:
        layouts, right, bugs, found, located = (
            tally[f"{name} {one}"] for one in ("layouts", "right", "bugs", "found", "located")
        )
        print(
            f"{name}: {right} of {layouts} layouts as they should be;",
            f"of {bugs} bugs, {found} found and {located} located",
        )
    is_met = all(tally[f"{name} layouts"] == tally[f"{name} right"] for name in options.dtypes)
    return not (is_met and tally["float32 found"] == tally["float32 bugs"])


def _run(cases: list[Bug], options: argparse.Namespace, folder: Path) -> None:
    tally: Counter[str] = Counter()
    for name, seed, bug in (
        (name, seed, bug) for name in options.dtypes for seed in options.seeds for bug in cases
    ):
        if bug.is_rounding and name != "float32":
            continue
        setup = setup_of(bug.layout, None, getattr(torch, name), bug.name, seed=seed)
        result = _from_files(bug.layout, setup, folder / "run") if options.files else check(bug.layout, setup)
        if result is None or setup.rank:
            continue
        if bug.name:
            marks = {"bugs": True, "found": result.status == "failed", "located": is_located(bug, result)}
        else:
            marks = {"layouts": True, "right": result.status == LAYOUTS[bug.layout].status}
        tally.update(f"{name} {mark}" for mark, holds in marks.items() if holds)
        if options.verbose or not all(marks.values()):
            print(
                f"{'ok  ' if all(marks.values()) else 'MISS'} {name} {seed} {bug.layout}/{bug.name}:",
                result.headline,
                flush=True,
            )
            print(f"{result}\n" * options.verbose, end="", flush=True)
    if not dist.get_rank():
        (folder / "tally").write_text(json.dumps(tally))


def _from_files(layout: str, setup: Setup, folder: Path) -> lc.StepResult | None:
    actual, step = LAYOUTS[layout].build(setup)
    with lc.trace(actual, folder):
        step(actual)
    dist.barrier()
    result = (
        None
        if setup.rank
        else lc.check_step(lc.Trace.load(folder), setup.model(), None, setup.one_device_step)
    )
    dist.barrier()
    return result


if __name__ == "__main__":
    sys.exit(main())
