"""The `[tool.softfuzz]` table of pyproject.toml."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.errors import UsageError, choose
from ..core.settings import OPTIONS, parse_settings
from .job import Job, baseline_name

RUN_KEYS = ("out", "baseline", "junit", "jobs")
_PLURALS = {"ops": "op", "dtypes": "dtype"}


@dataclass(frozen=True)
class Config:
    folder: Path  # its paths are relative to this
    jobs: list[Job]
    run: dict[str, Any]  # the values of RUN_KEYS


def read_config(overrides: Mapping[str, Any]) -> Config:
    """The nearest pyproject.toml. A target's keys override the table's, and options both."""
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    file = next(filter(Path.is_file, files), None)
    try:
        document = tomllib.loads(file.read_text("utf-8-sig")) if file else {}
        table = _table(document.get("tool", {}), "[tool]").get("softfuzz", {})
        shared = _keys(table, (*OPTIONS, *RUN_KEYS, "targets"))
        run = {key: shared.pop(key) for key in RUN_KEYS if key in shared}
        targets = shared.pop("targets", [])
        if not isinstance(targets, list):
            raise UsageError("targets must be a list of strings or tables.")
        if not all(isinstance(value, str) for key, value in run.items() if key != "jobs"):
            raise UsageError("out, baseline and junit must be paths, in quotes.")
        jobs = [_job(entry, shared, overrides) for entry in targets]
    except (OSError, ValueError) as error:
        raise UsageError(f"{file}: {error}") from None
    if file is None or not jobs:
        raise UsageError(
            "Name a target, as in `softfuzz check kernels.py:softmax`, or list targets under "
            "[tool.softfuzz] in pyproject.toml."
        )
    # One target listed twice, say along two axes, needs two names.
    names = [job.name for job in jobs]
    jobs = [
        replace(job, name=baseline_name(job.name, job.settings))
        if names.count(job.name) > 1
        else job
        for job in jobs
    ]
    return Config(file.parent, jobs, run)


def _table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{what} must be a table, not {value!r}.")
    return value


def _keys(table: Any, known: tuple[str, ...]) -> dict[str, Any]:
    """Keys are spelled as options are, or with underscores."""
    spellings = [key.replace("_", "-") for key in known]
    return {
        choose("[tool.softfuzz] key", _PLURALS.get(key, key.replace("_", "-")), spellings).replace(
            "-", "_"
        ): value
        for key, value in _table(
            table, "[tool.softfuzz], and each target that is no string,"
        ).items()
    }


def _job(entry: Any, shared: Mapping[str, Any], overrides: Mapping[str, Any]) -> Job:
    own = _keys(
        {"target": entry} if isinstance(entry, str) else entry, (*OPTIONS, "target", "name")
    )
    target = own.pop("target", None)
    if not isinstance(target, str):
        raise UsageError(
            f'each of the targets needs a key such as target = "kernels.py:softmax": {entry!r}'
        )
    return Job(str(own.pop("name", target)), target, parse_settings({**shared, **own, **overrides}))
