"""Check an implementation against a golden file from `logitcheck record`, MaxText, llama.cpp or a server.
Flags may be spelled with _ or -."""

import argparse
import os
import sys
from contextlib import redirect_stdout, suppress
from typing import Any

from logitcheck.cli import options
from logitcheck.cli.server_options import add_server_flag, flagged_server
from logitcheck.errors import InputError, as_input_error
from logitcheck.verdict.limits import Limits
from logitcheck.verdict.result import Result

SUMMARY = "check an implementation against a golden file"

_LIMITS = ("atol", "rtol", "max_kl_div", "profile")
_SHARED_LIMITS = ("noise_factor", "baseline_mean_kl", "outlier_rows", "cut_mass", "scale_error")
_RULES = (
    *_LIMITS,
    "skip",
    "token_size",
    "skip_first_token",
    "skip_token_ids",
    "clip_logits_epsilon",
    "top_k",
    "bos_token_id",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "logitcheck golden --golden_logits_path FILE [options]\n"
        "       (--actual FILE | --model NAME_OR_DIR | --callable MODULE:FUNCTION | --server URL)"
    )
    parser.add_argument(
        "--golden-logits-path",
        required=True,
        metavar="FILE",
        help="the golden file, which must have token ids",
    )
    candidate = parser.add_argument_group("the candidate").add_mutually_exclusive_group()
    candidate.add_argument("--actual", metavar="FILE", help="another golden file, or MaxText's saved output")
    candidate.add_argument("--model", metavar="NAME_OR_DIR", help="a Hugging Face causal language model")
    candidate.add_argument(
        "--callable", metavar="MODULE:FUNCTION", help="takes a list of token ids, returns their logits"
    )

    limits = parser.add_argument_group(
        "limits", "With none given, the baseline decides, or else the less precise side's profile."
    )
    limits.add_argument(
        "--baseline", metavar="FILE", help="a trusted run at the candidate's precision, as a golden file"
    )
    number: dict[str, Any] = {"type": options.non_negative, "metavar": "X"}
    limits.add_argument("--max-kl-div", **number, help="KL(golden || actual) is below X at every position")
    limits.add_argument("--atol", **number, help="every logit is within atol + rtol * |golden|")
    limits.add_argument("--rtol", **number, help="goes with --atol (default: 1e-5)")
    limits.add_argument(
        "--clip-logits-epsilon", **number, help="raise smaller probabilities to X on both sides before the KL"
    )
    options.add_profile(limits)
    options.add_limits(limits, _SHARED_LIMITS)
    options.add_gap_options(limits, "baseline", "ids", "filters", "window")

    positions = parser.add_argument_group("positions")
    positions.add_argument(
        "--token-size", type=int, metavar="N", help="compare only the first N; 0 means all"
    )
    positions.add_argument("--skip-first-token", action="store_true", help="leave out position 0")
    skipped = "leave out the positions whose input is one of these tokens"
    positions.add_argument("--skip-token-ids", type=int, nargs="+", default=[], metavar="ID", help=skipped)
    bos = "the model's BOS token, for a llama.cpp base file (default: as --model or --server says)"
    positions.add_argument("--bos-token-id", type=int, metavar="ID", help=bos)
    options.add_model_options(parser)
    options.add_top_k(add_server_flag(parser), "asked for")
    output = options.add_output_options(parser)
    output.add_argument("--verbose", action="store_true", help="show every record's top tokens")


def _tokenizer(args: argparse.Namespace) -> Any:
    from logitcheck.runners.models.loading import load_tokenizer

    if args.tokenizer is not None:
        return load_tokenizer(args.tokenizer, trust_remote_code=args.trust_remote_code)
    if args.model is not None and args.server is None:
        # The golden file has the ids, so a model that comes without a tokenizer can still be checked.
        with suppress(InputError):
            return load_tokenizer(args.model, trust_remote_code=args.trust_remote_code)
    return None


def _candidate(args: argparse.Namespace, tokenizer: Any) -> Any:
    from logitcheck.runners.models.building import import_callable
    from logitcheck.runners.models.loading import load_model

    if server := flagged_server(args, tokenizer):
        return server
    if args.model is not None:
        return load_model(args.model, trust_remote_code=args.trust_remote_code, **options.model_options(args))
    if options.model_options(args):
        raise InputError("--dtype, --device and --attn-implementation need --model")
    return args.actual if args.callable is None else import_callable(args.callable)


def run(args: argparse.Namespace) -> Result:
    from logitcheck.checks.golden.check import check_golden
    from logitcheck.report.terminal import progress_bar

    ways = [args.actual, args.callable, args.model if args.server is None else args.server]
    if sum(way is not None for way in ways) != 1:
        raise InputError("exactly one of --actual, --model, --callable and --server is required")
    options.check_outputs(args, [args.golden_logits_path, args.actual, args.baseline])
    # A mistyped name should not wait for a model to load.
    if not os.path.exists(args.golden_logits_path):
        raise InputError(
            f"{args.golden_logits_path or '--golden_logits_path is empty'}: No such file or directory"
        )
    with as_input_error():
        limits = Limits(**{name: getattr(args, name) for name in ("compared_values", *_SHARED_LIMITS)})
    # Whatever the candidate prints must stay out of the report, and above all out of the JSON.
    with redirect_stdout(sys.stderr):
        tokenizer = _tokenizer(args)
        candidate = _candidate(args, tokenizer)
        with progress_bar("Checking") as progress:
            rules = {name: getattr(args, name) for name in _RULES}
            result = check_golden(
                args.golden_logits_path,
                candidate,
                tokenizer=tokenizer,
                progress=progress,
                baseline=args.baseline,
                limits=limits,
                **rules,
            )
    options.show_result(args, result, result.blocks("verbose" if args.verbose else "normal"))
    if result.comparison is not None:
        options.draw(args, result.comparison, result.headline)
    elif args.plot is not None:
        print("No picture was drawn, since no record could be compared.", file=sys.stderr)
    return result
