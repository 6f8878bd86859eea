"""A numerical-stability fuzzer for softmax and its family.

Names load on first use, so importing this package, as every pytest run does, costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import formula as formula
    from . import strategies as strategies
    from .api import assert_stable as assert_stable
    from .api import check as check
    from .api import compare as compare
    from .core.errors import SoftfuzzError as SoftfuzzError
    from .core.errors import UsageError as UsageError
    from .core.records import Finding as Finding
    from .judging.closeness import assert_close as assert_close
    from .judging.judgement import exact as exact
    from .judging.judgement import judge as judge
    from .reports.report import Report as Report
    from .scanning.scan import scan as scan

__version__ = "0.4.0"

_HOMES = {
    "Finding": "core.records",
    "Report": "reports.report",
    "SoftfuzzError": "core.errors",
    "UsageError": "core.errors",
    "assert_close": "judging.closeness",
    "assert_stable": "api",
    "check": "api",
    "compare": "api",
    "exact": "judging.judgement",
    "judge": "judging.judgement",
    "scan": "scanning.scan",
}
_MODULES = ("formula", "strategies")
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
