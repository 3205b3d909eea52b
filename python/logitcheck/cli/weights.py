"""Tell whether two checkpoints hold the same weights.

Each is a folder, or a .safetensors, .pt or .npz file. Tensors are paired by their values, so they may be
renamed, fused, split, transposed or rounded to 16 bits.
"""

import argparse

from logitcheck.cli.options import add_html, check_outputs, show_result
from logitcheck.verdict.result import Result

SUMMARY = "tell whether two checkpoints hold the same weights"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("actual", metavar="ACTUAL", help="the checkpoint under test")
    parser.add_argument("expected", metavar="EXPECTED", help="the trusted one")
    parser.add_argument("--previous", metavar="PATH", help="an earlier one, to tell stale from different")
    parser.add_argument("--skip", action="extend", nargs="+", metavar="PATTERN", help="names to leave out")
    output = parser.add_argument_group("output")
    output.add_argument("--verbose", action="store_true", help="list every tensor that differs")
    output.add_argument("--json", action="store_true", help="print JSON instead of text")
    add_html(output)
    parser.set_defaults(plot=None)


def run(args: argparse.Namespace) -> Result:
    from logitcheck.checks.weights.check import check_weights

    check_outputs(args, [args.actual, args.expected, args.previous])
    result = check_weights(args.actual, args.expected, previous=args.previous, skip=args.skip)
    show_result(args, result, result.blocks("verbose" if args.verbose else "normal"))
    return result
