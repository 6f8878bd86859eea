"""`softfuzz scan`, and the replay of a scan."""

import os
from dataclasses import replace
from typing import Any

from ..core.errors import UsageError
from ..core.records import SCAN, Cell, Run
from ..core.settings import Settings, parse_settings
from ..implementations.process import Child, ChildError
from ..reports import messages
from ..reports.interface import Interface
from ..reports.text import printable
from ..running.environment import hardware, versions
from ..scanning import targets
from ..scanning.scan import dtypes_of
from .check_command import prepare_outputs, write_outputs
from .console import progress_bar, show

TIMEOUT = "10m"
_loaded: list[Any] = []  # in the child: the model, its inputs and the dtype to cast it to


def scan(target: str, options: dict[str, Any], default_out: str) -> int:
    given = {key: options.get(key) for key in ("dtype", "grad")}
    settings = parse_settings(given | {"timeout": options.get("timeout", TIMEOUT)})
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
    """The user's code runs in a child process, where it can neither exit nor print for us."""
    child, cells = Child(__name__, quiet=False), []
    try:
        for dtype in dtypes_of(settings):
            cells.append(replace(_cell(child, target, text, dtype, settings), text=text))
            show([messages.json_line(cells[-1])] if as_json else messages.cell_lines(cells[-1]))
    finally:
        child.close()
    return Run(versions(), hardware(), tuple(cells))


def _cell(
    child: Child, target: str, text: str | None, dtype: str | None, settings: Settings
) -> Cell:
    try:
        child.run(targets.prepare, target)
        # A download is none of the user's code, and may take any time.
        patience = None if target.startswith(targets.HUB) else settings.timeout
        child.run(_load, target, text, dtype, timeout=patience)
        return child.run(_scan, target, settings, timeout=settings.timeout)
    except ChildError as error:
        hung = f"it gave {error}. If it only needs longer, raise --timeout"
        reason = hung if error.kind == "timeout" else f"its process {error}"
        return Cell(target, SCAN, dtype or "float32", target, settings, "untested", reason)


def _load(target: str, text: str | None, dtype: str | None) -> None:
    _loaded.clear()
    _loaded.extend(targets.load(target, text, dtype))


def _scan(target: str, settings: Settings) -> Cell:
    from ..scanning.model_run import scan_once

    model, inputs, dtype = _loaded
    with progress_bar("scanning") as progress:
        return scan_once(target, target, model, inputs, dtype, settings, progress)
