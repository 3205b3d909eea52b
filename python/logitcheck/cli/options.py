"""Flags that several commands share, and what the output flags do."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

from logitcheck.formats.atomic import refuse_overwrite
from logitcheck.report.blocks import Block
from logitcheck.report.figures import require_matplotlib
from logitcheck.report.page.naming import page_name
from logitcheck.report.strict_json import as_dict, to_json
from logitcheck.verdict.limits import PROFILES
from logitcheck.verdict.result import Result

DTYPES = ("float32", "bfloat16", "float16")
_LIMIT_HELP = {
    "mean_kl": "the most that the mean over tokens of KL(expected || actual) may be",
    "p99_kl": "the most that the KL's 99th percentile may be",
    "max_kl": "the most that any one token's KL may be",
    "logprob_atol": "the most that a top token's logprob may differ",
    "logprob_rtol": "a further allowance for that, as a share of the logprob",
    "scale_error": "the most that the logits' scale may be shown to differ, as a share",
    "noise_factor": "how many times the baseline's error is allowed (default: 3)",
    "baseline_mean_kl": "how far the baseline itself may be from the reference (default: 0.05)",
    "outlier_rows": "how many tokens may lie far above the baseline's noise, as in a mixture of experts",
    "cut_mass": "the most probability allowed in columns that only one side has (default: 1e-3)",
}


def non_negative(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_profile(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--profile", choices=list(PROFILES), help="the usual limits for this precision")


def add_limits(group: argparse._ArgumentGroup, names: Iterable[str]) -> None:
    for name in names:
        group.add_argument(flag(name), type=non_negative, metavar="X", help=_LIMIT_HELP[name])


def add_gap_options(group: argparse._ActionsContainer, *skips: str) -> None:
    """What may stay unseen without making the result incomplete."""
    share = "the least share of the rows that must be compared (default: all)"
    group.add_argument("--compared-values", type=non_negative, metavar="X", help=share)
    if skips:
        meaning = "leave this unseen on purpose, as an incomplete report suggests"
        group.add_argument("--skip", action="extend", nargs="+", choices=skips, help=meaning)


def add_top_k(group: argparse._ActionsContainer, fate: str) -> None:
    meaning = f"how many of the likeliest tokens are {fate} (default: 20)"
    group.add_argument("--top-k", type=positive_int, default=20, metavar="K", help=meaning)


def add_prompts(parser: argparse.ArgumentParser, default: str) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("prompts", f"The default is {default}.")
    group.add_argument("--prompt", action="extend", nargs="+", metavar="TEXT", help="one or more prompts")
    meaning = "a text file with one prompt a line, or a .json or .jsonl file"
    group.add_argument("--prompts", metavar="FILE", help=meaning)
    return group


def given_prompts(args: argparse.Namespace) -> list[Any] | None:
    from logitcheck.formats.prompts import read_prompts

    return [*(args.prompt or []), *(read_prompts(args.prompts) if args.prompts is not None else [])] or None


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("running a Hugging Face model")
    group.add_argument("--dtype", choices=DTYPES, help="the precision to run it in (default: float32)")
    group.add_argument("--device", help="such as cuda or cuda:1 (default: cpu)")
    group.add_argument("--attn-implementation", metavar="NAME", help="such as eager or sdpa")
    group.add_argument("--tokenizer", metavar="NAME_OR_DIR", help="default: the model's own")
    add_trust_remote_code(group)


def add_trust_remote_code(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--trust-remote-code", action="store_true", help="run the Python code that comes with a model"
    )


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `load_model` that were given."""
    options = {"dtype": args.dtype, "device": args.device, "attention": args.attn_implementation}
    return {name: value for name, value in options.items() if value is not None}


def add_output_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print JSON instead of text")
    group.add_argument("--plot", metavar="FILE.png", help="draw where it goes wrong (also .svg, .pdf)")
    add_html(group)
    return group


def add_html(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--html", type=page_name, metavar="FILE.html", help="write the report as one page")


def check_outputs(args: argparse.Namespace, inputs: Sequence[str | None]) -> None:
    """Refuse a picture or a page that could not be written now, and not after the work."""
    refuse_overwrite(args.html, inputs)
    if args.plot is not None:
        require_matplotlib(args.plot)
        refuse_overwrite(args.plot, inputs)


def show_result(args: argparse.Namespace, result: Result, blocks: list[Block]) -> None:
    from logitcheck.report.terminal import print_report

    if args.json:
        print(to_json(result.to_dict() | as_dict(blocks), indent=2))
    else:
        print_report(blocks)
    write_html(args, result, blocks)


def write_html(args: argparse.Namespace, result: Result, blocks: list[Block]) -> None:
    if args.html is not None:
        from logitcheck.report.page.render import page, write_page

        write_page(page(result.as_report(blocks)), args.html)


def draw(args: argparse.Namespace, result: Result, title: str | None = None) -> None:
    if args.plot is not None:
        from logitcheck.report.plot import plot_blocks

        plot_blocks(result.blocks("verbose"), args.plot, title)
