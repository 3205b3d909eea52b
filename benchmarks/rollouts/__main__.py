"""How many faults get the right side and cause, and how many harmless setups raise an alarm."""

import argparse
import sys
import time
from collections import Counter
from fnmatch import fnmatchcase

import transformers
from benchmarks.ports.torch_bugs import tiny

import logitcheck as lc
from logitcheck.runners.models.loading import load_model, load_tokenizer

from .cases import CASES, arguments_of, outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="for the cases' names, or 'harmless' or 'faults'"
    )
    parser.add_argument(
        "--models", nargs="+", default=["qwen3_moe"], help="llama, qwen3_moe, or a hub's name"
    )
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--in-turn", action="store_true", help="one case for each seed, and not all")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--verbose", action="store_true")
    options, is_met = parser.parse_args(), True
    transformers.logging.disable_progress_bar()
    for kind in options.models:
        model, tokenizer = (
            (load_model(kind), load_tokenizer(kind))
            if "/" in kind
            else (tiny(kind, initializer_range=0.1, bos_token_id=1), None)
        )
        cases = [
            (name, case)
            for name, case in CASES.items()
            if any(
                fnmatchcase(name, one) or one == ("faults" if case.side else "harmless")
                for one in options.patterns
            )
            and (tokenizer or case.fault != "encoded_again")
        ]
        tally = Counter[str]()
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            for name, case in [cases[seed % len(cases)]] if options.in_turn else cases:
                arguments = arguments_of(case, model, tokenizer, seed, options.rows, options.length)
                start = time.perf_counter()
                result = lc.check_rollout(**arguments)
                tally[word := outcome(case, result)] += 1
                gates = " ".join(f"{gate.value:.3g}" for gate in result.gates)
                print(
                    f"{word:11} {name} (seed {seed}, {time.perf_counter() - start:.1f} s): {gates}",
                    flush=True,
                )
                if options.verbose or word not in ("right", "quiet"):
                    print(result, flush=True)
        print(f"{kind}: {', '.join(f'{count} {word.lower()}' for word, count in tally.most_common())}")
        is_met &= not any(map(str.isupper, tally)) and 9 * tally["vague"] <= tally["right"]
    return int(not is_met)


sys.exit(main())
