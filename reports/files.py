"""Write files so that an interruption leaves the earlier ones whole."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..core.errors import UsageError

File = str | os.PathLike[str]
REPORT_FILES = (
    *("summary.csv", "errors.csv", "overflow.csv", "findings.csv"),
    *("report.md", "report.html", "run.json"),
)


def check_writable(folder: File, names: Iterable[str] = REPORT_FILES) -> None:
    """Fail now, not after the search. Creates nothing."""
    path = Path(folder).absolute()
    try:
        existing = next(place for place in (path, *path.parents) if os.path.lexists(place))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UsageError(f"Cannot write in {folder}: {error.strerror}.") from None
    for name in names:
        if (path / name).is_dir():
            raise UsageError(f"Cannot write {Path(folder, name)}: it is a folder.")


def write_files(contents: Mapping[Path, str]) -> None:
    """Write every file beside its place, and only then move them all in."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in contents}
    try:
        for path, text in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path].write_text(text, "utf-8", "backslashreplace")
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        for draft in filter(os.path.exists, drafts.values()):
            draft.unlink()
