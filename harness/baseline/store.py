"""Baselines: the faults that a team knows of, and accepts for now."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import UsageError
from ..core.records import Cell, Known
from ..reports import storage
from ..reports.files import File, check_writable, write_files
from .upgrade import upgraded


@dataclass(frozen=True)
class Baseline:
    entries: tuple[Known, ...] = ()
    given: bool = False
    updating: bool = False  # this run will update it, so that its search must be recorded

    def of(self, cell: Known) -> list[Known]:
        """The entries for one cell, under any limits."""
        return [upgraded(entry, cell) for entry in self.entries if entry.cell == cell.cell]


def open_baseline(path: File | None, update: bool) -> Baseline:
    if path is None:
        if update:
            raise UsageError("--update-baseline needs --baseline FILE.")
        return Baseline()
    if update:
        check_writable(Path(os.path.realpath(path)).parent)
    elif not os.path.exists(path):
        raise UsageError(f"There is no baseline {path}. Record one with --update-baseline.")
    return Baseline(storage.read_baseline(path) if os.path.exists(path) else (), True, update)


def update_baseline(path: File, cells: Sequence[Cell]) -> int:
    """Replace what the cells tested, keep all else, and return how many faults they have."""
    from filelock import FileLock

    tested = [(cell, cell.recorded) for cell in cells if cell.recorded]
    _refuse_namesakes(tested)
    # Another process may be updating other targets, so read again under a lock.
    with FileLock(_lock_file(path)):
        entries = [
            entry
            for entry in open_baseline(path, update=True).entries
            if not any(_replaces(cell, fresh, entry) for cell, fresh in tested)
        ]
        shadowed = {entry.cell for entry in entries}
        shadowed |= {entry.cell for _, entry in tested if entry.regions}
        # A sound cell needs an entry only to hold it to float32 steps, or to overrule one that was
        # recorded under other limits.
        fresh = {
            (entry.cell, entry.limits): entry
            for _, entry in tested
            if entry.regions or entry.stages or entry.inside or entry.cell in shadowed
        }
        entries += fresh.values()
        entries.sort(key=lambda entry: (entry.cell, entry.limits or ()))
        write_files({Path(path): storage.baseline_text(entries)})
    return sum(len(cell.findings) for cell, _ in tested)


def namesake_error(name: str) -> UsageError:
    return UsageError(
        f"Two kernels share the name {name!r}, so in a baseline one would hide the other's "
        "faults. Give each a `name` of its own."
    )


def _refuse_namesakes(tested: Sequence[tuple[Cell, Known]]) -> None:
    """Under xdist, no worker can see the others' names."""
    kernels: dict[object, object] = {}
    for cell, entry in tested:
        kernel = (cell.target, entry.swept)
        if kernels.setdefault((entry.cell, entry.limits, entry.inputs), kernel) != kernel:
            raise namesake_error(cell.implementation)


def _replaces(cell: Cell, fresh: Known, old: Known) -> bool:
    """Whether the run tested all that the old entry speaks of."""
    if old.cell != fresh.cell or fresh.limits is None:
        return False
    if old.limits is None:  # format 1 did not say, but its reproducers tell
        return not cell.baseline_untested and not cell.settings.inputs
    if any(limit.startswith("--inputs") for limit in old.limits):
        return fresh.limits == old.limits
    return set(fresh.limits) <= set(old.limits)


def _lock_file(path: File) -> Path:
    """Not beside the baseline, where it would be left in the user's repository."""
    digest = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]
    user = os.getuid() if hasattr(os, "getuid") else ""  # in a container, it may have no name
    return Path(tempfile.gettempdir(), f"softfuzz-{user}-{digest}.lock")
