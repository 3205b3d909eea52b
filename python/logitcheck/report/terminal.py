"""The console that commands print to, and their progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which is a verdict


def make_console(*, stderr: bool = False) -> Console:
    """A console that reads no markup or emoji codes in strings. Style text with `rich.text.Text`."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_report(report: str) -> None:
    """Print plain text as it is, with its verdicts in colour on a terminal."""
    text = Text(report)
    text.highlight_regex(r"\bPASS(ED)?\b", "bold green")
    text.highlight_regex(r"\bFAIL(ED)?\b", "bold red")
    make_console().print(text, soft_wrap=True)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `update(done, total)`. The bar shows only while stderr is a terminal, and leaves no trace."""
    console = make_console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.file.isatty(),
    ) as progress:
        task = progress.add_task(description, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
