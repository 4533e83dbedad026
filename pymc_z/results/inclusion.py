"""To be written."""

from typing import Any

import xarray as xr


class Inclusion:
    @classmethod
    def restored(cls, values: dict[str, Any], groups: dict[str, xr.Dataset]) -> "Inclusion":
        raise NotImplementedError
