"""The `logit_golden` fixture, and the options. pytest loads this in every run, so it imports little."""

import hashlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import pytest

from logitcheck.report.page.naming import page_name
from logitcheck.report.text import printable

_PROPERTY = "logitcheck"
_LISTED = 10
_LONGEST_STEM = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("logitcheck").addoption(
        "--logitcheck-update", action="store_true", help="record the goldens of logit_golden, not check them"
    )
    parser.getgroup("logitcheck").addoption(
        "--logitcheck-html", type=page_name, metavar="FILE.html", help="write the run's failures as one page"
    )
    parser.addini("logitcheck_golden_dir", "folder of goldens, relative to each test file", default="goldens")


def pytest_configure(config: pytest.Config) -> None:
    if (path := config.getoption("logitcheck_html")) is not None:
        from logitcheck.testing.page import FailurePage, FailureRenderer

        config.pluginmanager.register(FailureRenderer())
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(FailurePage(config.invocation_params.dir / path))


class LogitGolden:
    """Checks logits against the fingerprint stored for one test."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._test = request.node
        self._update: bool = request.config.getoption("logitcheck_update")
        beside, setting = request.path.parent, request.config.getini("logitcheck_golden_dir")
        root = Path(os.path.abspath(beside / setting))
        self._folder = self._old_folder = root / request.path.stem
        if not root.is_relative_to(beside):  # other folders' tests may share it, under the same file name
            parts = Path(os.path.relpath(beside, request.config.rootpath)).parts
            self._folder = root.joinpath(*(part.replace("..", "_up") for part in parts), request.path.stem)
        self._used: set[str | None] = set()

    def __call__(self, logits: Any, name: str | int | None = None, **options: Any) -> None:
        """Check `logits`, or a fingerprint of them. `options` are those of `logitcheck.compare`.

        A test that checks more than once gives each check a `name`.
        """
        __tracebackhide__ = True
        from logitcheck.formats.fingerprint import Fingerprint
        from logitcheck.logits.comparison import compare
        from logitcheck.logits.fingerprint import fingerprint

        name = None if name is None else str(name)
        if name in self._used:
            pytest.fail("logit_golden was called twice in one test: give each call its own name=")
        self._used.add(name)
        path = self._path(name)
        if not (self._update or path.exists()) and (old := self._old_folder / path.name).exists():
            Fingerprint.load(old).save(path)  # not moved: tests of one name in other folders may need it too
            warnings.warn(f"copied the golden {old} to {path}: keep that, and delete the first", stacklevel=2)
        if not self._update and not path.exists():
            self._note(name, "FAILED: no golden", float("inf"))
            pytest.fail(f"there is no golden at {path}\nRecord it with: pytest --logitcheck-update")

        if not self._update:
            golden = Fingerprint.load(path)
        elif isinstance(logits, Fingerprint):
            golden = logits
        else:
            shared = {key: options[key] for key in ("top_k", "targets") if key in options}
            golden = fingerprint(logits, dtype=(options.get("dtypes") or {}).get("actual"), **shared)
        # Recording compares too, so that NaN, an empty mask or a misspelt limit never replaces a good golden.
        comparison = compare(logits, golden, **options)
        if self._update and comparison.passed:
            golden.save(path)
            self._note(name, "recorded", 0.0)
        else:
            self._note(name, comparison.summary, max(comparison.tightest.usage, float(not comparison)))
        if not comparison.passed:
            verdict = "the logits differ from" if comparison.failures else "not all could be compared with"
            headline = "not recorded as" if self._update else verdict
            raise AssertionError(f"{headline} {path}\n{comparison}")

    def _path(self, name: str | None) -> Path:
        """Each check has a file of its own, so xdist's workers never write the same one."""
        # Not the node id, to which xdist may add the name of a group.
        classes = [node.name for node in self._test.listchain() if isinstance(node, pytest.Class)]
        label = " ".join([*classes, self._test.name, *([] if name is None else [name])])
        stem = re.sub(r"[^a-z0-9_]+", "-", label.lower()).strip("-")[:_LONGEST_STEM]
        if stem != label:  # other labels may give the same stem, or one that differs only in case
            stem += "-" + hashlib.sha256(label.encode(errors="backslashreplace")).hexdigest()[:8]
        return self._folder / f"{stem}.safetensors"

    def _note(self, name: str | None, outcome: str, usage: float) -> None:
        # Properties travel with the test's report, which is how they get from xdist's workers to the summary.
        self._test.user_properties.append((_PROPERTY, {"name": name, "outcome": outcome, "usage": usage}))


@pytest.fixture
def logit_golden(request: pytest.FixtureRequest) -> LogitGolden:
    """Call with logits to check them against this test's golden; --logitcheck-update records it."""
    return LogitGolden(request)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    checks = [
        (report.nodeid, note)
        for reports in terminalreporter.stats.values()
        for report in reports
        if getattr(report, "when", None) == "call"
        for key, note in getattr(report, "user_properties", ())
        if key == _PROPERTY
    ]
    if not checks:
        return
    checks.sort(key=lambda check: (-check[1]["usage"], check[0]))
    shown = checks if config.getoption("verbose") > 0 else checks[:_LISTED]
    terminalreporter.section("logitcheck: nearest to the limit first")
    for test, note in shown:
        terminalreporter.line(printable(test if note["name"] is None else f"{test} ({note['name']})"))
        is_incomplete = note["outcome"].startswith("INCOMPLETE")
        terminalreporter.line(f"  {note['outcome']}", red=note["usage"] > 1, yellow=is_incomplete)
    if len(shown) < len(checks):
        terminalreporter.line(f"... and {len(checks) - len(shown)} more; -v lists them all")
