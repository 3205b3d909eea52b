"""Let a running server generate. With --reference, score its text with that model and say whether each
divergence is a near tie or an error. Without, measure the server's own noise: prefill against decoding,
alone and under load."""

import argparse
import sys
from contextlib import redirect_stdout
from typing import Any

from logitcheck.cli import options
from logitcheck.cli.server_options import add_server_options, connect
from logitcheck.errors import InputError
from logitcheck.verdict.result import Result

SUMMARY = "check what a server generates against a model, or against itself"

_LIMITS = ("mean_kl", "p99_kl", "max_kl", "logprob_atol")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "logitcheck server URL [--reference NAME_OR_DIR] [options]"
    parser.add_argument("url", metavar="URL", help="such as http://localhost:8000")
    parser.add_argument("--reference", metavar="NAME_OR_DIR", help="a Hugging Face language model")
    prompts = options.add_prompts(parser, "a few short prompts, and with --reference a long one")
    prompts.add_argument(
        "--max-tokens",
        type=options.positive_int,
        metavar="N",
        help="how many tokens to generate (default: 64, or 32 without --reference)",
    )
    server = add_server_options(parser)
    server.add_argument("--model", metavar="NAME", help="the model's name on a server that has several")
    options.add_top_k(server, "asked for")
    options.add_model_options(parser)
    limits = parser.add_argument_group(
        "limits", "With none given, the reference in bfloat16 is the baseline."
    )
    options.add_profile(limits)
    limits.add_argument(
        "--baseline-dtype",
        choices=options.DTYPES,
        help="the server's precision: the reference, run in it, sets the limits",
    )
    options.add_limits(limits, _LIMITS)
    limits.add_argument(
        "--tie-margin",
        type=options.non_negative,
        metavar="X",
        help="how far below the reference's best token the server's choice may be, in nats",
    )
    options.add_gap_options(limits, "baseline", "filters", "length", "window", "tokenizer", "chat_template")
    output = options.add_output_options(parser)
    output.add_argument("--verbose", action="store_true", help="list every divergence")


def _models(args: argparse.Namespace) -> dict[str, Any]:
    from logitcheck.checks.generation.baseline import in_dtype
    from logitcheck.formats.arrays import LOGIT_DTYPES
    from logitcheck.runners.models.loading import load_model

    reference = load_model(
        args.reference, trust_remote_code=args.trust_remote_code, **options.model_options(args)
    )
    if args.baseline_dtype is None:
        return {"reference": reference}
    return {"reference": reference, "baseline": in_dtype(reference, LOGIT_DTYPES[args.baseline_dtype])}


def run(args: argparse.Namespace) -> Result:
    from logitcheck.checks.generation.check import check_generation
    from logitcheck.checks.generation.noise import measure_noise
    from logitcheck.report.terminal import progress_bar
    from logitcheck.runners.models.loading import load_tokenizer, token_decoder
    from logitcheck.verdict.limits import Limits

    extras = (args.baseline_dtype, args.tie_margin, args.skip, args.plot, *options.model_options(args))
    if args.reference is None and any(extra is not None for extra in extras):
        raise InputError(
            "--baseline-dtype, --tie-margin, --skip, --plot and a model's options need --reference"
        )
    options.check_outputs(args, [args.prompts])
    prompts = options.given_prompts(args)
    shared = {
        "top_k": args.top_k,
        "limits": Limits(**{name: getattr(args, name) for name in ("profile", "compared_values", *_LIMITS)}),
    }
    shared |= {"max_tokens": args.max_tokens} if args.max_tokens else {}
    result: Result
    with redirect_stdout(sys.stderr):  # whatever a model prints must stay out of the report
        name = args.tokenizer or args.reference
        tokenizer = None if name is None else load_tokenizer(name, trust_remote_code=args.trust_remote_code)
        # A baseline runs at the server's precision, so a float16 one says what that is.
        served = "float16" if args.baseline_dtype == "float16" else None
        server = connect(args, args.url, args.model, tokenizer, served)
        models = None if args.reference is None else _models(args)
        with progress_bar("Generating") as progress:
            shared["decode"] = None if tokenizer is None else token_decoder(tokenizer)
            if models is None:
                result = measure_noise(server, prompts, progress=progress, **shared)
            else:
                shared |= {"tie_margin": args.tie_margin, "skip": args.skip, **models}
                result = check_generation(server, prompts=prompts, progress=progress, **shared)
    options.show_result(args, result, result.blocks("verbose" if args.verbose else "normal"))
    options.draw(args, result)
    return result
