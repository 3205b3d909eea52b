"""Compare the logits in two files: .safetensors, .pt, .npy, .npz, fingerprints, a server's saved responses
or llama.cpp's files. A side is FILE, FILE:KEY, or its vocabulary shards in column order, as A,B,C or a
quoted pattern like 'rank*.pt'."""

import argparse

from logitcheck.cli import options
from logitcheck.errors import InputError
from logitcheck.report.blocks import Fields
from logitcheck.verdict.result import Result

SUMMARY = "compare the logits in two files"

_SIDES = ("actual", "expected", "baseline")
_READING_OPTIONS = {
    "vocab_size": (options.positive_int, "N", "columns from N on are padding"),
    "scale": (float, "X", "multiply the logits by X"),
    "softcap": (float, "X", "then cap them as X * tanh(logits / X)"),
    "temperature": (float, "X", "then divide them by X"),
}
_LIMITS = (
    *("mean_kl", "p99_kl", "max_kl", "logprob_atol", "logprob_rtol", "scale_error"),
    *("noise_factor", "baseline_mean_kl", "outlier_rows"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "logitcheck compare ACTUAL EXPECTED [options]"
    parser.add_argument("actual", metavar="ACTUAL", help="the logits under test")
    parser.add_argument("expected", metavar="EXPECTED", help="the reference")
    parser.add_argument("--baseline", metavar="SIDE", help="a trusted run at ACTUAL's precision")
    parser.add_argument("--key", help="the tensor to take from each side that names none")
    parser.add_argument(
        "--mask",
        metavar="FILE[:KEY]",
        help="true or 1 for the positions that count; the default key is mask or attention_mask",
    )
    parser.add_argument("--targets", metavar="FILE[:KEY]", help="a token id for each position; never shifted")
    parser.add_argument(
        "--input-ids", metavar="FILE[:KEY]", help="the input tokens, which --html shows as text"
    )

    reading = parser.add_argument_group(
        "reading the logits",
        "These apply to every side. For one side, put its name first, as in --actual-scale, "
        "--expected-softcap or --baseline-vocab-size.",
    )
    for name, (kind, metavar, text) in _READING_OPTIONS.items():
        reading.add_argument(options.flag(name), type=kind, metavar=metavar, help=text)
        for side in _SIDES:
            reading.add_argument(options.flag(f"{side}_{name}"), type=kind, help=argparse.SUPPRESS)

    limits = parser.add_argument_group(
        "limits", "With none given, the baseline decides, or else the profile of the less precise side."
    )
    options.add_profile(limits)
    options.add_limits(limits, _LIMITS)
    options.add_top_k(limits, "compared")
    options.add_gap_options(limits, "baseline", "ids", "filters")

    output = options.add_output_options(parser)
    output.add_argument(
        "--tokenizer", metavar="NAME_OR_DIR", help="show tokens as text, and read responses that name them so"
    )
    options.add_trust_remote_code(output)


def _reading(args: argparse.Namespace, side: str) -> dict[str, float]:
    values = {}
    for name in _READING_OPTIONS:
        own, shared = getattr(args, f"{side}_{name}"), getattr(args, name)
        if own is not None or shared is not None:
            values[name] = shared if own is None else own
    return values


def run(args: argparse.Namespace) -> Result:
    from logitcheck.checks.files.comparison import compare_files
    from logitcheck.formats.locations import locate
    from logitcheck.report.terminal import progress_bar
    from logitcheck.runners.models.loading import load_tokenizer

    if args.baseline is None and any(
        getattr(args, f"baseline_{name}") is not None for name in _READING_OPTIONS
    ):
        raise InputError("options for the baseline need --baseline")
    specs = {name: getattr(args, name) for name in (*_SIDES, "mask", "targets", "input_ids")}
    given = {name: spec for name, spec in specs.items() if spec is not None}
    files = {name: locate(spec, args.key if name in _SIDES else None) for name, spec in given.items()}
    options.check_outputs(args, [location.path for locations in files.values() for location in locations])
    tokenizer = None
    if args.tokenizer is not None:
        tokenizer = load_tokenizer(args.tokenizer, trust_remote_code=args.trust_remote_code)
    with progress_bar("Comparing") as progress:
        result, preface = compare_files(
            files,
            {side: _reading(args, side) for side in _SIDES},
            tokenizer=tokenizer,
            progress=progress,
            top_k=args.top_k,
            **{name: getattr(args, name) for name in ("profile", "skip", "compared_values", *_LIMITS)},
        )
    options.show_result(
        args, result, [*preface, *(block for block in result.blocks() if not isinstance(block, Fields))]
    )
    options.draw(args, result)
    return result
