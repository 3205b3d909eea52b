"""The `logitcheck` command.

Each command is a module here with `SUMMARY`, `add_arguments(parser)` and `run(args)`, which returns its
`Result` or, if it has none, whether it went well. A command imports what it needs inside `run`, so that
`--help` does not wait for torch.
"""

import argparse
import io
import os
import re
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from logitcheck import __version__
from logitcheck.errors import InputError, SetupError, reason
from logitcheck.report.text import printable

_COMMANDS = ("models", "compare", "golden", "record", "server", "rank", "weights", "dumps", "demo", "info")

# Starts the compiled module's messages about the machine, such as a card that the build does not cover.
_NATIVE_PREFIX = "logitcheck: "

_VERDICTS = {"passed": 0, "failed": 1, "incomplete": 3}
_COULD_NOT_COMPARE = 2
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a flag added later must not change what an old command line means.
    parser = _Parser(
        prog="logitcheck",
        description="Tell whether two implementations of a language model give the same distribution, "
        "and if not, where and why.",
        epilog="Exit status: 0 passed, 1 failed, 2 could not compare, 3 incomplete.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"logitcheck {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _with_dashes(arguments: Sequence[str]) -> list[str]:
    """Spell every flag with dashes, so that `--max_kl_div` and `--max-kl-div` are one flag."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flag = re.compile(r"^--[\w-]+(?==|$)")
    respelled = [flag.sub(lambda name: name[0].replace("_", "-"), argument) for argument in arguments[:end]]
    return [*respelled, *arguments[end:]]


def _complain(message: str) -> int:
    print(f"logitcheck: error: {printable(message)}", file=sys.stderr)
    return _COULD_NOT_COMPARE


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a token need not fit the terminal's encoding
    try:
        try:
            args = _build_parser().parse_args(_with_dashes(sys.argv[1:] if argv is None else argv))
        except SystemExit:  # after --help or --version
            return 0
        outcome = args.run(args)
        sys.stdout.flush()
    except (InputError, SetupError) as error:
        return _complain(str(error))
    except BrokenPipeError:
        # The reader left, as `head` does. Keep Python's own last flush from complaining as well.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _COULD_NOT_COMPARE
    except OSError as error:
        return _complain(f"{error.filename}: {reason(error)}" if error.filename else reason(error))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BaseException as error:
        if isinstance(error, RuntimeError) and str(error).startswith(_NATIVE_PREFIX):
            return _complain(reason(error).removeprefix(_NATIVE_PREFIX))
        # Python would exit with 1, or with whatever a user's model passed to sys.exit: both read as verdicts.
        traceback.print_exc()
        return _complain(f"unexpected {type(error).__name__}: {reason(error)}")
    return int(not outcome) if isinstance(outcome, bool) else _VERDICTS[outcome.status]
