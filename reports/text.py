"""Numbers and users' text, as a reader should see them."""

import math
import re
import textwrap

WIDTH = 80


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
