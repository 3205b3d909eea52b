"""The flags that describe an inference server, and the `Server` that they make."""

import argparse
from typing import TYPE_CHECKING, Any

from logitcheck.cli import options
from logitcheck.errors import InputError

if TYPE_CHECKING:
    from logitcheck.runners.servers.server import Server

_APIS = ("vllm", "sglang", "llama.cpp", "tgi", "ollama", "openai")
_OPTIONS = ("api", "api_key", "timeout", "concurrency")


def add_server_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("asking a server")
    group.add_argument("--api", choices=_APIS, help="the kind of server (default: ask it)")
    group.add_argument("--api-key", metavar="KEY", help="default: the variable LOGITCHECK_API_KEY")
    group.add_argument(
        "--timeout",
        type=options.non_negative,
        metavar="SECONDS",
        help="how long to wait for a reply (default: 120)",
    )
    group.add_argument(
        "--concurrency",
        type=options.positive_int,
        metavar="N",
        help="requests to send at a time (default: 4)",
    )
    return group


def connect(
    args: argparse.Namespace, url: str, model: str | None, tokenizer: Any, dtype: str | None
) -> "Server":
    """A server that answers and has the model, so that nothing long is begun in vain."""
    from logitcheck.formats.arrays import LOGIT_DTYPES
    from logitcheck.runners.servers.server import Server

    given = {name: getattr(args, name) for name in _OPTIONS}
    given["dtype"] = dtype and LOGIT_DTYPES[dtype]
    chosen = {name: value for name, value in given.items() if value is not None}
    return Server(url, model=model, tokenizer=tokenizer, **chosen).identify()


def add_server_flag(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """For a command whose model may be a server instead."""
    group = add_server_options(parser)
    meaning = "a running server; --model is then its name there, and --dtype its precision (bfloat16)"
    group.add_argument("--server", metavar="URL", help=meaning)
    return group


def flagged_server(args: argparse.Namespace, tokenizer: Any) -> "Server | None":
    if args.server is None:
        if any(getattr(args, name) is not None for name in _OPTIONS):
            raise InputError("--api, --api-key, --timeout and --concurrency need --server")
        return None
    if args.device or args.attn_implementation:
        raise InputError("--device and --attn-implementation do not apply to a server")
    return connect(args, args.server, args.model, tokenizer, args.dtype)
