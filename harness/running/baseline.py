"""Baselines: the faults that a team knows of, and accepts for now."""

import fcntl
import os
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import UsageError
from ..core.records import Cell, Known
from ..reports import storage
from ..reports.files import check_writable, write_files
from .job import baseline_name


def open_baseline(path: str | os.PathLike[str] | None, update: bool) -> tuple[Known, ...]:
    if path is None:
        if update:
            raise UsageError("--update-baseline needs --baseline FILE.")
        return ()
    if update:
        check_writable(Path(path).parent)
    if os.path.exists(path):
        return storage.read_baseline(path)
    if not update:
        raise UsageError(f"There is no baseline {path}. Record one with --update-baseline.")
    return ()


def update_baseline(path: str | os.PathLike[str], cells: Sequence[Cell]) -> int:
    """Replace the entries of the cells that were tested, and return how many they now have."""
    tested = [
        ((baseline_name(cell.implementation, cell.settings), cell.op, cell.dtype), cell)
        for cell in cells
        if cell.verdict != "untested"
    ]
    fresh = {
        (*key, each.kind, each.cause or ""): Known(
            *key,
            each.kind,
            each.cause,
            each.input_text,
            float(f"{each.budget_used:.3g}"),
            each.arguments,
            each.before,
        )
        for key, cell in tested
        for each in cell.findings
    }
    file, replaced = Path(path), {key for key, _ in tested}
    file.parent.mkdir(parents=True, exist_ok=True)
    # Another process may be updating other targets, so read again under a lock.
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        kept = {
            (entry.target, entry.op, entry.dtype, entry.kind, entry.cause or ""): entry
            for entry in open_baseline(file, update=True)
            if (entry.target, entry.op, entry.dtype) not in replaced
        }
        entries = [entry for _, entry in sorted((kept | fresh).items())]
        write_files({file: storage.baseline_text(entries)})
    finally:
        os.close(folder)
    return len(fresh)
