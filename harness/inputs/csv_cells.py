"""The cells of a CSV file, as pandas splits them, and the numbers in those."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..core.dtypes import Array
from ..core.settings import LONGEST_ROW

NUMBER = re.compile(r"[+−-]?(([0-9]+[.,]?[0-9]*|\.[0-9]+)(e[+−-]?[0-9]+)?|inf|infinity|nan)", re.I)
HEAD = 50  # lines: enough to outvote any titles
_DELIMITERS = (";", "\t", "|", ",", r"\s+")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_CHUNKS = 400  # in which a file is read, as its cells take far more memory than their numbers
_FEWEST_CELLS = 1024  # in a chunk
SPARE_COLUMNS = 8


def _lines(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig") as stream:
        yield from stream


def delimiter_of(file: Path) -> str:
    """The one that leaves the most numbers in the first lines that have a digit."""
    head = list(itertools.islice(filter(re.compile("[0-9]").search, _lines(file)), HEAD))

    def numbers(delimiter: str) -> int:
        pattern = delimiter.replace("|", r"\|")
        # The end of a long line tells as much as all of it.
        cells = (cell for line in head for cell in re.split(pattern, line[-4096:]))
        return sum(bool(NUMBER.fullmatch(cell.strip().strip('"'))) for cell in cells)

    return max(_DELIMITERS, key=numbers)


def chunks_of(file: Path, delimiter: str) -> Iterator[Array]:
    """All its lines, as tables of text. Short lines are filled up with empty cells."""
    import pandas as pd

    spaced = delimiter == r"\s+"
    widths = (len(line.split()) if spaced else line.count(delimiter) + 1 for line in _lines(file))
    width = max(widths, default=0)
    if width > LONGEST_ROW + 1:
        raise ValueError(f"a line has more values than the limit, {LONGEST_ROW}.")
    if not width:
        return
    cells = max(file.stat().st_size // _CHUNKS, _FEWEST_CELLS)
    with pd.read_csv(
        file,
        sep=delimiter,
        # A quoted line break spreads a row's cells over two lines, or more.
        names=range(width + SPARE_COLUMNS),
        dtype=object,
        encoding="utf-8-sig",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        chunksize=max(cells // width, HEAD),
    ) as chunks:
        for chunk in chunks:
            yield chunk.to_numpy()


class Numbers:
    """Reads the cells that should hold logits, and keeps track of how they mark decimals."""

    def __init__(self) -> None:
        self.has_points = False
        self.first_comma = ""  # where it is
        self._has_decimal_commas = False  # which can't be marks of thousands

    def read(self, cells: Array, lines: Array, columns: list[int]) -> Array:
        """Raises ValueError for a cell that is no number. Lines and columns count from 0."""
        import pandas as pd

        self.has_points = self.has_points or "." in "".join(cells.flat)
        unusual = np.isnan(pd.to_numeric(cells.ravel(), errors="coerce")).reshape(cells.shape)
        for row, at in np.argwhere(unusual):
            cell, line = cells[row, at].strip(), lines[row] + 1
            if not NUMBER.fullmatch(cell):
                raise ValueError(
                    f"line {line}, column {columns[at] + 1} is {cell[:40]!r}, which is not a "
                    "number. Keep only logits in the file, and write a masked one as -inf."
                )
            if "," in cell:
                self.first_comma = self.first_comma or f"{cell!r} on line {line}"
                self._has_decimal_commas |= not _THOUSANDS.fullmatch(cell)
            cells[row, at] = cell.replace(",", ".").replace("−", "-")
        return cells.astype(np.float64)  # pandas' own conversion can be a last place off

    def check_commas(self) -> None:
        if self.first_comma and (self.has_points or not self._has_decimal_commas):
            raise ValueError(
                f"the comma in {self.first_comma} may mark thousands or decimals. Write numbers "
                "with a decimal point and no grouping."
            )
