"""`softfuzz scan`, and the replay of a scan."""

import os
from dataclasses import replace
from typing import Any

from ..core.errors import UsageError
from ..core.records import Run
from ..core.settings import Settings, parse_settings
from ..reports import messages
from ..reports.interface import Interface
from ..reports.text import printable
from ..scanning.scan import scan_each
from ..scanning.targets import loader
from .check_command import prepare_outputs, write_outputs
from .console import progress_bar, show


def scan(target: str, options: dict[str, Any], default_out: str) -> int:
    settings = parse_settings({key: options.get(key) for key in ("dtype", "grad")})
    out, as_json = options.get("out", default_out), options.get("json", False)
    out_path, junit = (
        os.path.abspath(out),
        options.get("junit") and os.path.abspath(options["junit"]),
    )
    prepare_outputs(out, junit, None, [target.rsplit(":", 1)[0]])
    run = _run(target, options.get("text"), settings, as_json)
    show(
        ["", f"{messages.tally(run)}.", write_outputs(run, out_path, junit, out, Interface())],
        as_json,
    )
    return run.exit_status


def replay(saved: Run, target: str | None) -> int:
    """Scan again in the dtypes that failed."""
    failed = [cell for cell in saved.cells if cell.verdict == "fail"]
    if not failed:
        raise UsageError("The file has no failing site, so there is nothing to replay.")
    if not (target := target or failed[0].target):
        raise UsageError(
            "This scan was of a model with no importable name. Pass --target file.py:function, or "
            "give a site's scores-*.npz to `softfuzz check --inputs`."
        )
    settings = failed[0].settings
    dtypes = tuple(cell.dtype for cell in failed if settings.dtype)
    show([f"Loading {printable(target)}"])
    return _run(target, failed[0].text, replace(settings, dtype=dtypes), False).exit_status


def _run(target: str, text: str | None, settings: Settings, as_json: bool) -> Run:
    with progress_bar("scanning") as progress:
        run = scan_each(
            target,
            target,
            loader(target, text),
            settings,
            progress,
            lambda cell: show([messages.json_line(cell)] if as_json else messages.cell_lines(cell)),
        )
    return replace(run, cells=tuple(replace(cell, text=text) for cell in run.cells))
