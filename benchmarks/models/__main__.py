"""Plant bugs and harmless changes in tiny models, and score `check_model`: python -m benchmarks.models

The method was tuned on some changes in some architectures. The held-out set has all changes in the others.
"""

import argparse
import sys
import warnings
from functools import partial
from itertools import product

import transformers

from .families import FAMILIES
from .ledger import Ledger, add_ledger_option
from .scoring import CHANGES, DTYPES, Case, run_case, score_table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES), metavar="CHANGE")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--in-turn", action="store_true", help="run each case in one of the dtypes, in turn")
    add_ledger_option(parser)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")

    cases, ledger = [], Ledger(options.resume)
    for family, change in product(
        map(FAMILIES.__getitem__, options.families), map(CHANGES.__getitem__, options.changes)
    ):
        turn = (list(FAMILIES).index(family.name) + list(CHANGES).index(change.name)) % len(options.dtypes)
        for dtype in [options.dtypes[turn]] if options.in_turn else options.dtypes:
            key = f"{family.name}, {change.name}, {dtype}"
            is_in_a_set = family.held_out or not change.held_out
            if is_in_a_set and (found := ledger.result(key, partial(run_case, family, change, dtype))):
                cases.append(Case(*found))
                if cases[-1].mistake:
                    print(f"{key}: {cases[-1].mistake}", flush=True)
    print(score_table(cases))
    sys.exit(any(case.is_bug == case.passed for case in cases))


if __name__ == "__main__":
    main()
