"""The file format: a netCDF group for each group of a trace, and the other fields as JSON at the root.

netCDF allows no "/" in a name, so it is written "%2F", and "%" is written "%25".
"""

import json
import os
from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

import xarray as xr

from pymc_z.compat import renamed
from pymc_z.errors import InputError

FORMAT_VERSION = 1


def write(
    path: str | PathLike[str], kind: str, values: Mapping[str, Any], groups: Mapping[str, xr.Dataset]
) -> None:
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: give the name of a file in a folder that exists.")
    tree = xr.DataTree.from_dict({name: _storable(group) for name, group in groups.items()})
    tree.attrs = {"pymc_z_format": FORMAT_VERSION, "pymc_z_kind": kind, "pymc_z_fields": json.dumps(values)}
    with TemporaryDirectory(dir=target.parent, prefix=".pymc_z") as folder:
        draft = Path(folder, "draft.nc")
        tree.to_netcdf(draft, engine="h5netcdf")
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)


def _storable(group: xr.Dataset) -> xr.Dataset:
    """netCDF has no type for Python objects, so such labels are stored as their text."""
    objects = [name for name, labels in group.coords.items() if labels.dtype.kind == "O"]
    group = group.assign_coords({name: [str(label) for label in group[name].to_numpy()] for name in objects})
    return renamed(group, lambda name: name.replace("%", "%25").replace("/", "%2F"))


def damaged(path: str | PathLike[str]) -> InputError:
    return InputError(
        f"{path} is not a whole netCDF file of results: it is truncated, damaged or of another kind. "
        "Copy it again, or compute and save the result again."
    )


def read(path: str | PathLike[str]) -> tuple[str, dict[str, Any], dict[str, xr.Dataset]]:
    """The kind of result, its fields and its groups, all in memory."""
    with open(path, "rb") as file:  # a missing file is Python's own error, not a damaged one
        try:
            with xr.open_datatree(file, engine="h5netcdf") as opened:
                tree = opened.load()
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise damaged(path) from error
    version = tree.attrs.get("pymc_z_format")
    if version is None:
        raise InputError(
            f"{path} was not saved by pymc_z. If it holds a trace, open it with arviz.from_netcdf."
        )
    if not isinstance(version, Integral):
        raise damaged(path)
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade "
            "pymc_z."
        )
    groups = {name: renamed(child.to_dataset(), unquote) for name, child in tree.children.items()}
    try:
        return tree.attrs["pymc_z_kind"], json.loads(tree.attrs["pymc_z_fields"]), groups
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(path) from error
