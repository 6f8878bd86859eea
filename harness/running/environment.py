"""What a run ran on."""

import contextlib
import functools
import os
import platform
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from .. import __version__
from ..core.records import Cell, Run

_PACKAGES = (
    *("numpy", "mpmath", "hypothesis", "ml_dtypes"),
    *("scipy", "torch", "jax", "onnxruntime", "triton"),
)


def run_of(cells: Iterable[Cell]) -> Run:
    return Run(versions(), hardware(), tuple(cells))


@functools.cache
def versions() -> dict[str, str]:
    found = {"softfuzz": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    processor = model[1] if model else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()} {platform.machine()}"
