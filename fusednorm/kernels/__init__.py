"""The back ends. Each offers the primitives of `contracts.Backend`, and is imported on first use."""

import importlib
from functools import cache
from typing import cast

from fusednorm.kernels import forks
from fusednorm.kernels.contracts import Backend


@cache
def load(name: str) -> Backend:
    with forks.compiling:
        return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
