"""The console that commands print to, and their progress bars."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from logitcheck.report.blocks import Block
from logitcheck.report.lines import lines

_STYLES = {
    "": "",
    "passed": "green",
    "failed": "red",
    "incomplete": "yellow",
    "cause": "bold",
    "warning": "yellow",
    "aside": "dim",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which is a verdict


def print_report(blocks: Iterable[Block]) -> None:
    """Print blocks as text, in colour on a terminal."""
    console = _Console()
    found = lines(blocks, min(max(console.width, 50), 120))
    console.print(Text("\n").join(Text(line, _STYLES[role]) for line, role in found), soft_wrap=True)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `update(done, total)`. The bar shows only while stderr is a terminal, and leaves no trace."""
    console = _Console(stderr=True)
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
