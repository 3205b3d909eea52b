"""Order candidates by their distance from one reference on a text. Each side is a server's URL (URL#MODEL
where it has several), a golden or llama.cpp base file, or a Hugging Face model (NAME@bfloat16 for another
dtype). Files bring their own tokens; without one, give --text."""

import argparse
import os
import re
import sys
from contextlib import redirect_stdout
from typing import Any

from logitcheck.cli import options
from logitcheck.cli.server_options import add_server_options, connect
from logitcheck.errors import InputError
from logitcheck.verdict.result import Result

SUMMARY = "order quantisations, servers or ports by their KL from a reference"

_LIMITS = ("mean_kl", "p99_kl", "max_kl")
_MODEL = re.compile(r"(.*?)(?:@(float32|bfloat16|float16))?", re.DOTALL)
_DEFAULT_CONTEXT = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "logitcheck rank CANDIDATE [CANDIDATE ...] --reference SIDE [--text FILE] [options]"
    parser.add_argument("candidates", nargs="+", metavar="CANDIDATE", help="the sides to put in order")
    parser.add_argument("--reference", required=True, metavar="SIDE", help="the side that they should match")
    parser.add_argument("--names", nargs="+", metavar="NAME", help="what the report calls the candidates")
    text = parser.add_argument_group("the text")
    text.add_argument("--text", metavar="FILE", help="plain text of any length")
    text.add_argument(
        "--context", type=options.positive_int, metavar="N", help="the tokens in each sequence (default: 512)"
    )
    text.add_argument(
        "--chunks", type=options.positive_int, metavar="N", help="use only the first N sequences"
    )
    options.add_top_k(add_server_options(parser), "asked for")
    options.add_model_options(parser)
    limits = parser.add_argument_group("limits", "They hold for every candidate.")
    options.add_limits(limits, _LIMITS)
    options.add_gap_options(limits)
    options.add_output_options(parser)


def _kind(spec: str) -> str:
    if "://" in spec:
        return "server"
    if spec.lower().endswith(".gguf"):
        raise InputError(f"{spec}: serve it with llama-server, or write its base file with llama-perplexity")
    if os.path.exists(spec) and not os.path.isdir(spec):
        return "file"
    if spec.lower().endswith((".kld", ".bin", ".json", ".jsonl", ".gz", ".safetensors")):
        raise InputError(f"{spec}: No such file or directory")
    return "model"


def _model(spec: str) -> tuple[str, str | None]:
    match = _MODEL.fullmatch(spec)
    assert match is not None
    return match[1], match[2]


def _open(args: argparse.Namespace, spec: str, tokenizer: Any) -> Any:
    from logitcheck.runners.models.loading import load_model

    if _kind(spec) == "file":
        return spec
    if _kind(spec) == "server":
        url, _, model = spec.partition("#")
        return connect(args, url, model or None, tokenizer, None)
    name, dtype = _model(spec)
    loading = options.model_options(args) | ({"dtype": dtype} if dtype else {})
    return load_model(name, trust_remote_code=args.trust_remote_code, **loading)


def _tokenizer(args: argparse.Namespace, specs: list[str]) -> Any:
    """The first model's, if a text needs one."""
    from logitcheck.runners.models.loading import load_tokenizer

    models = [_model(spec)[0] for spec in specs if _kind(spec) == "model" and args.text is not None]
    name = args.tokenizer or next(iter(models), None)
    return None if name is None else load_tokenizer(name, trust_remote_code=args.trust_remote_code)


def run(args: argparse.Namespace) -> Result:
    from logitcheck.checks.rank.check import rank
    from logitcheck.checks.rank.text import TextChunks
    from logitcheck.report.terminal import progress_bar
    from logitcheck.runners.servers.server import Server
    from logitcheck.verdict.limits import Limits

    specs, names = [args.reference, *args.candidates], args.names or args.candidates
    if len(set(names)) != len(names) or len(names) != len(args.candidates):
        raise InputError("each candidate needs one name of its own; see --names")
    if (args.text is None) != any(_kind(spec) == "file" for spec in specs) or (
        args.context and not args.text
    ):
        raise InputError("give either a stored file, which brings its own tokens, or --text (with --context)")
    if args.context == 1:
        raise InputError("--context must be at least 2")
    options.check_outputs(args, [args.text, *specs])
    if args.text is not None:
        os.stat(args.text)  # a mistyped name should not wait for a model to load
    with redirect_stdout(sys.stderr):  # whatever a model prints must stay out of the report
        tokenizer = _tokenizer(args, specs)
        reference, *candidates = (_open(args, spec, tokenizer) for spec in specs)
        sequences = None
        if args.text is not None:
            encode = (reference if tokenizer is None else tokenizer).encode
            sequences = TextChunks(args.text, encode, args.context or _DEFAULT_CONTEXT, args.chunks)
            for side in (reference, *candidates):
                if isinstance(side, Server):
                    side.check_tokenizer(*sequences.opening)
        with progress_bar("Ranking") as progress:
            result = rank(
                dict(zip(names, candidates, strict=True)),
                reference,
                sequences,
                reference_name=args.reference
                if args.reference not in names
                else f"{args.reference} (reference)",
                top_k=args.top_k,
                most_sequences=args.chunks,
                tokenizer=tokenizer,
                limits=Limits(**{name: getattr(args, name) for name in ("compared_values", *_LIMITS)}),
                progress=progress,
            )
    options.show_result(args, result, result.blocks())
    options.draw(args, result)
    return result
