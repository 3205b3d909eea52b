"""Run a Hugging Face model or a server on some prompts and store its logits or logprobs, for
`logitcheck golden` to check another implementation against."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from logitcheck.cli import options
from logitcheck.cli.server_options import add_server_flag, flagged_server
from logitcheck.errors import InputError

SUMMARY = "store a model's logits, or a server's logprobs, as a golden file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "logitcheck record (--model NAME_OR_DIR | --server URL) -o FILE [options]"
    parser.add_argument("--model", metavar="NAME_OR_DIR", help="a causal language model")
    kinds = ".safetensors for compact fingerprints; .jsonl or .jsonl.gz for all logits, in MaxText's layout"
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help=kinds)
    options.add_top_k(parser, "kept in a fingerprint, or asked of a server")
    options.add_prompts(parser, "three short prompts and a long one")
    options.add_model_options(parser)
    add_server_flag(parser)


def run(args: argparse.Namespace) -> bool:
    from rich.filesize import decimal

    from logitcheck.checks.golden.recording import record_golden, writes_fingerprints
    from logitcheck.formats.atomic import refuse_overwrite
    from logitcheck.logits.comparison import WeakCheckWarning
    from logitcheck.report.terminal import progress_bar
    from logitcheck.report.text import counted, printable
    from logitcheck.runners.models.loading import load_model, load_tokenizer

    if args.model is None and args.server is None:
        raise InputError("one of --model and --server is required (see logitcheck record --help)")
    kind = "fingerprints" if writes_fingerprints(args.output) else "full logits"
    # A golden file may be kept, and recorded again, in the model's folder; the weights must not be hit.
    own_files = [
        file
        for pattern in ("model*.safetensors*", "*config.json", "tokenizer*", "vocab*")
        for folder in filter(None, [args.model, args.tokenizer])
        for file in Path(folder).glob(pattern)
    ]
    refuse_overwrite(args.output, [args.prompts, *own_files])
    prompts = options.given_prompts(args)
    name = args.tokenizer or (args.model if args.server is None else None)
    tokenizer = None if name is None else load_tokenizer(name, trust_remote_code=args.trust_remote_code)
    model: Any = flagged_server(args, tokenizer)
    if model is None:
        model = load_model(
            args.model, trust_remote_code=args.trust_remote_code, **options.model_options(args)
        )
    else:
        kind = f"top {args.top_k} logprobs"
    with progress_bar("Recording") as progress, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", WeakCheckWarning)
        lengths = record_golden(args.output, model, tokenizer, prompts, top_k=args.top_k, progress=progress)
    for warning in caught:
        print(f"Warning: {printable(warning.message)}", file=sys.stderr)
    print(
        f"Wrote {printable(args.output)}: {kind} of {counted(len(lengths), 'prompt')}, "
        f"{counted(sum(lengths), 'token')}, {decimal(Path(args.output).stat().st_size)}"
    )
    return True
