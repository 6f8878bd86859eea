"""Logits as text: a CSV file, or one typed row. What may not be logits is refused, not guessed.

The first lines show where the rows start, and which columns hold logits. Then all rows are read.
Last, lines and columns that may be something else are refused, each with its remedy.
"""

import array
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.dtypes import Array
from ..core.errors import UsageError
from .csv_cells import NUMBER, Numbers, chunks_of, delimiter_of

# What programs write in a cell that has no value, and numbers that are mistyped or in brackets.
_SPOILT = re.compile(r"|n/?a|null|none|-|#[A-Z]+[/!?].*|[\[(+-]*[0-9]+[.,_][0-9].*", re.I)
_COUNTS = re.compile(
    r"|#|unnamed: \d+|(.*[ _])?(index|idx|id|row|sample|step|label|target)s?|class", re.I
)
_WORDS = re.compile(r"token|text|word|prompt", re.I)
_COMMENT = re.compile(r"#(?![A-Z]+[/!?])|sep=")  # but not a spreadsheet's #N/A
_FIX = "Delete it, or name it in a header: 'label' to skip it, or 'logit' to read it."


def parse_row(text: str) -> list[float]:
    """A row such as `1000,1001` or `[-1 -inf]`."""
    cells = re.split(r"\s*,\s*|\s+", text.replace("−", "-").strip().strip("[]").strip(" ,"))
    for cell in cells:
        if not NUMBER.fullmatch(cell):
            raise UsageError(f"{cell!r} is not a number. Write a row as 1000,1001 or -1,-inf.")
    return [float(cell) for cell in cells]


@dataclass(frozen=True)
class _Table:
    start: int  # the lines above its first row
    first: Sequence[str]  # that row's cells
    names: Sequence[str]  # none if it has no header
    columns: list[int]  # that hold logits

    @property
    def other_columns(self) -> list[int]:
        return sorted(set(range(len(self.first))) - set(self.columns))

    def title(self, at: int) -> str:
        return f"column {at + 1}" + (f" ({self.names[at]!r})" if self.names else "")


def read_table(file: Path) -> tuple[Array, list[str]]:
    """The logits, and what else the file holds. A single column is one row, as NumPy saves it."""
    try:
        logits, skipped = _read(file)
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except ValueError as error:
        cause = str(error).split("C error: ")[-1].strip()
        cause = cause.replace(
            "EOF inside string starting at row", "a quote is left open after line"
        )
        raise UsageError(f"{file}: {cause}") from None
    return logits.T if logits.shape[1] == 1 else logits, skipped


def _read(file: Path) -> tuple[Array, list[str]]:
    delimiter = delimiter_of(file)
    chunks = chunks_of(file, delimiter)
    head = next(chunks, np.zeros((0, 0)))
    table, numbers = _table([_trimmed(line) for line in head]), Numbers()
    values, comments, line = array.array("d"), 0, 0
    for cells in itertools.chain([head], chunks):
        lines = np.arange(line, line := line + len(cells))
        filled = (lines >= table.start) & (cells != "").any(axis=1)
        is_row = filled & [not _is_comment(each, table) for each in cells]
        comments += int(filled.sum() - is_row.sum())
        _check_other_cells(table, cells[is_row], lines[is_row])
        part = numbers.read(cells[is_row][:, table.columns], lines[is_row], table.columns)
        values.frombytes(part.tobytes())
    logits = np.frombuffer(values).reshape(-1, len(table.columns))
    numbers.check_commas()
    has_two_cells = delimiter == "," and len(table.first) == 2 and not table.names
    has_no_decimal_mark = not numbers.has_points and not numbers.first_comma
    if has_two_cells and has_no_decimal_mark and len(logits) > 1 and logits[:, -1].min() >= 0:
        raise ValueError(
            "each line may be two whole numbers, or one with a decimal comma. Write numbers with "
            "a decimal point."
        )
    _refuse_counts(table, logits)
    _refuse_an_odd_name(table)
    counts = {"lines above the first row": table.start, "comment lines": comments}
    lines_skipped = [f"{count} {what}" for what, count in counts.items() if count]
    return logits, [*map(table.title, table.other_columns), *lines_skipped]


def _trimmed(line: Iterable[str]) -> list[str]:
    cells = [cell.strip() for cell in line]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _table(head: Sequence[list[str]]) -> _Table:
    """From a file's first lines: where its rows start, their header, and the columns of logits."""
    start = next((at for at, cells in enumerate(head) if _is_row(cells)), None)
    if start is None:
        raise ValueError("there is no row of numbers.")
    names = _header(head[:start], head[start])
    first = head[start] + [""] * (len(names) - len(head[start]))
    rows = [first, *(cells for cells in head[start + 1 :] if len(cells) == len(first))]
    columns = [
        at
        for at, cells in enumerate(zip(*rows, strict=True))
        if not (names and (_COUNTS.fullmatch(names[at]) or _WORDS.fullmatch(names[at])))
        and not _are_words(cells)
    ]
    if not columns:
        raise ValueError("no column holds logits.")
    return _Table(start, first, names, columns)


def _is_row(cells: Sequence[str]) -> bool:
    """Whether a line holds values, and is no title, header or comment."""
    values = [cell for cell in cells if NUMBER.fullmatch(cell)]
    if not values:
        return False
    is_a_token = cells[1:] and re.fullmatch(r"#+([^\s\d.+-]\S*)?", cells[0])  # such as ##ing
    if _COMMENT.match(cells[0]) and not (is_a_token and NUMBER.fullmatch(cells[1])):
        return False
    if not all(map(str.isdigit, values)):
        return True
    # Whole numbers beside a name may be the columns' numbers.
    if any(map(_COUNTS.fullmatch, filter(None, cells))):
        return False
    numbered = values == [str(count) for count in range(len(values))]
    beside_a_name = len(values) < len(cells) and (len(values) > 1 or not cells[0])
    return not (numbered and beside_a_name and all(cells[1:]))


def _header(above: Sequence[list[str]], first: Sequence[str]) -> list[str]:
    """The last heading if it names each column; or else a comment that does, as NumPy writes."""
    headings = [cells for cells in above if cells and not _COMMENT.match(cells[0])]
    names = headings[-1] if headings else []
    if len(names) == len(first) - 1 > 1:  # R names no index column
        names = ["", *names]
    if len(names) >= len(first) and all(names[1:]):
        return names
    comments = [cells for cells in above if cells and _COMMENT.match(cells[0])]
    names = re.split(r"[\s,;|]+", " ".join(comments[-1]).strip("# ")) if comments else []
    return names if len(names) == len(first) and not any(map(_is_misnamed, names, first)) else []


def _are_words(cells: Sequence[str]) -> bool:
    numbers = sum(bool(NUMBER.fullmatch(cell.lstrip("# "))) for cell in cells)
    words = sum(not _SPOILT.fullmatch(cell.lstrip("# ") or cell) for cell in cells) - numbers
    return words > 0 and words >= 2 * numbers


def _is_comment(cells: Array, table: _Table) -> bool:
    """In a column of words, # may start a token. That line has numbers where the logits are."""
    if not _COMMENT.match(cells[0]):
        return False
    return 0 in table.columns or not any(map(NUMBER.fullmatch, cells[table.columns]))


def _is_misnamed(name: str, cell: str) -> bool:
    """Whether the name is that of an index or labels, and the cell can be neither."""
    if not _COUNTS.fullmatch(name):
        return False
    if NUMBER.fullmatch(cell):
        return not float(cell.replace(",", ".").replace("−", "-")).is_integer()
    return cell.lower() == "total"


def _check_other_cells(table: _Table, cells: Array, lines: Array) -> None:
    width = len(table.first)
    if (longer := (cells[:, width:] != "").any(axis=1)).any():
        raise ValueError(f"line {lines[longer][0] + 1} has more than {width} values.")
    for at in table.other_columns if table.names else ():
        for line, cell in zip(lines, cells[:, at], strict=True):
            if _is_misnamed(table.names[at], cell):
                raise ValueError(
                    f"{table.title(at)} is named like an index or labels, but line {line + 1} has "
                    f"{cell!r}. Delete that line or column, or rename it if it holds logits."
                )


def _refuse_counts(table: _Table, logits: Array) -> None:
    """Whole numbers that stand out from the rest may be column numbers, an index or labels."""
    parts = np.array_split(logits, 8)  # which keeps the copies small
    whole = np.all([(np.isfinite(x) & (np.floor(x) == x)).all(axis=0) for x in parts], axis=0)
    if _may_be_column_numbers(table, logits, has_fractions=not whole.all()):
        raise ValueError(
            f"line {table.start + 1} ({', '.join(table.first[:3])}, ...) may be a header of column "
            f"numbers. Delete it, or write {table.first[0]}.0 if it holds logits."
        )
    for at in np.compress(_may_be_counts(table, logits, whole), table.columns):
        if not table.names or "logit" not in table.names[at].lower():
            raise ValueError(
                f"{table.title(at)} may be an index or labels, as it holds only whole numbers. "
                f"{_FIX}"
            )


def _may_be_column_numbers(table: _Table, logits: Array, has_fractions: bool) -> bool:
    rows, n = logits.shape
    if rows == 1 or table.names or not all(map(str.isdigit, table.first)):
        return False
    if has_fractions:  # they may be any distinct numbers, such as those of tokens
        return bool(len(np.unique(logits[0])) == n)
    return n > 1 and np.array_equal(logits[0], np.arange(n))


def _may_be_counts(table: _Table, logits: Array, whole: Array) -> Array:
    """For each column, whether it may be an index or labels. `whole` ones have no fraction."""
    (rows, n), has_fractions = logits.shape, not whole.all()
    written_whole = whole & [not set(table.first[at]) & set(".,") for at in table.columns]
    few_are_whole = has_fractions and rows > 2 and 2 * whole.sum() <= n
    suspect: Array = written_whole & few_are_whole
    # An index comes first. It stands out from the next column, or it counts the rows.
    if n > 1 and rows > 1:
        counts_the_rows = np.array_equal(logits[:, 0], np.arange(rows))
        suspect[0] |= written_whole[0] and has_fractions and not whole[1]
        suspect[0] |= counts_the_rows and (rows > 2 or not has_fractions)
    # Labels come last, and each is the number of another column.
    if has_fractions and np.isin(logits[:, -1], range(n - 1)).all():
        suspect[-1] |= not whole[-2] and (logits[:, -1].any() or written_whole[-1])
    return suspect


def _refuse_an_odd_name(table: _Table) -> None:
    names = {at: table.names[at] for at in table.columns} if table.names else {}
    odd = [at for at, name in names.items() if not re.search(r"logit|\d+\W*$", name, re.I)]
    if odd and 2 * len(odd) < len(names):
        raise ValueError(
            f"{table.title(odd[0])} may not hold logits, as it is not named as the others are. "
            f"{_FIX}"
        )
