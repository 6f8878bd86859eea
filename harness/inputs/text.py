"""Logits as text: a CSV file, or one typed row. What may not be logits is refused, not guessed."""

import array
import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from ..core.dtypes import Array
from ..core.errors import UsageError

_NUMBER = re.compile(r"[+-]?(([0-9]+[.,]?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)", re.I)
# A number however it is dressed, or what programs write in a cell with no value.
_VALUE = re.compile(rf"{_NUMBER.pattern}|[\[(+-]*[0-9]+[.,][0-9].*|n/?a|null|none|-|#.+", re.I)
_COUNT = re.compile(r"[0-9]+|-1|-100")  # an index or a label; the last two mean "ignore"
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_NOT_LOGITS = re.compile(
    r"|#|unnamed: \d+|(.*[ _])?(index|idx|id|row|sample|step|label|target)s?|class", re.I
)
_COMMENT = re.compile(r"\s*#(?![A-Z]+[/!?])|sep=.$")  # but not a spreadsheet's #N/A
_SAMPLE = 50  # lines: enough to outvote any titles, and to show what a column is like
_CHANCE = 2  # so few logits may all be whole by chance
_LISTED = 10  # skipped lines that are named

Line = tuple[int, list[str], bool]  # its number, its cells, and whether it is a comment


def parse_row(text: str) -> list[float]:
    """A row such as `1000,1001` or `[-1 -inf]`."""
    cells = re.split(r"\s*,\s*|\s+", text.replace("−", "-").strip().strip("[]").strip(" ,"))
    for cell in cells:
        if not _NUMBER.fullmatch(cell):
            raise UsageError(f"{cell!r} is not a number. Write a row as 1000,1001 or -1,-inf.")
    return [float(cell) for cell in cells]


def read_table(file: Path) -> tuple[Array, list[str]]:
    """The logits, and what else the file holds. A single column is one row, as NumPy saves it."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            logits, skipped = _table(_lines(stream))
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{file}: {error}") from None
    return logits.T if logits.shape[1] == 1 else logits, skipped


def _lines(stream: TextIO) -> Iterator[Line]:
    sample = itertools.islice(filter(re.compile("[0-9]").search, stream), _SAMPLE)
    signs = [set(text.strip()) for text in sample]
    common = (mark for mark in ";\t|," if 2 * sum(mark in some for some in signs) >= len(signs))
    delimiter = next(common, " ")
    stream.seek(0)
    for number, text in enumerate(stream, 1):
        if _COMMENT.match(text):
            yield number, re.split(r" *[,;|\t] *| +", text.strip("# \n")), True
        elif text := text.replace("−", "-").strip(" \n"):
            (cells,) = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
            yield number, list(map(str.strip, cells)), False


def _table(lines: Iterator[Line]) -> tuple[Array, list[str]]:
    above: list[Line] = []
    for start, first, comment in lines:
        if not comment and _is_row(first):
            break
        above.append((start, first, comment))
    else:
        raise ValueError("there is no row of numbers.")
    names = _header(above, first)
    numbers = _Numbers(names, start, first)
    passed = array.array("I", [number for number, _, _ in above])
    for number, cells, comment in itertools.chain([(start, first, False)], lines):
        if comment or not any(cells):
            passed.append(number)
        else:
            numbers.add(number, cells)
    skipped = [numbers.title(at) for at in numbers.others]
    if passed:
        listed = ", ".join(map(str, passed[:_LISTED])) + (", ..." if passed[_LISTED:] else "")
        skipped.append(f"lines of headings, comments or empty cells ({listed})")
    return numbers.checked(), skipped


def _header(above: list[Line], first: list[str]) -> list[str]:
    """The last heading if it names each column; or a comment that does, as NumPy writes."""
    width = _filled(first)
    for comments in (False, True):
        cells = next((c for _, c, comment in above[::-1] if comment == comments and any(c)), [])
        if len(cells) == width - 1 > 1 and not comments:  # R names no index column
            cells = ["", *cells]
        names = cells[: _filled(cells)]
        prose = comments and any(map(_is_misnamed, names, first))
        if width <= len(names) <= len(first) and all(names[1:]) and not prose:
            return names
    return []


class _Numbers:
    """Gathers a table's logits, and what is needed to tell whether they are all logits."""

    def __init__(self, names: list[str], start: int, first: list[str]) -> None:
        self.start, self.first = start, first
        self.names, self.width = names, len(names) or _filled(first)
        self.others = [
            at
            for at, name in enumerate(names)
            if _NOT_LOGITS.fullmatch(name) or _is_word(first[at])
        ]
        self.columns = self.whole = sorted(set(range(self.width)) - set(self.others))
        self.values = array.array("d")
        self.comma, self.points, self.decimal_commas = "", False, False
        if not self.columns:
            raise ValueError("the header names no column of logits.")

    def title(self, at: int) -> str:
        return f"column {at + 1}" + (f" ({self.names[at]!r})" if self.names else "")

    def add(self, number: int, row: list[str]) -> None:
        if len(row) < self.width or any(row[self.width :]):
            raise ValueError(f"line {number} has {_filled(row)} values, not {self.width}.")
        for at in self.others:
            if _is_misnamed(self.names[at], row[at]):
                raise ValueError(
                    f"{self.title(at)} is named like an index or labels, but line {number} has "
                    f"{row[at]!r}. Delete that line or column, or rename it if it holds logits."
                )
            if not (_NOT_LOGITS.fullmatch(self.names[at]) or _is_word(row[at])):
                raise _no_number(self.start, at, self.first)  # it was no column of words after all
        cells = [row[at] for at in self.columns]
        text = "".join(cells)
        self.whole = [at for at in self.whole if _COUNT.fullmatch(row[at])]
        self.points = self.points or "." in text
        if "," in text:
            commas = [cell for cell in cells if "," in cell]
            self.comma = self.comma or f"{commas[0]!r} on line {number}"
            self.decimal_commas |= not all(map(_THOUSANDS.fullmatch, commas))
        if "," in text or "_" in text:  # Python would read an id such as 12_3 as 123
            cells = [cell.replace(",", ".").replace("_", "?") for cell in cells]
        try:
            self.values.extend(map(float, cells))
        except ValueError:
            at = next(at for at in self.columns if not _NUMBER.fullmatch(row[at]))
            raise _no_number(number, at, row) from None

    def checked(self) -> Array:
        if self.comma and (self.points or not self.decimal_commas):
            raise ValueError(
                f"the comma in {self.comma} may mark thousands or decimals. Write numbers with a "
                "decimal point and no grouping."
            )
        logits = np.frombuffer(self.values).reshape(-1, len(self.columns))
        if len(logits) > 1:
            self._refuse_counts(logits)
        return logits

    def _refuse_counts(self, logits: Array) -> None:
        """The rule for what is ambiguous: whole numbers that stand out may count something."""
        fractions, first = self.points or self.decimal_commas, self.first
        rows, n = logits.shape

        def numbering(values: Array) -> bool:
            if fractions:
                return len(np.unique(values)) == len(values)
            return n > 1 and np.array_equal(values, np.arange(len(values)))

        if not self.names and all(map(str.isdigit, first[:n])) and numbering(logits[0]):
            raise ValueError(
                f"line {self.start} ({', '.join(first[:3])}, ...) may be a header of column "
                f"numbers. Delete it, or write {first[0]}.0 if it holds logits."
            )
        odd = [at for at in self.columns[:1] if at in self.whole and numbering(logits[:, 0])]
        if fractions and rows > _CHANCE and 2 * len(self.whole) <= n:
            odd += self.whole
        # An index or labels that were stacked on an array of logits have a point, as those do.
        sample = logits[:_SAMPLE]
        if (np.floor(sample) < sample).any():
            if rows > _CHANCE and np.array_equal(sample[:, 0], np.arange(len(sample))):
                odd += self.columns[:1]
            if np.isin(sample[:, -1], range(n - 1)).all() and sample[:, -1].any():
                odd += self.columns[-1:]
        for at in odd:
            if not (self.names and "logit" in self.names[at].lower()):
                raise ValueError(
                    f"{self.title(at)} may be an index or labels, as it holds only whole numbers. "
                    "Delete it, or name it in a header: 'label' to skip it, or 'logit' to read it."
                )


def _no_number(number: int, at: int, row: list[str]) -> ValueError:
    return ValueError(
        f"line {number}, column {at + 1} is {row[at][:40]!r}, which is not a number. Keep only "
        "logits in the file, and write a masked one as -inf."
    )


def _filled(cells: list[str]) -> int:
    return max((count for count, cell in enumerate(cells, 1) if cell), default=0)


def _is_word(cell: str) -> bool:
    return not (re.search("[0-9]", cell) or _VALUE.fullmatch(cell))


def _is_misnamed(name: str, cell: str) -> bool:
    """Whether the name is that of an index or labels, and the cell can be neither."""
    fraction = _NUMBER.fullmatch(cell) and not float(cell.replace(",", ".")).is_integer()
    return bool(_NOT_LOGITS.fullmatch(name) and (fraction or cell.lower() == "total"))


def _is_row(cells: list[str]) -> bool:
    """Whether it holds values. Column numbers beside a name, or after a gap, are a header."""
    cells = cells[: _filled(cells)]
    values = [cell for cell in cells if _VALUE.fullmatch(cell)]
    counted = values == [str(count) for count in range(len(values))]
    if counted and 1 < len(values) < len(cells) and all(cells[1:]):
        return False
    named = any(map(_NOT_LOGITS.fullmatch, filter(None, cells)))
    return bool(values) and not (named and all(map(str.isdigit, values)))
