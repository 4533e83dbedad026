"""A file that keeps each block of a final run as it ends.

It is an SQLite database, whose transactions leave it whole wherever a process is killed. Searches and pilots
are not stored: they are run again from the same seed, and lead to the same final run.
"""

import io
import json
import sqlite3
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from pymc_z.errors import InputError, file_to_write, quoted
from pymc_z.runtime import progress

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"pm_z")
_OPAQUE = "model or data", "random_seed"
# How long another program's lock is waited for: before and after the run, and for each of its blocks.
_PATIENT_SECONDS, _BRIEF_SECONDS = 15.0, 0.01


class Checkpoint:
    """Blocks are filed under a digest of their run, which takes in that of the ``model``.

    Once a run has begun, no trouble with the file ends it. What cannot be written is tried again with the
    next block, and what cannot be read is run again.
    """

    def __init__(
        self, connection: sqlite3.Connection, settings: Mapping[str, Any], model: str, held: int
    ) -> None:
        self._connection, self.seed, self.model, self._held = connection, settings["random_seed"], model, held
        self._resumed = self._unreadable = 0
        self._unwritten = deque[Callable[[], None]]()
        self._failure: sqlite3.DatabaseError | None = None
        self._wait_for_locks(_BRIEF_SECONDS)
        if not held:
            self._unwritten.append(partial(_claim, connection, settings))
            self._catch_up()
            if self._failure and not _is_locked(self._failure):
                raise self._failure

    @property
    def notes(self) -> list[str]:
        """For the end of a run, as it first waits to write what is still unwritten."""
        self._wait_for_locks(_PATIENT_SECONDS)
        self._catch_up()
        self._wait_for_locks(_BRIEF_SECONDS)
        notes = []
        if self._unwritten:
            notes.append(f"Some blocks could not be written to the checkpoint ({self._failure}).")
        if self._unreadable:
            notes.append(
                f"{self._unreadable:,} particles were run again, as their blocks in the checkpoint were "
                "damaged or locked."
            )
        if self._resumed:
            notes.append(f"{self._resumed:,} particles were read from the checkpoint.")
        elif self._held and not self._unreadable:
            notes.append(
                "The checkpoint's blocks were kept but not used, as this call led to another run. Its model, "
                "trace or reference differs, or the release of pymc_z, or the processor."
            )
        return notes

    def read(self, run: str, first: int, count: int) -> tuple[Any, ...] | None:
        if not self._held:
            return None
        query = "SELECT arrays FROM blocks WHERE run = ? AND first = ? AND count = ?"
        try:
            row = self._connection.execute(query, (run, first, count)).fetchone()
            arrays = row and _unpacked(row[0], count)
        except Exception:  # SQLite, zipfile and NumPy have many ways to say that bytes are damaged
            self._unreadable += count
            return None
        self._resumed += count if row else 0
        return arrays

    def write(self, run: str, first: int, count: int, arrays: tuple[Any, ...]) -> None:
        def insert() -> None:
            np.savez(packed := io.BytesIO(), *arrays)
            row = run, first, count, packed.getvalue()
            self._connection.execute("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?, ?)", row)

        self._unwritten.append(insert)
        before = self._failure
        self._catch_up()
        if self._failure and not before:
            progress.say(f"The checkpoint cannot be written for now ({self._failure}). The run goes on.")

    def _wait_for_locks(self, seconds: float) -> None:
        self._connection.execute(f"PRAGMA busy_timeout = {round(1000 * seconds)}")

    def _catch_up(self) -> None:
        try:
            while self._unwritten:
                with self._connection:  # commits, or rolls back
                    self._connection.execute("BEGIN EXCLUSIVE")
                    self._unwritten[0]()
                self._unwritten.popleft()
        except sqlite3.DatabaseError as error:
            self._failure = error


def _unpacked(packed: bytes, count: int) -> tuple[Any, ...]:
    # NumPy reads only as far as a header says, and so may stop short of the checksum.
    if zipfile.ZipFile(io.BytesIO(packed)).testzip() is not None:
        raise ValueError("a checksum differs")
    arrays = np.load(io.BytesIO(packed))
    return arrays["arr_0"], arrays["arr_1"].reshape(count), arrays["arr_2"]


def _is_locked(error: sqlite3.DatabaseError) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


@contextmanager
def opened(
    path: Any, settings: Mapping[str, Any], model: str, seed: list[int], seed_is_given: bool
) -> Iterator[Checkpoint]:
    """A file with no blocks takes these ``settings`` and this ``seed``. Any other must agree with them."""
    place, wanted = file_to_write("checkpoint", path), {**settings, "random_seed": seed}
    with ExitStack() as stack:
        try:
            connection = sqlite3.connect(place, timeout=_PATIENT_SECONDS, isolation_level=None)
            stack.callback(connection.close)
            held, stored = _contents(connection, path)
            if held:
                _require_agreement(path, stored, wanted, seed_is_given)
            checkpoint = Checkpoint(connection, stored if held else wanted, model, held)
        except sqlite3.DatabaseError as error:
            remedy = "Close the program that is writing to it" if _is_locked(error) else "Name another file"
            raise InputError(f"{path} cannot be used as a checkpoint: {error}. {remedy}.") from error
        yield checkpoint


def _require_agreement(
    path: Any, stored: Mapping[str, Any], wanted: Mapping[str, Any], seed_is_given: bool
) -> None:
    changed = [name for name in wanted if name not in stored or not _same(stored[name], wanted[name])]
    if changed := [name for name in changed if name != "random_seed" or seed_is_given or name not in stored]:
        had = [f" It had {name}={stored.get(name)!r}." for name in changed if name not in _OPAQUE]
        raise InputError(
            f"The checkpoint {path} is of a run that differs in {quoted(changed)}.{''.join(had)} "
            "Repeat that call to resume it, or name another file. pz.pool combines separate runs."
        )


def _same(stored: Any, wanted: Any) -> bool:
    if isinstance(stored, float) and isinstance(wanted, float):  # processors round differently
        return bool(np.isclose(stored, wanted, rtol=1e-10, atol=0, equal_nan=True))
    return stored == wanted


def _contents(connection: sqlite3.Connection, path: Any) -> tuple[int, dict[str, Any]]:
    """The number of blocks, and their settings. This only reads, so no other reader can hold it up."""

    def scalar(query: str) -> Any:
        return connection.execute(query).fetchone()[0]

    if not scalar("SELECT count(*) FROM sqlite_master"):
        return 0, {}
    if scalar("PRAGMA application_id") != _APPLICATION:
        raise InputError(f"{path} is not a checkpoint of pymc_z. Name another file.")
    if scalar("PRAGMA user_version") > FORMAT_VERSION:
        raise InputError(f"The checkpoint {path} was written by a later release. Upgrade pymc_z.")
    if not (held := scalar("SELECT count(*) FROM blocks")):
        return 0, {}
    try:
        return held, dict(json.loads(scalar("SELECT json FROM settings")))
    except (TypeError, ValueError) as error:
        raise InputError(f"The settings in the checkpoint {path} are damaged. Name another file.") from error


def _claim(connection: sqlite3.Connection, settings: Mapping[str, Any]) -> None:
    connection.execute(f"PRAGMA application_id = {_APPLICATION}")
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    connection.execute("CREATE TABLE IF NOT EXISTS settings (json)")
    connection.execute(
        "CREATE TABLE IF NOT EXISTS blocks (run, first, count, arrays, PRIMARY KEY (run, first, count))"
    )
    if not connection.execute("SELECT count(*) FROM blocks").fetchone()[0]:  # another run may have been first
        connection.execute("DELETE FROM settings")
        connection.execute("INSERT INTO settings VALUES (?)", (json.dumps(settings),))
