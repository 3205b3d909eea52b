"""Run two models on probes made from their configs, and name the first module in which they differ.
With one model, check it against itself: cached against whole, padded against unpadded, batched against alone.

A model is a Hugging Face name or folder, or module:function (also file.py:function) for a function that
returns a torch.nn.Module. ACTUAL may also be a .gguf or .onnx file, or a trace that logitcheck.trace wrote.
--engine, --python or an --expected-... flag without EXPECTED loads ACTUAL a second time."""

import argparse
import json
from pathlib import Path
from typing import Any

from logitcheck.cli import options
from logitcheck.errors import InputError
from logitcheck.verdict.result import Result

SUMMARY = "run two models, and name the first module in which they differ"

_SIDES = ("actual", "expected")
_RUNNERS = {".gguf": "LlamaCppModel", ".onnx": "OnnxModel", "vllm": "VllmModel", "sglang": "SglangModel"}
_SETTINGS = ("dtype", "device", "attention")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "logitcheck models ACTUAL [EXPECTED] [options]"
    parser.add_argument("actual", metavar="ACTUAL", help="the model under test, or a trace of it")
    parser.add_argument("expected", metavar="EXPECTED", nargs="?", help="the reference")
    for side in _SIDES:
        _add_side(parser.add_argument_group(f"running {side}"), side)
    elsewhere = parser.add_argument_group("running actual in another environment")
    elsewhere.add_argument("--engine", choices=["vllm", "sglang"], help="the inference engine to run it on")
    elsewhere.add_argument(
        "--engine-option",
        action="append",
        type=_option,
        default=[],
        metavar="NAME=VALUE",
        help="a keyword for the engine, or for LlamaCppModel or OnnxModel, such as max_model_len=2048",
    )
    elsewhere.add_argument(
        "--python", metavar="PATH", help="that environment's Python, which does not need logitcheck"
    )
    elsewhere.add_argument(
        "--timeout",
        type=options.positive_int,
        metavar="SECONDS",
        help="how long to wait for loading, and for each probe (default: 600)",
    )
    probes = parser.add_argument_group("probes", "A probe is one input, and one way of calling the models.")
    names = "such as short, padded, decode, long or training (default: all)"
    probes.add_argument("--probes", action="extend", nargs="+", metavar="NAME", help=names)
    skipped = "probes, modules, weights or settings to leave out on purpose"
    probes.add_argument("--skip", action="extend", nargs="+", metavar="PATTERN", help=skipped)
    probes.add_argument("--prompt", action="extend", nargs="+", metavar="TEXT", help="also run on this text")
    probes.add_argument(
        "--max-tokens",
        type=options.positive_int,
        metavar="N",
        help="the length of the longest probe (default: 8300)",
    )
    probes.add_argument(
        "--tokenizer", metavar="NAME_OR_DIR", help="default: a model's own; without one, the ids are random"
    )
    options.add_trust_remote_code(probes)
    limits = parser.add_argument_group("limits")
    limits.add_argument(
        "--noise-factor",
        type=options.non_negative,
        metavar="X",
        help="how many times its rounding noise a module's error may be (default: 3)",
    )
    limits.add_argument(
        "--least-floor",
        type=options.non_negative,
        metavar="X",
        help="take a relative error of X as the least that rounding causes",
    )
    output = options.add_output_options(parser)
    output.add_argument("--verbose", action="store_true", help="list every module")


def run(args: argparse.Namespace) -> Result:
    from logitcheck.checks.model.check import check_model
    from logitcheck.checks.model.probes.catalogue import chosen_probes
    from logitcheck.report.terminal import progress_bar
    from logitcheck.runners.models.building import build_model, find_tokenizer
    from logitcheck.runners.models.loading import load_tokenizer

    settings = {side: {name: getattr(args, f"{side}_{name}") for name in _SETTINGS} for side in _SIDES}
    sources = {"actual": args.actual}
    if _is_file(args.actual) and args.expected is None:
        raise InputError(f"{args.actual} needs EXPECTED, the model that it was made from")
    if args.expected is not None or args.python or args.engine or any(settings["expected"].values()):
        sources["expected"] = args.expected or args.actual
    probes = None if args.probes is None else [name for given in args.probes for name in given.split(",")]
    chosen_probes(
        probes, is_self_check=len(sources) == 1, has_inputs=bool(args.prompt)
    )  # before the long wait
    options.check_outputs(args, [])
    trust = {"trust_remote_code": args.trust_remote_code}
    if args.tokenizer is not None:
        tokenizer = load_tokenizer(args.tokenizer, **trust)
    else:
        tokenizer = find_tokenizer([one for one in reversed(sources.values()) if not _is_file(one)], **trust)
    models = [_actual(args, settings["actual"])]
    models += [build_model(sources["expected"], **settings["expected"], **trust)] if len(sources) > 1 else []
    given = {name: getattr(args, name) for name in ("max_tokens", "noise_factor", "least_floor")}
    with progress_bar("Probing") as progress:
        result = check_model(
            *models,
            inputs=args.prompt,
            tokenizer=tokenizer,
            probes=probes,
            skip=args.skip,
            progress=progress,
            **{name: value for name, value in given.items() if value is not None},
        )
    options.show_result(args, result, result.blocks("verbose" if args.verbose else "normal"))
    if result.logits is not None:
        options.draw(args, result.logits)
    return result


def _actual(args: argparse.Namespace, settings: dict[str, Any]) -> Any:
    from logitcheck.runners.models.building import build_model
    from logitcheck.runners.process import Subprocess
    from logitcheck.traces.trace import Trace, is_trace

    if is_trace(args.actual):
        if args.expected is None or args.python or args.engine or any(settings.values()):
            raise InputError(
                f"{args.actual} is a trace: it needs EXPECTED, and cannot be set up or run again"
            )
        return Trace.load(args.actual)
    if args.engine or _is_file(args.actual):
        return _elsewhere(args, {name: value for name, value in settings.items() if value})
    if args.engine_option:
        raise InputError("--engine-option is for --engine, or for a .gguf or .onnx file")
    settings = settings | {"trust_remote_code": args.trust_remote_code}
    if args.python is None:
        if args.timeout is not None:
            raise InputError("--timeout is for --python")
        return build_model(args.actual, **settings)
    settings["attn_implementation"] = settings.pop("attention")
    return Subprocess(
        args.actual, python=args.python, **settings, **({"timeout": args.timeout} if args.timeout else {})
    )


def _elsewhere(args: argparse.Namespace, settings: dict[str, Any]) -> Any:
    import logitcheck

    keywords = dict(args.engine_option) | ({"timeout": args.timeout} if args.timeout else {})
    if args.engine:
        keywords |= {"dtype": settings.pop("dtype")} if "dtype" in settings else {}
        keywords |= {"python": args.python, "trust_remote_code": args.trust_remote_code}
    if settings or (args.python and not args.engine):
        flag = {"attention": "attn-implementation"}.get(name := next(iter(settings), "python"), name)
        raise InputError(f"--{flag} does not apply to {args.engine or args.actual}; see --engine-option")
    kind = getattr(logitcheck, _RUNNERS[args.engine or Path(args.actual).suffix.lower()])
    try:
        return kind(args.actual, **keywords)
    except TypeError as error:
        raise InputError(f"--engine-option: {error}") from error


def _is_file(source: str) -> bool:
    return Path(source).suffix.lower() in _RUNNERS


def _option(text: str) -> tuple[str, Any]:
    """The value is JSON, or else a word."""
    name, is_pair, value = text.partition("=")
    if not (name and is_pair):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name.replace("-", "_"), json.loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return name.replace("-", "_"), value


def _add_side(group: argparse._ArgumentGroup, side: str) -> None:
    def add(flag: str, setting: str, **details: object) -> None:
        flags = [f"--{flag}", f"--actual-{flag}"] if side == "actual" else [f"--expected-{flag}"]
        group.add_argument(*flags, dest=f"{side}_{setting}", **details)  # type: ignore[arg-type]

    add("dtype", "dtype", choices=options.DTYPES, help="default: float32, or the dtype of a function's model")
    add("device", "device", metavar="DEVICE", help="such as cuda or cuda:1")
    add("attn-implementation", "attention", metavar="NAME", help="such as eager or sdpa")
