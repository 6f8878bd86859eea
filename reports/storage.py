"""run.json and baselines. Reading one checks every field, and runs nothing from it."""

import dataclasses
import functools
import json
import math
import re
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from ..core.dtypes import DTYPES
from ..core.errors import UsageError, choose
from ..core.layouts import arrange
from ..core.records import KINDS, VALUES, Finding, Known, Reproducer, Run
from ..core.settings import Settings, parse_settings
from .files import File

FORMAT_VERSION = 4  # of both files


def run_text(run: Run) -> str:
    head = _head("run") | {"seed": run.cells[0].settings.seed}
    return json.dumps(head | _encode(run), separators=(",", ":")) + "\n"


def baseline_text(entries: Sequence[Known]) -> str:
    """One entry to a line, with a blank line between, so that merges seldom conflict."""
    encoded = (_encode(entry, brief=True) for entry in entries)
    lines = ",\n\n".join(json.dumps(entry, ensure_ascii=False) for entry in encoded)
    return f'{json.dumps(_head("baseline"))[:-1]}, "faults": [\n\n{lines}\n\n]}}\n'


def read_run(path: File) -> Run:
    return parse_run(_read(path), path)


def parse_run(text: str | bytes, source: object) -> Run:
    def build(document: dict[str, Any]) -> Run:
        run: Run = _decode(Run, document)
        if not run.cells:
            raise ValueError("it has no results")
        for cell in run.cells:
            choose("dtype", cell.dtype, DTYPES)
            for stored in filter(None, (site.scores for site in cell.sites)):
                stored.values()
            for finding in cell.findings:
                _check_fault(finding)
                if not re.fullmatch(r"(input-[0-9a-f]+\.npz)?", finding.file):
                    raise ValueError(f"{finding.file[:60]!r} stands where an input's file should")
        return run

    return _parse(text, source, "run", build)  # type: ignore[no-any-return]


def read_baseline(path: File) -> tuple[Known, ...]:
    def build(document: dict[str, Any]) -> tuple[Known, ...]:
        listed = document["faults"]
        if document["format_version"] == 1:
            listed = _by_cell(_decode(tuple[dict[str, Any], ...], listed))
        entries: tuple[Known, ...] = _decode(tuple[Known, ...], listed)
        for entry in entries:
            _check_entry(entry)
        return entries

    return _parse(_read(path), path, "baseline", build)  # type: ignore[no-any-return]


def _by_cell(faults: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Format 1 had an entry for each fault, which is now a reproducer in its cell's entry."""
    entries: dict[str, dict[str, Any]] = {}
    for fault in faults:
        cell = {name: fault[name] for name in ("target", "op", "dtype")}
        entries.setdefault(repr(cell), cell | {"reproducers": []})["reproducers"].append(fault)
    return list(entries.values())


def _head(what: str) -> dict[str, Any]:
    return {"format": f"softfuzz {what}", "format_version": FORMAT_VERSION}


def _read(path: File) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _parse(text: str | bytes, source: object, what: str, build: Callable[[Any], Any]) -> Any:
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != _head(what)["format"]:
            problem = f"is not a softfuzz {what} file"
        elif (version := _decode(int, document["format_version"])) > FORMAT_VERSION:
            problem = f"has format version {version}, from a newer softfuzz; upgrade to read it"
        else:
            return build(document)
    except json.JSONDecodeError as error:
        conflict = error.doc[error.pos :].startswith("<<<<<<<")
        problem = (
            f"is damaged: {'a merge conflict' if conflict else 'bad JSON'} on line {error.lineno}"
        )
    except KeyError as error:
        problem = f"is damaged: the field {error} is missing"
    except (ValueError, OverflowError, RecursionError) as error:
        problem = f"is damaged: {str(error).rstrip('.')}"
    raise UsageError(f"{source} {problem}.")


def _check_entry(entry: Known) -> None:
    choose("dtype", entry.dtype, DTYPES)
    for reproducer in entry.reproducers:
        _check_fault(reproducer)
    if not re.fullmatch(r"[0-9a-f]{0,1024}", entry.rows):
        raise ValueError(f"{entry.rows[:60]!r} stands where a hexadecimal number should")
    for region in entry.regions:
        choose("kind", region.kind, (VALUES, *KINDS))
    for regimes in entry.swept.values():
        for lengths, _, _ in regimes.values():
            if not all(re.fullmatch(r"\d{1,9}(-\d{1,9})?", span) for span in lengths.split()):
                raise ValueError(f"{lengths[:60]!r} stands where lengths should")


def _check_fault(fault: Finding | Reproducer) -> None:
    """Whether the arguments fit their op is seen when they are run again."""
    choose("kind", fault.kind, KINDS)
    if not fault.arguments:
        raise ValueError("a fault has no arguments")
    for argument in (*fault.arguments, *fault.before):
        try:
            arrange(argument.values(), argument.layout)
        except IndexError:
            raise ValueError(f"an array of {argument.shape} is not {argument.layout}") from None


def _encode(value: Any, brief: bool = False) -> Any:
    """If `brief`, fields that are at their default are left out."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)  # JSON has no NaN or infinity
    if isinstance(value, tuple):
        return [_encode(item, brief) for item in value]
    if isinstance(value, dict):
        return {key: _encode(item, brief) for key, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        items = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {
            field.name: _encode(item, brief)
            for field, item in items
            if not (brief and item == field.default)
        }
    return value


def _required(field: "dataclasses.Field[Any]") -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


_hints = functools.cache(typing.get_type_hints)


def _decode(kind: Any, value: Any) -> Any:
    """Build a value of this type from JSON, or raise ValueError."""
    if kind is float and (type(value) in (int, float) or value in ("nan", "inf", "-inf")):
        return float(value)
    if kind is Any or type(value) is kind:
        return value
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(inner[0], value)
    if origin is Literal and value in inner:
        return value
    if origin is tuple and isinstance(value, list):
        kinds = [inner[0]] * len(value) if inner[-1] is ... else inner
        return tuple(_decode(*pair) for pair in zip(kinds, value, strict=True))
    if origin is dict and isinstance(value, dict):
        return {key: _decode(inner[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        if kind is Settings:
            return parse_settings({key: item for key, item in value.items() if item != []})
        # A field that is newer than the file takes its default.
        names = [f.name for f in dataclasses.fields(kind) if f.name in value or _required(f)]
        return kind(**{name: _decode(_hints(kind)[name], value[name]) for name in names})
    raise ValueError(f"{repr(value)[:60]} stands where a {getattr(kind, '__name__', kind)} should")
