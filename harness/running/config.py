"""The `[tool.softfuzz]` table of pyproject.toml."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.errors import UsageError, choose
from ..core.naming import Target, target_of
from ..core.settings import OPTIONS, parse_settings
from .job import Job, baseline_name

RUN_KEYS = ("out", "baseline", "junit", "jobs", "json")
_PLURALS = {"ops": "op", "dtypes": "dtype"}


@dataclass(frozen=True)
class Config:
    folder: Path  # its paths are relative to this
    shared: dict[str, Any]  # the options of every target
    targets: list[dict[str, Any]]  # each with its own options
    run: dict[str, Any]  # the values of RUN_KEYS
    audit_helpers: list[str]

    def options_for(self, target: Target) -> dict[str, Any]:
        """For a check that is called from a test. A target that is listed once has its own too."""
        listed = [each for each in self.targets if self._is(target, each["target"])]
        own = {"name": listed[0]["target"], **listed[0]} if len(listed) == 1 else {}
        options = {key: value for key, value in (self.shared | own).items() if key != "target"}
        for key in options.keys() & {"inputs", "reference", "like"}:
            if (self.folder / options[key].rsplit(":", 1)[0]).exists():
                options[key] = os.path.relpath(self.folder / options[key])
        return options

    def _is(self, target: Target, listed: str) -> bool:
        name = target_of(target) or ""
        return name == listed or os.path.abspath(name) == os.path.abspath(self.folder / listed)


def read_config(start: Path) -> Config:
    """The nearest pyproject.toml, from this folder up. With none, the config is empty."""
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    file = next(filter(Path.is_file, files), None)
    try:
        document = tomllib.loads(file.read_text("utf-8-sig")) if file else {}
        table = _table(document.get("tool", {}), "[tool]").get("softfuzz", {})
        shared = _keys(table, (*OPTIONS, *RUN_KEYS, "targets", "audit_helpers"))
        helpers = shared.pop("audit_helpers", [])
        if not isinstance(helpers, list) or not all(isinstance(each, str) for each in helpers):
            raise UsageError('audit-helpers must be a list, such as ["tests.utils:check"].')
        run = {key: shared.pop(key) for key in RUN_KEYS if key in shared}
        targets = shared.pop("targets", [])
        if not isinstance(targets, list):
            raise UsageError("targets must be a list of strings or tables.")
        if not all(isinstance(value, str) for key, value in run.items() if key in RUN_KEYS[:3]):
            raise UsageError("out, baseline and junit must be paths, in quotes.")
        targets = list(map(_target, targets))
        for own in targets or [{}]:
            parse_settings({key: value for key, value in (shared | own).items() if key in OPTIONS})
    except (OSError, ValueError) as error:
        raise UsageError(f"{file}: {error}") from None
    return Config(file.parent if file else start, shared, targets, run, helpers)


def jobs_of(config: Config, overrides: Mapping[str, Any]) -> list[Job]:
    """A target's keys override the table's, and `overrides` both."""
    if not config.targets:
        raise UsageError(
            "Name a target, as in `softfuzz check kernels.py:softmax`, or list targets under "
            "[tool.softfuzz] in pyproject.toml."
        )
    jobs = []
    for own in config.targets:
        options = {key: value for key, value in (config.shared | own).items() if key in OPTIONS}
        name = str(own.get("name", own["target"]))
        jobs.append(Job(name, own["target"], parse_settings({**options, **overrides})))
    # One target listed twice, say along two axes, needs two names.
    names = [job.name for job in jobs]
    return [
        replace(job, name=baseline_name(job.name, job.settings))
        if names.count(job.name) > 1
        else job
        for job in jobs
    ]


def _table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{what} must be a table, not {value!r}.")
    return value


def _keys(table: Any, known: tuple[str, ...]) -> dict[str, Any]:
    """Keys are spelled as options are, or with underscores."""
    spellings, keys = [key.replace("_", "-") for key in known], {}
    for key, value in _table(table, "[tool.softfuzz], and each target that is no string,").items():
        spelled = choose("[tool.softfuzz] key", _PLURALS.get(key, key.replace("_", "-")), spellings)
        keys[spelled.replace("-", "_")] = value
    return keys


def _target(entry: Any) -> dict[str, Any]:
    own = _keys(
        {"target": entry} if isinstance(entry, str) else entry, (*OPTIONS, "target", "name")
    )
    if not isinstance(own.get("target"), str):
        raise UsageError(
            f'each of the targets needs a key such as target = "kernels.py:softmax": {entry!r}'
        )
    return own
