"""Keep the allocator from spending more time than the arithmetic does."""

import functools

import numpy as np


@functools.cache
def keep_temporaries_on_the_heap() -> None:
    """Freeing one large block stops glibc from returning smaller ones to the system.

    Otherwise each NumPy temporary is paged in anew, which doubles the time of a call or worse.
    """
    np.empty(30 * 2**20, np.uint8)
