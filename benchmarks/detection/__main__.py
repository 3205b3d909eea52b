"""Run the detection benchmark: python -m benchmarks.detection

Weights and logits are cached, so a run that is stopped goes on where it left off. Delete the cache after
changing a model or a variant.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

from .rules import EQUAL_WEIGHTS, SEPARATE_TRAINING, WITH_A_BASELINE
from .runs import TRAINING_STEPS, Runs
from .scoring import Case, meets_the_aims, noise_table, run_cases, score_table
from .subjects import DTYPES, SUBJECTS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--cache", type=Path, default=Path("build/detection"), help="takes about 10 GB")
    parser.add_argument(
        "--short", action="store_true", help="only equal weights and a baseline; exit with 1 on a mistake"
    )
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)

    rules = {WITH_A_BASELINE: EQUAL_WEIGHTS[WITH_A_BASELINE]} if options.short else EQUAL_WEIGHTS
    cases: list[Case] = []
    for name in options.models:
        runs = Runs(SUBJECTS[name], options.cache)
        dtypes = [dtype for dtype in runs.subject.dtypes if dtype in options.dtypes]
        for trained, dtype in product((False,) if options.short else (False, True), dtypes):
            # Training needs a dense mini model, and AdamW's epsilon is 0 in float16.
            if not trained or (
                runs.subject.hub_name is None and not runs.subject.has_experts and dtype != "float16"
            ):
                print(f"{name}, {dtype}{', trained apart' * trained}", file=sys.stderr)
                cases += run_cases(runs, dtype, trained, SEPARATE_TRAINING if trained else rules)

    print(f"## Harmless noise\n\n{noise_table(cases)}")
    for trained, held_out in product((False, True), repeat=2):
        chosen = [c for c in cases if c.trained == trained and SUBJECTS[c.subject].held_out == held_out]
        if chosen:
            weights = f"{TRAINING_STEPS} steps of separate training" if trained else "Equal weights"
            models = "held-out models" if held_out else "the models that the defaults were chosen on"
            print(f"\n## {weights}, on {models}\n\n{score_table(chosen)}")
    if options.short and not meets_the_aims(cases):
        sys.exit("with a baseline: a bug was missed, a false alarm raised, or too few causes were right")


if __name__ == "__main__":
    main()
