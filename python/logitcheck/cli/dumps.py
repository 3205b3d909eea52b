"""Compare two directories of tensor dumps, and name the first place where they diverge.

The dumps come from SGLang's dumper or from logitcheck.Dumper; the two runs may have different parallel
layouts. The flags of SGLang's comparator work as they are.
"""

import argparse
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from logitcheck.checks.dumps.presets import GROUPINGS, PRECISIONS, PRESETS, TOKEN_ALIGNERS
from logitcheck.cli.options import add_html, write_html
from logitcheck.errors import InputError, reason
from logitcheck.formats.atomic import atomic_path, refuse_overwrite
from logitcheck.report.text import printable
from logitcheck.verdict.result import Result

SUMMARY = "find the first layer at which two directories of tensor dumps diverge"

_REPORT_NAME = "comparator_report.jsonl"
_START_HELP = "the first step to compare (default 0); of runs with unlike steps, only the target is cut"
_PRESETS_HELP = "sglang_dev joins ranks, sglang_megatron ranks and steps, raw neither; later flags win"


class _Preset(argparse.Action):
    """A preset stands for flags in its place, so it undoes those that came before it."""

    def __call__(self, _: object, args: argparse.Namespace, name: Any, option_string: object = None) -> None:
        args.preset, args.grouping, args.grouping_skip_keys = name, None, None
        if PRESETS[name].token_aligner != "none":
            args.token_aligner = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to compare").add_argument
    add(
        "--baseline-path",
        required=True,
        metavar="DIR",
        help="the dumps of the trusted run, or a directory with one subdirectory of dumps",
    )
    add("--target-path", required=True, metavar="DIR", help="the dumps of the run under test")
    add("--start-step", type=int, metavar="N", help=_START_HELP)
    add("--end-step", type=int, metavar="N", help="the last step to compare (default 1000000)")
    add("--filter", metavar="REGEX", help="compare only the target files whose file name contains this")
    add("--match-by-value", action="store_true", help="pair tensors whose names differ by what they hold")
    add("--trust-pickle", action="store_true", help="let the files run code while they load")
    add("--device", help="where to compute the differences: cpu (default) or cuda")

    add = parser.add_argument_group("how files make tensors").add_argument
    add("--grouping", choices=GROUPINGS, help="logical (default) joins ranks and steps; raw does not")
    add(
        "--grouping-skip-keys",
        nargs="*",
        metavar="KEY",
        help="the tags that may differ within a bundle (default: rank, step and recompute_status)",
    )
    add("--preset", choices=PRESETS, action=_Preset, help=_PRESETS_HELP)
    add(
        "--token-aligner",
        choices=TOKEN_ALIGNERS,
        help="concat_steps (default) joins each run's steps; smart pairs tokens by their dumped input_ids",
    )
    for side, whose in ("", "both sides'"), ("-baseline", "the baseline's"), ("-target", "the target's"):
        add(
            f"--override{side}-dims",
            action="append",
            metavar="REGEX:DIMS",
            help=f"replace {whose} dims for the names that contain REGEX; the first rule that applies wins",
        )
    add(
        "--override-config",
        metavar="YAML",
        help="a file of such rules, of at most 1 MiB, which apply after the flags",
    )

    add = parser.add_argument_group("what passes").add_argument
    add(
        "--diff-threshold",
        nargs="+",
        metavar="VALUE",
        help="the largest rel_diff (by default it follows the precision; SGLang's is 1e-3), or pairs of "
        "REGEX PREDICATE, such as 'moe_.*' 'rel <= 0.01 or max_abs <= 1e-3'",
    )
    add("--precision", choices=PRECISIONS, help="what the runs computed in, if the dumps do not show it")
    add("--logits", metavar="REGEX", help="names that hold logits, besides tensors with the dim v")
    add("--max-kl", type=float, metavar="KL", help="judge logits by their largest KL instead of rel_diff")
    add(
        "--noise-path",
        metavar="DIR",
        help="a third, trusted run at the target's precision, whose errors set the limits",
    )
    add("--noise-factor", type=float, metavar="X", help="how many times that run's errors pass (default 3)")
    add(
        "--compared-values",
        type=float,
        metavar="SHARE",
        help="accept missing values and tokens, if this share is compared on each side: of all values, of "
        "the float tensors, of the gradients, and of the outputs",
    )
    add("--strict", action="store_true", help="fail on anything that was not seen, warned of or excused")
    add(
        "--allow-skipped-pattern",
        "--allow-skip-pattern",
        metavar="REGEX",
        help="whole names to leave out; any other target value that is skipped then fails the run",
    )
    add("--allow-failed-pattern", metavar="REGEX", help="whole names that may fail")

    add_html(output := parser.add_argument_group("output"))
    add = output.add_argument
    add("--output-format", choices=("text", "json"), default="text", help="json prints one record a line")
    add(
        "--verbosity",
        choices=("minimal", "normal", "verbose"),
        default="normal",
        help="how much the text report shows",
    )
    add(
        "--report-path",
        metavar="FILE",
        help=f"where to write the records as JSON Lines (default TARGET/{_REPORT_NAME}; '' for nowhere)",
    )
    add("--tokenizer", metavar="NAME", help="a Hugging Face tokenizer, to show the input ids as text")
    add("--viz-bundle-details", action="store_true", help="draw a picture of each bundle")
    add("--viz-output-dir", metavar="DIR", help="where those go (default /tmp/comparator_viz/)")
    add("--visualize-per-token", metavar="PNG", help="draw rel_diff for each bundle and token")


def run(args: argparse.Namespace) -> Result:
    from logitcheck.checks.dumps.check import compare_directories
    from logitcheck.checks.dumps.options import Options
    from logitcheck.report.strict_json import to_json
    from logitcheck.report.terminal import print_report, progress_bar

    given = {field.name: getattr(args, field.name, None) for field in fields(Options)}
    options = Options(**{name: value for name, value in given.items() if value is not None})
    if args.report_path and args.report_path.endswith(".pt"):
        raise InputError(f"--report-path {args.report_path}: that is the name of a dump; use .jsonl")
    refuse_overwrite(args.report_path or None, [args.override_config])
    refuse_overwrite(args.html, [args.override_config])
    with progress_bar("Comparing") as progress:
        result = compare_directories(args.baseline_path, args.target_path, options, progress)

    records = result.records()
    records[0]["config"] |= {
        name: getattr(args, name) for name in ("output_format", "verbosity", "report_path")
    }
    jsonl = "".join(to_json(record) + "\n" for record in records)
    if args.output_format == "json":
        sys.stdout.write(jsonl)
    else:
        print_report(result.blocks(args.verbosity))
    if args.report_path:
        _write_report(Path(args.report_path), jsonl)
    elif args.report_path is None:
        _write_default_report(result.target.path / _REPORT_NAME, jsonl)
    write_html(args, result, result.blocks(args.verbosity))
    return result


def _write_report(path: Path, jsonl: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(jsonl)
    print(f"Report: {printable(path)}", file=sys.stderr)


def _write_default_report(path: Path, jsonl: str) -> None:
    """Nobody asked for this place, so the run does not depend on it, and a link there is not followed."""
    try:
        if path.is_symlink():
            raise InputError(f"{path}: it is a symbolic link")
        _write_report(path, jsonl)
    except (InputError, OSError) as error:
        note = f"Note: the report was not written ({reason(error)}); --report-path can put it elsewhere"
        print(printable(note), file=sys.stderr)
