"""Progress bars, with the estimate so far and the time left; and a word while compiling."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from threading import Lock

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.table import Column
from rich.text import Text

from pymc_z.runtime import limits
from pymc_z.runtime.so_far import SoFar


def _clock_face(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(max(seconds, 0.0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class _Status(ProgressColumn):
    """It is drawn on rich's own thread, where no context variable is set."""

    def __init__(self, call: limits.Call) -> None:
        super().__init__(Column(no_wrap=True))
        self.call, self.record = call, SoFar()

    def render(self, task: Task) -> Text:
        return Text("  ".join(filter(None, [self._estimate(), self._time(task)])))

    def _estimate(self) -> str:
        if (best := self.record.best) is None or self.record.shift is None:
            return ""
        log_z = best.log_z + self.record.shift
        if best.guess:  # the log of a mean of a few weights is low
            return f"log Z ≳ {log_z:.4g}"
        if best.se == math.inf:
            return f"log Z ≈ {log_z:.1f}"
        places = min(max(-math.floor(math.log10(best.se or 1.0)), 2), 6)
        return f"log Z = {log_z:.{places}f} ± {best.se:.{places}f}"

    def _time(self, task: Task) -> str:
        """By the stage's own pace if it has a length, and otherwise the most that the limits allow."""
        most, pace = self.call.seconds_left, task.time_remaining
        if pace is not None:
            return f"{_clock_face(min(pace, most))} left"
        return f"≤ {_clock_face(most)} left" if most < math.inf else _clock_face(task.elapsed or 0.0)


_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_screen = Lock()  # bars would overwrite each other, and each put back the other's sys.stdout


@contextmanager
def showing(enabled: bool) -> Iterator[None]:
    """Show the stages begun inside this block, on standard error, and clear them at its end."""
    if not enabled or _display.get() is not None:
        yield
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(20), _Status(limits.call())
    console = Console(stderr=True)
    with ExitStack() as stack:
        if drawn := (console.is_terminal or console.is_jupyter) and _screen.acquire(blocking=False):
            stack.callback(_screen.release)
        bar = Progress(*columns, console=console, transient=True, disable=not drawn)
        stack.callback(_display.reset, _display.set(stack.enter_context(bar)))
        yield


def follow(record: SoFar) -> None:
    """Show this record's estimate, unless the bar has one already."""
    if (bar := _display.get()) and isinstance(status := bar.columns[-1], _Status) and not status.record.best:
        status.record = record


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
