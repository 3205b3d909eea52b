"""See logitcheck at work: a model's bfloat16 copy passes, and three planted bugs are caught. The last is
traced to its line of code. Without --model it trains a tiny transformer, which needs no download."""

import argparse

from logitcheck.cli import options

SUMMARY = "see a bfloat16 copy pass and planted bugs get caught"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME_OR_DIR", help="a Hugging Face causal language model")
    options.add_trust_remote_code(parser)
    parser.add_argument("--plot", metavar="FILE.png", help="draw the lost cache (also .svg, .pdf)")
    parser.set_defaults(html=None)


def run(args: argparse.Namespace) -> bool:
    from logitcheck.demo.show import run_demo

    options.check_outputs(args, [])
    return run_demo(args.model, trust_remote_code=args.trust_remote_code, plot=args.plot)
