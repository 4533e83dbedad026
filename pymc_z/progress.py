"""Progress bars, and a word while compiling."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def showing(enabled: bool) -> Iterator[None]:
    """Show the stages begun inside this block, on standard error, and clear them at its end."""
    if not enabled or _display.get() is not None:
        yield
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    console = Console(stderr=True)
    drawn = console.is_terminal or console.is_jupyter
    with Progress(*columns, TimeElapsedColumn(), console=console, transient=True, disable=not drawn) as bar:
        token = _display.set(bar)
        try:
            yield
        finally:
            _display.reset(token)


def stage(description: str, total: float | None = None) -> None:
    """Replace the bar by one for a new stage. With no ``total`` it only pulses."""
    if (bar := _display.get()) is not None:
        for task in bar.task_ids:
            bar.remove_task(task)
        bar.add_task(description, total=total)


def advance(amount: float) -> None:
    if (bar := _display.get()) is not None:
        for task in bar.task_ids:
            bar.advance(task, amount)


def say(message: str) -> None:
    """Print a line that stays, in a log file too."""
    if (bar := _display.get()) is not None:
        bar.console.print(message, markup=False, highlight=False)
