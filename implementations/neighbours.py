"""Let each file import the modules that lie beside it, though another folder has the same names."""

import os
import sys
from pathlib import Path

_preferred: Path | None = None


def prefer(folder: Path) -> None:
    """Search this folder first, and forget the users' modules that would hide its own."""
    global _preferred
    _preferred = folder
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    here = {entry.removesuffix(".py") for entry in os.listdir(folder)} - {"__main__", "softfuzz"}
    namesakes = [name for name in list(sys.modules) if _top(name) in here]
    hiding = {_top(name) for name in namesakes if _hides(name, folder)}
    for name in namesakes:
        if _top(name) in hiding:
            del sys.modules[name]


def return_to(folder: Path) -> None:
    """Before a call, as a function may import when it runs."""
    if folder != _preferred and folder.is_dir():
        prefer(folder)


def _top(name: str) -> str:
    return name.partition(".")[0]


def _hides(name: str, folder: Path) -> bool:
    file = getattr(sys.modules[name], "__file__", None)
    if not file or _top(name) in sys.stdlib_module_names or "site-packages" in Path(file).parts:
        return False
    stem = folder.joinpath(*name.split("."))
    own = (stem.with_suffix(".py"), stem / "__init__.py")
    return any(path.is_file() and path.resolve() != Path(file).resolve() for path in own)
