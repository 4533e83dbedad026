"""A call's wall time, with compiling left out."""

from threading import Lock
from time import monotonic


class Clock:
    """It stands still for as long as any thread has paused it."""

    def __init__(self) -> None:
        self._lock, self._pauses, self._before, self._since = Lock(), 0, 0.0, monotonic()

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._before + (0.0 if self._pauses else monotonic() - self._since)

    def pause(self) -> None:
        with self._lock:
            self._before += 0.0 if self._pauses else monotonic() - self._since
            self._pauses += 1

    def resume(self) -> None:
        with self._lock:
            self._pauses, self._since = self._pauses - 1, monotonic() if self._pauses else self._since
