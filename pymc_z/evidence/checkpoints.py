"""A file that keeps each block of a final run as it ends.

It is an SQLite database, whose transactions leave it whole wherever a process is killed. Searches and pilots
are not stored: they are run again from the same seed, and lead to the same final run.
"""

import io
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pymc_z.errors import InputError, quoted

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"pm_z")
_OPAQUE = "model or data", "random_seed"


class Checkpoint:
    """Blocks are filed under a digest of their run, which takes in that of the ``model``."""

    def __init__(self, connection: sqlite3.Connection, seed: list[int], model: str) -> None:
        self._connection, self.seed, self.model, self._resumed = connection, seed, model, 0
        self._held = connection.execute("SELECT count(*) FROM blocks").fetchone()[0]

    @property
    def notes(self) -> list[str]:
        if self._resumed:
            return [f"{self._resumed:,} particles were read from the checkpoint."]
        unused = (
            "The checkpoint's blocks were kept but not used, as this call led to another run. Its model, "
            "trace or reference differs, or the release of pymc_z, or the processor."
        )
        return [unused] if self._held else []

    def read(self, run: str, first: int, count: int) -> tuple[Any, ...] | None:
        query = "SELECT arrays FROM blocks WHERE run = ? AND first = ? AND count = ?"
        row = self._connection.execute(query, (run, first, count)).fetchone()
        self._resumed += count if row else 0
        return row and tuple(np.load(io.BytesIO(row[0])).values())

    def write(self, run: str, first: int, count: int, arrays: tuple[Any, ...]) -> None:
        np.savez(packed := io.BytesIO(), *arrays)
        row = run, first, count, packed.getvalue()
        self._connection.execute("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?, ?)", row)


@contextmanager
def opened(
    path: Any, settings: Mapping[str, Any], model: str, seed: list[int], seed_is_given: bool
) -> Iterator[Checkpoint]:
    """A file with no blocks takes these ``settings`` and this ``seed``. Any other must agree with them."""
    place = Path(path).expanduser().absolute() if isinstance(path, str | os.PathLike) else None
    if place is None or place.is_dir() or not place.parent.is_dir():
        raise InputError(f"checkpoint must name a file in a folder that exists; got {path!r}.")
    wanted = {**settings, "random_seed": seed}
    try:
        with closing(sqlite3.connect(place, isolation_level=None)) as connection:
            stored = _settings(connection, path, wanted)
            changed = [name for name in wanted if name not in stored or not _same(stored[name], wanted[name])]
            if changed := [name for name in changed if name != "random_seed" or seed_is_given]:
                had = [f" It had {name}={stored.get(name)!r}." for name in changed if name not in _OPAQUE]
                raise InputError(
                    f"The checkpoint {path} is of a run that differs in {quoted(changed)}.{''.join(had)} "
                    "Repeat that call to resume it, or name another file. pz.pool combines separate runs."
                )
            yield Checkpoint(connection, stored["random_seed"], model)
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} cannot be used as a checkpoint: {error}. Name another file.") from error


def _same(stored: Any, wanted: Any) -> bool:
    if isinstance(stored, float) and isinstance(wanted, float):  # processors round differently
        return bool(np.isclose(stored, wanted, rtol=1e-10, atol=0, equal_nan=True))
    return stored == wanted


def _settings(connection: sqlite3.Connection, path: Any, wanted: Mapping[str, Any]) -> dict[str, Any]:
    def scalar(query: str) -> Any:
        return connection.execute(query).fetchone()[0]

    if not scalar("SELECT count(*) FROM sqlite_master"):
        connection.execute("BEGIN")
        connection.execute(f"PRAGMA application_id = {_APPLICATION}")
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        connection.execute("CREATE TABLE settings (json)")
        connection.execute("CREATE TABLE blocks (run, first, count, arrays, PRIMARY KEY (run, first, count))")
        connection.execute("INSERT INTO settings VALUES (?)", (json.dumps(wanted),))
        connection.execute("COMMIT")
    if scalar("PRAGMA application_id") != _APPLICATION:
        raise InputError(f"{path} is not a checkpoint of pymc_z. Name another file.")
    if scalar("PRAGMA user_version") > FORMAT_VERSION:
        raise InputError(f"The checkpoint {path} was written by a later release. Upgrade pymc_z.")
    if not scalar("SELECT count(*) FROM blocks"):
        connection.execute("UPDATE settings SET json = ?", (json.dumps(wanted),))
    return json.loads(scalar("SELECT json FROM settings"))
