"""Machine code kept on disk between processes, under a hash of all that it was made from.

A model's module holds its operations and shapes. Its numbers are an input to the code, and never come here.
What is read will be run, so the folder must be this user's alone. Any failure only means compiling again.
"""

import hashlib
import os
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import llvmlite
import numba
import numpy as np
from llvmlite.binding import llvm_version_info
from numba import config
from numba.core.registry import cpu_target
from numba.misc.appdirs import user_cache_dir

VARIABLE, OFF = "PYMC_Z_CACHE_DIR", "off"
_MOST_BYTES = 2**25  # of each kind
_SUFFIX = ".pzcode"

Kind = Literal["models", "kernels"]


def _digest_of_source(package: Path) -> str | None:
    """All of it, as a kernel holds copies of the kernels and constants that it takes from other files."""
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(package):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                digest.update(name.encode() + file.read())
    return digest.hexdigest() if (package / "__init__.py").is_file() else None  # none in a zip or an app


# Read on import: the files may be upgraded under a running process.
_SOURCE = _digest_of_source(Path(__file__).parents[2])
_LIBRARIES = sys.version, np.__version__, numba.__version__, llvmlite.__version__, llvm_version_info


def processor() -> tuple[str, str, str]:
    """The triple, name and features that Numba compiles for, so that its settings hold for models too."""
    return cpu_target.target_context.codegen().magic_tuple()


def key_of(*parts: Any) -> str:
    """For code that this package, on these libraries, makes of ``parts`` for this processor."""
    return hashlib.sha256(repr([_SOURCE, _LIBRARIES, processor(), parts]).encode()).hexdigest()


def _folder(kind: Kind) -> Path | None:
    if (chosen := os.environ.get(VARIABLE, "")).lower() == OFF or not _SOURCE:
        return None
    beside_numba = config.CACHE_DIR and Path(config.CACHE_DIR, "pymc_z")
    folder = Path(chosen or beside_numba or user_cache_dir("pymc_z", False)).expanduser() / kind
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder if _is_private(folder.lstat()) else None


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "getuid"):  # on Windows, where a user's own folder is private already
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(kind: Kind, key: str) -> bytes | None:
    with suppress(OSError, RuntimeError):  # the second, for a user with no home
        if folder := _folder(kind):
            with (path := folder / (key + _SUFFIX)).open("rb") as file:
                seal, code = file.read(32), file.read()
                if not (_is_private(os.fstat(file.fileno())) and seal == _seal(key, code)):
                    return None
            with suppress(OSError):
                os.utime(path)
            return code
    return None


def write(kind: Kind, key: str, code: bytes) -> None:
    """The entries that have gone longest unused make room."""
    with suppress(OSError, RuntimeError):
        if not (folder := _folder(kind)):
            return
        handle, draft = tempfile.mkstemp(_SUFFIX, dir=folder)  # if left by a kill, it too is cleared in time
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_seal(key, code) + code)
            Path(draft).replace(folder / (key + _SUFFIX))
        finally:
            Path(draft).unlink(missing_ok=True)
        entries, total = [(entry.stat(), entry) for entry in folder.glob("*" + _SUFFIX)], 0
        for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
            if (total := total + status.st_size) > _MOST_BYTES:
                entry.unlink()
