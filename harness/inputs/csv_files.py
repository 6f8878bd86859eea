"""Logits as text: a CSV file, or one typed row. What may not be logits is refused, not guessed."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.dtypes import Array
from ..core.errors import UsageError
from ..core.settings import LONGEST_ROW

_NUMBER = re.compile(r"[+-]?(([0-9]+[.,]?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)", re.I)
# A number, or what programs write in a cell with no value.
_VALUE = re.compile(rf"{_NUMBER.pattern}|[\[(+-]*[0-9]+[.,][0-9].*|n/?a|null|none|-|#.+", re.I)
_NOT_LOGITS = re.compile(
    r"|#|unnamed: \d+|(.*[ _])?(index|idx|id|row|sample|step|label|target)s?|class", re.I
)
_COMMENT = re.compile(r"\s*#(?![A-Z]+[/!?])|sep=.$")  # but not a spreadsheet's #N/A
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_HEAD = 50  # lines: enough to outvote any titles
_CHUNKS = 400  # in which a file is read, as its cells take far more memory than their numbers
_FIX = "Delete it, or name it in a header: 'label' to skip it, or 'logit' to read it."


def parse_row(text: str) -> list[float]:
    """A row such as `1000,1001` or `[-1 -inf]`."""
    cells = re.split(r"\s*,\s*|\s+", text.replace("−", "-").strip().strip("[]").strip(" ,"))
    for cell in cells:
        if not _NUMBER.fullmatch(cell):
            raise UsageError(f"{cell!r} is not a number. Write a row as 1000,1001 or -1,-inf.")
    return [float(cell) for cell in cells]


@dataclass(frozen=True)
class _Table:
    delimiter: str
    start: int  # the lines above its first row
    first: Sequence[str]  # that row's cells
    names: Sequence[str]  # none if it has no header

    def title(self, at: int) -> str:
        return f"column {at + 1}" + (f" ({self.names[at]!r})" if self.names else "")


def read_table(file: Path) -> tuple[Array, list[str]]:
    """The logits, and what else the file holds. A single column is one row, as NumPy saves it."""
    try:
        table = _layout(file)
        others = [
            at
            for at, name in enumerate(table.names)
            if _NOT_LOGITS.fullmatch(name) or not _VALUE.fullmatch(table.first[at] or "0")
        ]
        columns = sorted(set(range(len(table.first))) - set(others))
        if not columns:
            raise ValueError("the header names no column of logits.")
        logits = _numbers(file, table, columns, others)
        _refuse_what_may_not_be_logits(table, columns, logits)
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (ValueError, csv.Error) as error:
        cause = str(error).split("C error: ")[-1].strip()
        cause = cause.replace(
            "EOF inside string starting at row", "a quote is left open after line"
        )
        raise UsageError(f"{file}: {cause}") from None
    skipped = [
        *map(table.title, others),
        *[f"{table.start} lines above the first row"] * bool(table.start),
    ]
    return logits.T if logits.shape[1] == 1 else logits, skipped


def _lines(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig") as stream:
        yield from stream


def _layout(file: Path) -> _Table:
    """From its first lines: the delimiter, where the numbers start, and the header above them."""
    signs = [
        set(line.strip())
        for line in itertools.islice(filter(re.compile("[0-9]").search, _lines(file)), _HEAD)
    ]
    delimiter = next(
        (mark for mark in ";\t|," if 2 * sum(mark in each for each in signs) >= len(signs)), " "
    )
    headings: dict[bool, list[str]] = {}  # the last that is no comment, and the last that is
    for start, line in enumerate(_lines(file)):
        if line.count(delimiter) > LONGEST_ROW * (2 if delimiter == " " else 1):
            raise ValueError(f"line {start + 1} has more values than the limit, {LONGEST_ROW}.")
        comment, text = (
            bool(_COMMENT.match(line)),
            line.replace("−", "-").strip("# \n" if _COMMENT.match(line) else " \n"),
        )
        cells = (
            re.split(r" *[,;|\t] *| +", text)
            if comment
            else next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        )
        cells = [
            cell.strip()
            for cell in cells[: max((at for at, cell in enumerate(cells, 1) if cell), default=0)]
        ]
        if not comment and _is_row(cells):
            names = _header(headings, cells)
            return _Table(delimiter, start, cells + [""] * (len(names) - len(cells)), names)
        headings |= {comment: cells} if cells else {}
    raise ValueError("there is no row of numbers.")


def _is_row(cells: Sequence[str]) -> bool:
    """Whether it holds values. Column numbers beside a name, or after a gap, are a header."""
    values = [cell for cell in cells if _VALUE.fullmatch(cell)]
    counted = values == [str(count) for count in range(len(values))]
    beside_a_name = len(values) < len(cells) and (len(values) > 1 or "" in cells[:1])
    named = any(map(_NOT_LOGITS.fullmatch, filter(None, cells))) and all(map(str.isdigit, values))
    return bool(values) and not named and not (counted and beside_a_name and all(cells[1:]))


def _header(headings: dict[bool, list[str]], first: Sequence[str]) -> list[str]:
    """The last heading if it names each column; or a comment that does, as NumPy writes."""
    names, comment = headings.get(False, []), headings.get(True, [])
    if len(names) == len(first) - 1 > 1:  # R names no index column
        names = ["", *names]
    if len(names) >= len(first) and all(names[1:]):
        return names
    return (
        comment if len(comment) == len(first) and not any(map(_is_misnamed, comment, first)) else []
    )


def _is_misnamed(name: str, cell: str) -> bool:
    """Whether the name is that of an index or labels, and the cell can be neither."""
    fraction = _NUMBER.fullmatch(cell) and not float(cell.replace(",", ".")).is_integer()
    return bool(_NOT_LOGITS.fullmatch(name) and (fraction or cell.lower() == "total"))


def _rows(file: Path, table: _Table) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells, but for comments and empty lines."""
    import pandas as pd

    skipped = {
        at for at, line in enumerate(_lines(file)) if at < table.start or _COMMENT.match(line)
    }
    numbers = (at + 1 for at in itertools.count() if at not in skipped)
    width = len(table.first)
    # pandas takes the surplus cells of a first line for an index, and refuses those of a later one.
    widest = max(line.rstrip().count(table.delimiter) for line in _lines(file)) + 2
    with pd.read_csv(
        file,
        sep=r"\s+" if table.delimiter == " " else table.delimiter,
        names=range(width + 1 if table.delimiter == " " else widest),
        dtype=object,
        encoding="utf-8-sig",
        na_filter=False,
        skiprows=skipped.__contains__,
        skip_blank_lines=False,
        skipinitialspace=True,
        chunksize=1
        + max(file.stat().st_size // _CHUNKS, 1024 if width < 1024 else 64 * width) // width,
    ) as chunks:
        for chunk in chunks:
            for cells, number in zip(chunk.to_numpy().tolist(), numbers, strict=False):
                if any(cells[width:]):
                    raise ValueError(f"line {number} has more than {width} values.")
                if any(cells):
                    yield number, cells[:width]


def _numbers(file: Path, table: _Table, columns: Sequence[int], others: Sequence[int]) -> Array:
    comma, points, decimal_commas = "", False, False

    def values() -> Iterator[float]:
        nonlocal comma, points, decimal_commas
        for number, row in _rows(file, table):
            _check_skipped_cells(table, others, number, row)
            cells = [row[at] for at in columns]
            text = "".join(cells)
            points = points or "." in text
            if commas := [cell for cell in cells if "," in cell] if "," in text else []:
                comma = comma or f"{commas[0]!r} on line {number}"
                decimal_commas |= not all(map(_THOUSANDS.fullmatch, commas))
            if commas or "_" in text or "−" in text:  # Python would read an id of 12_3 as 123
                cells = [
                    cell.replace(",", ".").replace("_", "?").replace("−", "-") for cell in cells
                ]
            try:
                yield from map(float, cells)
            except ValueError:
                at = next(
                    at for at in columns if not _NUMBER.fullmatch(row[at].strip().replace("−", "-"))
                )
                raise _no_number(number, at, row[at]) from None

    logits = np.fromiter(values(), np.float64).reshape(-1, len(columns))
    if comma and (points or not decimal_commas):
        raise ValueError(
            f"the comma in {comma} may mark thousands or decimals. Write numbers with a decimal "
            "point and no grouping."
        )
    split = table.delimiter == "," and len(table.first) == 2 and not table.names and len(logits) > 1
    if split and not points and not comma and (logits[:, 1] >= 0).all():
        raise ValueError(
            "each line may be two whole numbers, or one with a decimal comma. Write numbers with "
            "a decimal point."
        )
    return logits


def _check_skipped_cells(
    table: _Table, others: Sequence[int], number: int, row: Sequence[str]
) -> None:
    for at in others:
        if _is_misnamed(table.names[at], row[at]):
            raise ValueError(
                f"{table.title(at)} is named like an index or labels, but line {number} has "
                f"{row[at]!r}. Delete that line or column, or rename it if it holds logits."
            )
        if (
            not _NOT_LOGITS.fullmatch(table.names[at])
            and "." in row[at]
            and _NUMBER.fullmatch(row[at])
        ):
            raise _no_number(table.start + 1, at, table.first[at])  # it was no column of words


def _no_number(number: int, at: int, cell: str) -> ValueError:
    return ValueError(
        f"line {number}, column {at + 1} is {cell[:40]!r}, which is not a number. Keep only logits "
        "in the file, and write a masked one as -inf."
    )


def _refuse_what_may_not_be_logits(table: _Table, columns: Sequence[int], logits: Array) -> None:
    """Whole numbers that stand out may count something, and so may a name that stands out."""
    rows, n = logits.shape
    whole = np.all(
        [
            (np.floor(part) == part).all(axis=0) & np.isfinite(part).all(axis=0)
            for part in np.array_split(logits, 8)
        ],
        axis=0,
    )
    fractions, first = not whole.all(), table.first
    plain = [not set(first[at]) & set(".,") for at in columns]  # written as a count is

    def numbering(values: Array) -> bool:
        distinct = len(np.unique(values)) == len(values)
        return distinct if fractions else n > 1 and np.array_equal(values, np.arange(len(values)))

    if rows > 1 and not table.names and all(map(str.isdigit, first)) and numbering(logits[0]):
        raise ValueError(
            f"line {table.start + 1} ({', '.join(first[:3])}, ...) may be a header of column "
            f"numbers. Delete it, or write {first[0]}.0 if it holds logits."
        )
    odd = whole & plain & (fractions and rows > 2 and 2 * whole.sum() <= n)
    counts = np.array_equal(logits[:, 0], np.arange(rows))
    odd[0] |= n > 1 and (
        (rows > 1 and whole[0] and plain[0] and fractions and not whole[1])
        or (rows > 1 + fractions and counts)
    )
    labels = np.isin(logits[:, -1], range(n - 1)).all() and (logits[:, -1].any() or plain[-1])
    odd[-1] |= fractions and labels and not whole[-2]
    names = [table.names[at] if table.names else "" for at in columns]
    for at, name in zip(np.compress(odd, columns), np.compress(odd, names), strict=True):
        if "logit" not in name.lower():
            raise ValueError(
                f"{table.title(at)} may be an index or labels, as it holds only whole numbers. "
                f"{_FIX}"
            )
    numbered = [bool(re.search(r"logit|\d+\W*$", name, re.I)) for name in names]
    if 2 * sum(numbered) > n and not all(numbered):
        at = columns[numbered.index(False)]
        raise ValueError(
            f"{table.title(at)} may not hold logits, as it is not named as the others are. {_FIX}"
        )
