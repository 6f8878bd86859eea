"""`softfuzz list`."""

from ..core.dtypes import FORMATS
from ..core.signatures import SIGNATURES
from ..implementations.adapters.libraries import LIBRARIES
from ..implementations.builtin import BUILTINS
from ..inputs.regimes import REGIMES


def listing() -> str:
    sections: dict[str, dict[str, object]] = {
        "ops": dict(SIGNATURES),
        "built-in implementations": {name: module.__doc__ for name, module in BUILTINS.items()},
        "regimes": {name: regime.__doc__ for name, regime in REGIMES.items()},
    }
    lines = []
    for title, entries in sections.items():
        width = max(map(len, entries))
        lines.append(title)
        for name, text in entries.items():
            line = f"  {name:{width}}  {str(text).splitlines()[0]}"
            lines.append(
                line if len(line) <= 80 else line.replace(" -> ", f"\n{'':{width + 4}}-> ")
            )
        lines.append("")
    return "\n".join(
        [*lines, f"libraries  {', '.join(LIBRARIES)}", f"dtypes     {', '.join(FORMATS)}"]
    )
