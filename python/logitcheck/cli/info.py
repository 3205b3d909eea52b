"""Show the versions in use and what the kernels were built for."""

import argparse

SUMMARY = "show versions and what the kernels were built for"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> bool:
    from logitcheck.harness.environment import describe_environment
    from logitcheck.report.strict_json import to_json
    from logitcheck.report.text import printable

    facts = describe_environment()
    if args.json:
        print(to_json(facts, indent=2))
        return True
    width = max(map(len, facts))
    for name, value in facts.items():
        shown = ", ".join(map(str, value)) if isinstance(value, list | tuple) else value
        print(f"{name:<{width}}  {printable('none' if shown in (None, '') else shown)}")
    return True
