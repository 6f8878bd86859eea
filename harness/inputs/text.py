"""Logits as text: a CSV file, or one typed row. What may not be logits is refused, not guessed."""

import csv
import itertools
import re
from pathlib import Path

import numpy as np

from ..core.dtypes import Array
from ..core.errors import UsageError

_NUMBER = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)", re.I)
_WHOLE = re.compile(r"[0-9]+")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_NOT_LOGITS = re.compile(
    r"|#|unnamed: \d+|(.*[ _])?(index|idx|id|row|sample|step|label|target)s?|class", re.I
)
# What programs write in a cell with no value. A line of these is no header.
_MISSING = re.compile(r"n/?a|null|none|-|#.+", re.I)

Line = tuple[int, list[str]]


def parse_row(text: str) -> list[float]:
    """A row such as `1000,1001` or `[-1 -inf]`."""
    cells = re.split(r"\s*,\s*|\s+", text.replace("−", "-").strip().strip("[]").strip(" ,"))
    for cell in cells:
        if not _NUMBER.fullmatch(cell):
            raise UsageError(f"{cell!r} is not a number. Write a row as 1000,1001 or -1,-inf.")
    return [float(cell) for cell in cells]


def read_table(file: Path) -> Array:
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from None
    try:
        return _table(text.replace("−", "-"))
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{file}: {error}") from None


def _table(text: str) -> Array:
    lines = _split(text)
    # Titles and the header are the lines before the first that holds a number.
    start = next((at for at, (_, cells) in enumerate(lines) if _is_data(cells)), None)
    if start is None:
        raise ValueError("there is no row of numbers.")
    header = lines[start - 1][1] if start else []
    rows = lines[start:]
    width = max(len(cells) for _, cells in rows)
    if len(header) == width - 1 > 1:  # R names no index column
        header = ["", *header]
    elif len(header) != width or (header[1:] and not all(header[1:])):
        header = []  # a title

    for number, cells in rows:
        if len(cells) != width:
            raise ValueError(f"line {number} has {len(cells)} values, but others have {width}.")
    columns = [
        at
        for at in range(width)
        if not header or _holds_logits(header[at], [cells[at] for _, cells in rows])
    ]
    if not columns:
        raise ValueError(f"the header on line {lines[start - 1][0]} names no column of logits.")
    table = []
    for number, cells in rows:
        for at in columns:
            if not _NUMBER.fullmatch(cells[at]):
                raise ValueError(
                    f"line {number}, column {at + 1} is {cells[at]!r}, which is not a number. "
                    "Keep only logits in the file, and write a masked one as -inf."
                )
        table.append([cells[at] for at in columns])
    _refuse_counters(table, rows[0][0], bool(header))
    return np.array(table, np.float64)


def _holds_logits(name: str, cells: list[str]) -> bool:
    if not _NOT_LOGITS.fullmatch(name):
        words = (re.fullmatch(r"\D+", cell) and not _is_data([cell]) for cell in cells)
        return not all(words)
    if any(_NUMBER.fullmatch(cell) and not float(cell).is_integer() for cell in cells):
        raise ValueError(
            f"the column {name!r} is named like an index or labels, but holds fractions. Delete "
            "it, or rename it if it holds logits."
        )
    return False


def _split(text: str) -> list[Line]:
    """The cells of each line that has any, with decimal points and no empty columns at the end."""
    numbered = [
        (number, line)
        for number, line in enumerate(text.splitlines(), 1)
        if line.strip() and not re.match(r"\s*#(?![A-Z]+[/!?])|sep=.$", line)
    ]
    data = [line for _, line in numbered if re.search("[0-9]", line)]
    common = (
        mark for mark in ";\t|," if 2 * sum(mark in line.strip() for line in data) >= len(data)
    )
    delimiter = next(common, " ")
    lines = []
    for number, line in numbered:
        (cells,) = csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append((number, cells))
    commas = [(number, cell) for number, cells in lines for cell in cells if _has_comma(cell)]
    dotted = any("." in cell and _NUMBER.fullmatch(cell) for _, cells in lines for cell in cells)
    if commas and (dotted or all(_THOUSANDS.fullmatch(cell) for _, cell in commas)):
        raise ValueError(
            f"the comma in {commas[0][1]!r} on line {commas[0][0]} may mark thousands or "
            "decimals. Write numbers with a decimal point and no grouping."
        )
    return [
        (number, [cell.replace(",", ".") if _has_comma(cell) else cell for cell in cells])
        for number, cells in lines
    ]


def _has_comma(cell: str) -> bool:
    return "," in cell and bool(_NUMBER.fullmatch(cell.replace(",", ".")))


def _is_data(cells: list[str]) -> bool:
    if not cells[0] and cells[1:] == [str(count) for count in range(len(cells) - 1)]:
        return False  # pandas's default header
    if len(cells) > 1 and _NOT_LOGITS.fullmatch(cells[0]) and cells[0]:
        return False
    return any(_NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell) for cell in cells) or any(
        re.match(r"[\[(+-]*[0-9]+[.,][0-9]", cell) for cell in cells
    )


def _refuse_counters(table: list[list[str]], first_line: int, has_header: bool) -> None:
    """Column numbers and row numbers look like logits, so stop where they may be present."""
    if len(table) < 2:
        return

    def counts(cells: list[str], others: list[list[str]]) -> bool:
        if len(cells) < 2 or not all(map(_WHOLE.fullmatch, cells)):
            return False
        numbers = [int(cell) for cell in cells]
        if numbers == list(range(len(cells))):
            return True
        rising = all(low < high for low, high in itertools.pairwise(numbers))
        return rising and any("." in cell for row in others for cell in row)

    if not has_header and counts(table[0], table[1:]):
        raise ValueError(
            f"line {first_line} ({', '.join(table[0][:3])}, ...) may be a header of column "
            f"numbers. Delete it, or write {table[0][0]}.0 if it holds logits."
        )
    if len(table[0]) > 1 and counts([row[0] for row in table], [row[1:] for row in table]):
        raise ValueError(
            f"the first column ({table[0][0]}, {table[1][0]}, ... from line {first_line}) may be "
            f"an index. Delete it or name it 'index', or write {table[0][0]}.0 if it holds logits."
        )
