"""Write files so that none of the user's is lost, and an interruption leaves the old ones whole."""

import itertools
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..core.errors import UsageError

File = str | os.PathLike[str]

# How each file begins, in every release. A file that begins otherwise is someone else's.
_REPORT_OPENINGS = {
    "summary.csv": rb"implementation,op,dtype,verdict,",
    "errors.csv": rb"implementation,op,dtype,regime,n,",
    "overflow.csv": rb"implementation,op,dtype,overflow_onset,",
    "findings.csv": rb"implementation,op,dtype,kind,cause,",
    "sites.csv": rb"module,line,kind,dtype,",
    "layers.csv": rb"dtype,module,error,verdict,",
    "report.md": rb"# softfuzz: \d+ ",
    "report.html": rb"(?s)<!doctype html>.*<title>softfuzz: \d+ ",
    "run.json": rb'\{\s*"format":\s*"softfuzz run"',
}
_AUDIT_OPENINGS = {
    "audit.csv": rb"file,line,dtype,calls,",
    "audit.html": _REPORT_OPENINGS["report.html"],
}
_JUNIT_OPENING = rb'<testsuites>\s*<testsuite name="softfuzz"'
_OPENING_BYTES = 1024  # enough to reach the page's title


def check_outputs(
    out: File | None = None,
    junit: File | None = None,
    baseline: File | None = None,
    reads: Iterable[File | None] = (),
) -> None:
    """Refuse now, not after the search, a place that cannot or must not be written.

    `baseline` and `reads` are the files that the run needs. A baseline is only ever replaced
    after it has been read as one, so here it is just kept apart from the rest. Creates nothing.
    """
    outputs = []
    if out is not None:
        outputs += [(Path(out, name), "--out", start) for name, start in _REPORT_OPENINGS.items()]
    if junit:
        outputs.append((Path(junit), "--junit", _JUNIT_OPENING))
    written = [(path, option) for path, option, _ in outputs]
    if baseline:
        written.append((Path(baseline), "--baseline"))

    for (path, option), read in itertools.product(written, filter(None, reads)):
        if same_file(path, read):
            raise UsageError(
                f"{option} would replace {read}, which this run reads. Give {option} another path."
            )
    for (path, option), (other, other_option) in itertools.combinations(written, 2):
        if same_file(path, other) or _holds(path, other) or _holds(other, path):
            raise UsageError(
                f"{path} ({option}) and {other} ({other_option}) need the same place. "
                f"Give {option} another path."
            )
    for path, option, opening in outputs:
        _check_replaceable(path, option, opening)
        check_writable(_real(path).parent if path.is_symlink() else path.parent)


def check_audit_outputs(out: File) -> None:
    for name, opening in _AUDIT_OPENINGS.items():
        _check_replaceable(Path(out, name), "--out", opening)
    check_writable(out)


def check_writable(folder: File) -> None:
    """Refuse a folder in which no file can be made. It need not exist yet."""
    path = Path(folder).absolute()
    try:
        existing = next(place for place in (path, *path.parents) if os.path.lexists(place))
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UsageError(f"Cannot write in {folder}: {error.strerror}.") from None


def same_file(one: File, other: File) -> bool:
    """Whether two paths lead to one file, which need not exist yet."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return _real(one) == _real(other)


def write_files(contents: Mapping[Path, str | bytes]) -> None:
    """Write every file beside its place, and only then move them all in. Links are followed."""
    texts = {_real(path): text for path, text in contents.items()}
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in texts}
    try:
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path].touch(0o600 if path.exists() else 0o666)
            content = text.encode(errors="backslashreplace") if isinstance(text, str) else text
            drafts[path].write_bytes(content)
            if path.exists():  # it stays as private as it was
                shutil.copymode(path, drafts[path])
        try:
            _move_in(drafts)
        except (KeyboardInterrupt, SystemExit):  # half of them would be a mix of two runs
            _move_in(drafts)
            raise
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename2 or path}: {error.strerror}.") from None
    finally:
        for draft in filter(os.path.exists, drafts.values()):
            draft.unlink()


def _move_in(drafts: Mapping[Path, Path]) -> None:
    for path, draft in drafts.items():
        if draft.exists():
            draft.replace(path)


def _real(path: File) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links


def _holds(folder: Path, path: Path) -> bool:
    return _real(folder) in _real(path).parents


def _check_replaceable(path: Path, option: str, opening: bytes) -> None:
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            what = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
            raise UsageError(f"Cannot write {path}: it is {what}.")
        with path.open("rb") as file:
            start = file.read(_OPENING_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    # An empty file, such as mktemp makes, has nothing to lose.
    if start and not re.match(opening, start):
        raise UsageError(
            f"{option} would replace {path}, which softfuzz did not write for that purpose. "
            f"Move the file, or give {option} another path."
        )
