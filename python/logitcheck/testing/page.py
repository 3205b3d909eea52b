"""`pytest --logitcheck-html FILE`: one page for all the failures of a run."""

import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from logitcheck.errors import InputError, reason
from logitcheck.report.page.render import PAGE_BYTES, Failure, article, run_page, write_page
from logitcheck.report.text import printable
from logitcheck.verdict.result import Result

_ARTICLE_BYTES = 400_000
_RESULTS_A_TEST = 3
# xdist sends a report's attributes along with it, and unlike properties they stay out of JUnit files.
_ATTRIBUTE = "logitcheck_articles"


class FailureRenderer:
    """Runs where the tests do, and adds the markup to each failure's report."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        # Before pytest words the failure, which may cut hidden frames from the traceback.
        results = [] if call.excinfo is None else _failed_results(call.excinfo)
        report = (yield).get_result()
        if report.failed and results:
            try:
                articles = [(one.headline, article(one.as_report(), _ARTICLE_BYTES)) for one in results]
            except Exception as error:  # from the test's own `decode`, which must not end the run
                articles = [(f"{results[0].headline} (no report: {reason(error)})", "")]
            setattr(report, _ATTRIBUTE, articles)


class FailurePage:
    """Runs in the main process, to which xdist's workers send their reports."""

    def __init__(self, path: Path) -> None:
        self._path, self._room = path, PAGE_BYTES
        self._tests: set[str] = set()
        self._failures: list[Failure] = []
        self._outcome = ""

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._failures.append(Failure(report.nodeid, "could not be collected", []))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._tests.add(report.nodeid)
        if not report.failed:
            return
        found = vars(report).pop(_ATTRIBUTE, [])
        crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", None) or report.longreprtext
        message = found[0][0] if found else crash.strip().partition("\n")[0]
        articles = [markup for _, markup in found if markup]
        if (size := sum(len(markup.encode()) for markup in articles)) > self._room:
            articles, size, message = [], 0, f"{message} (the page is full)"
        self._room -= size
        self._failures.append(Failure(report.nodeid, printable(message, 300), articles))

    def pytest_sessionfinish(self) -> None:
        failures = sorted(self._failures, key=lambda failure: (not failure.articles, failure.name))
        try:
            write_page(run_page(failures, len(self._tests)), self._path)
            self._outcome = f"logitcheck's page: {self._path}"
        except (InputError, OSError) as error:
            self._outcome = f"logitcheck's page was not written: {reason(error)}"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.line(printable(self._outcome))


def _failed_results(error: pytest.ExceptionInfo[BaseException]) -> list[Result]:
    """Those that the innermost statement is about. A test may hold others, which it expects to fail."""
    for entry in reversed(error.traceback):
        if found := {id(result): result for result in _named_in(entry)}:
            return list(found.values())[:_RESULTS_A_TEST]
    return []


def _named_in(entry: Any) -> list[Result]:
    failed = {name: x for name, x in entry.locals.items() if issubclass(type(x), Result) and not x.passed}
    words = re.findall(r"\w+", str(entry.statement)) if failed and entry.getsource() else []
    # pytest's `assert` keeps the values of its parts under names like @py_assert1.
    return [result for name, result in failed.items() if name in words or name.startswith("@py_assert")]
