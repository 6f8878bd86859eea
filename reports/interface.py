"""How a user runs softfuzz, so that a message can spell options and commands in the same way."""

import re
from dataclasses import dataclass

from ..core.settings import OPTIONS

_OPTION = re.compile(r"(?<![\w-])--([a-z][a-z-]*)(?: ([\w.=+-]*[\w]))?")
_NAMING = ("op", "grade", "inside", "dtype")  # their values are words


@dataclass(frozen=True)
class Interface:
    keywords: bool = False  # options are Python's keywords, and not a command's
    run_file: str = ""  # the run.json that can be replayed
    update: str = ""  # the command that adds new faults to the baseline

    def spelled(self, text: str) -> str:
        """`text` spells options as the command line does."""
        if not self.keywords:
            return text
        parted = re.sub(r"(--[a-z-]+(?: (?!or |and )\S*\w)?) (?=--)", r"\1, ", text)
        return re.sub(r"\}, params=\{", ", ", _OPTION.sub(_as_keyword, parted))


COMMAND_LINE = Interface()


def _as_keyword(match: re.Match[str]) -> str:
    name, value = match[1].replace("-", "_"), match[2] or ""
    rest = match[0].removeprefix(f"--{match[1]}")
    if name == "param" and "=" in value:
        key, _, value = value.partition("=")
        return f'params={{"{key}": {_literal(value)}}}'
    if name == "update_baseline" or (name in OPTIONS and not OPTIONS[name].placeholder):
        return f"{name}=True{rest}"
    if name not in (*OPTIONS, "against"):
        return match[0]
    is_value = value[:1].isdigit() or (value and name in _NAMING)
    return f"{name}={_literal(value)}" if is_value else f"{name}={rest}"


def _literal(value: str) -> str:
    return value if re.fullmatch(r"-?\d[\d.e+-]*", value) else f'"{value}"'
