"""`softfuzz scan`, and the replay of a scan."""

from dataclasses import replace
from typing import Any

from ..core.errors import UsageError
from ..core.records import SCAN, Cell, Run
from ..core.settings import parse_settings
from ..implementations.process import Child, ChildError
from ..reports import messages
from ..reports.interface import Interface
from ..reports.progress import progress_bar
from ..reports.text import printable
from ..running.environment import run_of
from ..scanning import targets
from ..scanning.scan import dtypes_of
from .check_command import prepare_outputs, write_outputs
from .console import show

TIMEOUT = "10m"
_loaded: list[Any] = []  # in the child: what `targets.load` has returned


def scan(target: str, options: dict[str, Any], default_out: str) -> int:
    given = {key: options.get(key) for key in ("dtype", "grad", "device")}
    settings = parse_settings(given | {"timeout": options.get("timeout", TIMEOUT)})
    asked: dict[str, Any] = {key: options.get(key) for key in ("text", "against", "attention")}
    out, junit = options.get("out", default_out), options.get("junit")
    reads = [each.rsplit(":", 1)[0] for each in (target, asked["against"]) if each]
    prepare_outputs(out, junit, None, reads)
    as_json = options.get("json", False)
    run = _run(Cell(target, SCAN, "", target, settings, "untested", **asked), as_json)
    show(["", f"{messages.tally(run)}.", write_outputs(run, out, junit, out, Interface())], as_json)
    return run.exit_status


def replay(saved: Run, target: str | None) -> int:
    """Scan again in the dtypes that failed."""
    failed = [cell for cell in saved.cells if cell.verdict == "fail"]
    if not failed:
        raise UsageError("The file has no failing site, so there is nothing to replay.")
    first = failed[0]
    if not (target := target or first.target):
        raise UsageError(
            "This scan was of a model with no importable name. Pass --target file.py:function, or "
            "give a site's scores-*.npz to `softfuzz check --inputs`."
        )
    dtypes = tuple(cell.dtype for cell in failed if first.settings.dtype)
    timeout = max(first.settings.timeout, parse_settings({"timeout": TIMEOUT}).timeout)
    settings = replace(first.settings, dtype=dtypes, timeout=timeout)
    show(f"Loading {printable(each)}" for each in (target, first.against) if each)
    blank = Cell(target, SCAN, "", target, settings, "untested")
    return _run(_asked_like(first, blank), as_json=False).exit_status


def _asked_like(asked: Cell, cell: Cell) -> Cell:
    return replace(cell, text=asked.text, against=asked.against, attention=asked.attention)


def _run(blank: Cell, as_json: bool) -> Run:
    """The user's code runs in a child process, where it can neither exit nor print for us."""
    child, cells = Child(__name__, quiet=False), []
    try:
        for dtype in dtypes_of(blank.settings):
            cells.append(_cell(child, blank, dtype))
            show([messages.json_line(cells[-1])] if as_json else messages.cell_lines(cells[-1]))
    finally:
        child.close()
    return run_of(cells)


def _cell(child: Child, blank: Cell, dtype: str | None) -> Cell:
    names, timeout = [blank.implementation, blank.against or ""], blank.settings.timeout
    from_the_hub = any(name.startswith(targets.HUB) for name in names)
    try:
        child.run(targets.prepare, from_the_hub)
        # A download is none of the user's code, and may take any time.
        child.run(_load, blank, dtype, timeout=None if from_the_hub else timeout)
        return child.run(_scan, blank, timeout=timeout)
    except ChildError as error:
        hung = f"it gave {error}. If it only needs longer, raise --timeout"
        reason = hung if error.kind == "timeout" else f"its process {error}"
        return replace(blank, dtype=dtype or "float32", reason=reason)


def _load(blank: Cell, dtype: str | None) -> None:
    _loaded.clear()
    _loaded.extend(targets.load(blank, dtype))


def _scan(blank: Cell) -> Cell:
    from ..scanning.model_run import scan_once

    model, inputs, dtype, against = _loaded
    with progress_bar("scanning") as progress:
        cell = scan_once(
            blank.implementation, model, inputs, dtype, blank.settings, against, progress
        )
    return _asked_like(blank, replace(cell, target=blank.target))
