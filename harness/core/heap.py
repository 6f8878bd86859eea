"""Keep the allocator and the garbage collector from spending more time than the arithmetic does."""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Modules are never garbage, but going through them takes a fifth of an import's time.

    It is only for processes of our own, since what is alive afterwards is never collected.
    """
    modules_before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules_before:
            gc.freeze()
        gc.enable()


@functools.cache
def keep_temporaries_on_the_heap() -> None:
    """Freeing one large block stops glibc from returning smaller ones to the system.

    Otherwise each NumPy temporary is paged in anew, which doubles the time of a call or worse.
    """
    import numpy as np

    np.empty(30 * 2**20, np.uint8)
