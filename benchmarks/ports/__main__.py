"""Whether a correct model passes on each runner and how long that takes, and how many bugs are placed."""

import argparse
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import transformers

import logitcheck as lc
from logitcheck.runners.models.loading import load_model, load_tokenizer

from .cases import RUNNERS, planted, runner_of
from .torch_bugs import BUGS, tiny


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runners", nargs="+", choices=RUNNERS)
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="or quantised types, such as Q8_0")
    parser.add_argument("--models", nargs="*", default=["llama"], help="llama, qwen3_moe, or a hub's name")
    parser.add_argument("--bugs", nargs="*", help="by default, all; with no name, none")
    parser.add_argument("--spoil", nargs="*", default=[], help="bugs to plant in the weights of --models too")
    parser.add_argument("--verbose", action="store_true")
    options, is_met = parser.parse_args(), True
    sys.path.append(str(Path(__file__).parents[2] / "tests" / "python"))  # for how the engines are started
    transformers.logging.disable_progress_bar()
    for kind, dtype in ((kind, dtype) for kind in options.runners for dtype in options.dtypes):
        with tempfile.TemporaryDirectory() as folder:
            for name in options.models:
                model, tokenizer = (
                    (load_model(name), load_tokenizer(name)) if "/" in name else (tiny(name), None)
                )
                runner = runner_of(kind, model, Path(folder), dtype)
                with runner if hasattr(runner, "__enter__") else nullcontext():
                    start = time.perf_counter()
                    result = lc.check_model(runner, model, tokenizer=tokenizer)
                is_met &= result.passed
                report = result if options.verbose or not result.passed else result.headline
                print(f"{kind} {dtype} {name}, {time.perf_counter() - start:.0f} s: {report}", flush=True)
                for bug in options.spoil:
                    runner = runner_of(kind, BUGS[bug].planted(model), Path(folder), dtype)
                    result = lc.check_model(runner, model, tokenizer=tokenizer)
                    is_met &= BUGS[bug].is_placed(result.expected_module)
                    print(f"  {bug}: in {result.expected_module}: {result.headline}", flush=True)
            cases = []
            for one in planted(kind, Path(folder), dtype, options.bugs) if options.bugs != [] else ():
                cases.append(one)
                if options.verbose or not one.is_placed or one.has_line is False:
                    marks = "placed" if one.is_placed else "NOT PLACED", ", no line" * (one.has_line is False)
                    print(
                        f"  {one.name}: {''.join(marks)} in {one.result.expected_module}:",
                        one.result.headline,
                        flush=True,
                    )
        found, lines = (
            sum(one.result.status == "failed" for one in cases),
            [one.has_line for one in cases if one.has_line is not None],
        )
        is_met &= found == len(cases) or dtype != "float32"
        if cases:
            placed = sum(one.is_placed for one in cases)
            words = f", and the line named for {sum(lines)} of {len(lines)}" * bool(lines)
            print(f"{kind} {dtype}: of {len(cases)} bugs, {found} found, {placed} placed{words}")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
