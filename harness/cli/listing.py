"""`softfuzz list`."""

import re

from ..core.dtypes import DTYPES
from ..implementations.adapters.libraries import LIBRARIES
from ..implementations.builtin import BUILTINS
from ..inputs.attention_inputs import DENSE
from ..inputs.regimes import REGIMES
from ..ops import OPS
from ..reports.text import wrapped

_SPACE = "·"


def _unbroken(match: re.Match[str]) -> str:
    return match[0].replace(" ", _SPACE)


def listing() -> str:
    sections: dict[str, dict[str, object]] = {
        "ops": {name: op.signature for name, op in OPS.items()},
        "parameters": {
            name: " ".join(key for key in op.defaults if key != "causal")
            for name, op in OPS.items()
            if op.defaults
        },
        "built-in implementations": {name: module.__doc__ for name, module in BUILTINS.items()},
        "regimes": {name: regime.__doc__ for name, regime in REGIMES.items()},
        "more regimes, for attention": {name: sampler.__doc__ for name, sampler in DENSE.items()},
    }
    lines = []
    for title, entries in sections.items():
        width = max(map(len, entries))
        lines.append(title)
        for name, text in entries.items():
            # A line breaks between arguments, and not inside one's brackets.
            joined = re.sub(r"\[.*?\]|-> ", _unbroken, str(text).splitlines()[0])
            parts = wrapped(joined, f"  {name:{width}}  ", " " * (width + 4))
            lines += [part.replace(_SPACE, " ") for part in parts]
        lines.append("")
    for title, names in {"libraries  ": LIBRARIES, "dtypes     ": DTYPES}.items():
        lines += wrapped(", ".join(names), title, " " * len(title))
    return "\n".join(lines)
