"""Numbers and users' text, as a reader should see them."""

import math
import re
import textwrap
from collections.abc import Sequence

WIDTH, LABEL_WIDTH = 80, 16


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, which could drive a terminal or break a file's format."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def wrapped(text: str, indent: str = "", hanging: str = "    ") -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def number(value: float | None, digits: int = 3) -> str:
    """Short, and "-" where there is none."""
    if value is None or math.isnan(value):
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def labelled(label: str, text: str) -> list[str]:
    """A paragraph of a finding. One that goes on from the last has no label."""
    return wrapped(text, (f"  {label}:" if label else "").ljust(LABEL_WIDTH), " " * LABEL_WIDTH)


def markdown(text: object) -> str:
    """Text that stays text in a Markdown paragraph, heading or table cell."""
    escaped = re.sub(
        r"[\\`*\[\]|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|^[-+]", r"\\\g<0>", printable(str(text))
    )
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def fenced(code: str, language: str = "") -> str:
    """A Markdown code block that nothing inside it can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}{language}\n{printable(code.rstrip(), keep=chr(10))}\n{fence}"


def percent(share: float) -> str:
    if not math.isfinite(share):
        return "-" if math.isnan(share) else "NaN/inf"
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def table(
    heads: Sequence[str], rows: Sequence[Sequence[str]], left: int, width: int = WIDTH
) -> list[str]:
    """The first `left` columns align left. A name too long for its column gets its own line."""
    cells_of = [[printable(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells_of, strict=True)]
    widths[0] = min(widths[0], width - sum(widths[1:]) - 2 * len(widths[1:]))
    lines: list[str] = []
    previous = None
    for name, *cells in cells_of:
        label = "" if name == previous else name
        if len(label) > widths[0]:
            lines, label = [*lines, label], ""
        previous = name
        padded = (
            cell.ljust(room) if at < left else cell.rjust(room)
            for at, (cell, room) in enumerate(zip((label, *cells), widths, strict=True))
        )
        lines.append("  ".join(padded).rstrip())
    return [*lines, ""]
