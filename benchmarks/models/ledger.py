"""Keeping the results of a long run as they come, so that it can be stopped and resumed."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Ledger:
    """One JSON line for each key. To have a case run again, delete its line."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self._known = dict(map(json.loads, lines))

    def result(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = compute()
            if self._path:
                with self._path.open("a") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
        return self._known[key]


def add_ledger_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--resume", type=Path, metavar="FILE", help="keep results here, and skip those it has"
    )
