"""Run the detection benchmark: python -m benchmarks.detection

Weights and logits are cached, so a run that is stopped goes on where it left off. Delete the cache after
changing a model or a variant.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

from .runs import TRAINING_STEPS, Runs
from .scoring import Case, noise_table, run_cases, score_table
from .subjects import SUBJECTS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.detection", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--cache", type=Path, default=Path("build/detection"), help="takes about 5 GB")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)

    cases: list[Case] = []
    for name in options.models:
        runs = Runs(SUBJECTS[name], options.cache)
        for trained, dtype in product((False, True), runs.subject.dtypes):
            # Training needs a mini model, and AdamW's epsilon is 0 in float16.
            if not trained or (runs.subject.hub_name is None and dtype != "float16"):
                print(f"{name}, {dtype}{', trained apart' * trained}", file=sys.stderr)
                cases += run_cases(runs, dtype, trained)

    print(f"## Harmless noise\n\n{noise_table(cases)}")
    for trained, held_out in product((False, True), repeat=2):
        chosen = [c for c in cases if c.trained == trained and SUBJECTS[c.subject].held_out == held_out]
        if chosen:
            weights = f"{TRAINING_STEPS} steps of separate training" if trained else "Equal weights"
            models = "held-out models" if held_out else "the models that the defaults were chosen on"
            print(f"\n## {weights}, on {models}\n\n{score_table(chosen)}")


if __name__ == "__main__":
    main()
