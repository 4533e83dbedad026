"""Progress bars, and a word while compiling."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from threading import Lock

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_screen = Lock()  # bars would overwrite each other, and each put back the other's sys.stdout


@contextmanager
def showing(enabled: bool) -> Iterator[None]:
    """Show the stages begun inside this block, on standard error, and clear them at its end."""
    if not enabled or _display.get() is not None:
        yield
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    console = Console(stderr=True)
    with ExitStack() as stack:
        if drawn := (console.is_terminal or console.is_jupyter) and _screen.acquire(blocking=False):
            stack.callback(_screen.release)
        bar = Progress(*columns, TimeElapsedColumn(), console=console, transient=True, disable=not drawn)
        stack.callback(_display.reset, _display.set(stack.enter_context(bar)))
        yield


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
