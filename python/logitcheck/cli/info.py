"""Show the versions in use and what the kernels were built for."""

import argparse
import platform
from importlib import metadata

from logitcheck.report.blocks import Text
from logitcheck.report.lines import as_text
from logitcheck.report.strict_json import to_json

SUMMARY = "show versions and what the kernels were built for"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> bool:
    import torch

    from logitcheck.ops import build_info

    build = build_info()
    facts = {
        "logitcheck": build.pop("version"),
        **build,
        "cpu_threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "platform": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    for package in ("numpy", "transformers", "matplotlib"):
        facts[package] = next((found.version for found in metadata.distributions(name=package)), None)
    shown = {name: ", ".join(value) if isinstance(value, list) else value for name, value in facts.items()}
    lines = [Text(str(value or "none"), label=f"{name:<20}") for name, value in shown.items()]
    print(to_json(facts, indent=2) if args.json else as_text(lines))
    return True
