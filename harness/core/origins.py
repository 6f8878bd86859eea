"""Where a step of a program was written."""

import functools
import itertools
import linecache
import os
import sysconfig
import traceback
from dataclasses import dataclass
from types import CodeType

LONGEST_EXPRESSION = 70  # characters


@dataclass(frozen=True)
class Origin:
    file: str = ""
    line: int = 0
    end_line: int = 0
    columns: tuple[int | None, int | None] = (None, None)  # in bytes of UTF-8
    backward: bool = False  # the step belongs to the gradient of that expression

    @property
    def expression(self) -> str:
        """Its source text, on one line. Empty if the file can't be read."""
        numbers = range(self.line, self.end_line + 1)
        lines = [linecache.getline(self.file, number).encode() for number in numbers] or [b""]
        lines[-1] = lines[-1][: self.columns[1]]
        lines[0] = lines[0][self.columns[0] :]
        text = " ".join(b" ".join(lines).decode(errors="replace").split())
        return text if len(text) <= LONGEST_EXPRESSION else f"{text[: LONGEST_EXPRESSION - 3]}..."

    @property
    def place(self) -> str:
        """As `file:line`, from the working directory or from the folder of installed packages."""
        file = self.file.rpartition(f"site-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
        return f"{file}:{self.line}" if file else ""


def is_the_users(file: str) -> bool:
    """Whether code is neither ours, nor Python's, nor that of an installed package."""
    others = (os.path.dirname(os.path.dirname(__file__)), sysconfig.get_path("stdlib"), "<")
    return not file.startswith(others) and "site-packages" not in file


def raised_at(error: BaseException) -> str:
    """The last line of the user's own code on the way to an exception, as `file:line`."""
    places = (
        Origin(frame.f_code.co_filename, line).place
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_the_users(frame.f_code.co_filename)
    )
    return ["", *places][-1]


@functools.lru_cache(4096)
def origin_of(file: str, code: CodeType, offset: int) -> Origin:
    """Of the instruction at a frame's `f_lasti`. Code objects of two files can be equal."""
    positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
    line, end_line, *columns = next(positions)
    return Origin(file, line or 0, end_line or 0, (columns[0], columns[1]))
