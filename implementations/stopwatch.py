"""Time a function where it is called: in its own process, and on its own arrays."""

import math
import timeit
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..core.heap import keep_temporaries_on_the_heap


class Stopwatch:
    """Makes a call. While `span` is set, it then repeats the call for about that many seconds."""

    def __init__(self, synchronise: Callable[[], object] = lambda: None) -> None:
        self.synchronise = synchronise  # waits for a device
        self.span = 0.0
        self.seconds = math.nan  # for one call, in the last span

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        keep_temporaries_on_the_heap()
        result = function(*arguments)  # which also warms the caches

        def seconds_for_each(calls: int) -> float:
            self.synchronise()
            loop = timeit.timeit(lambda: function(*arguments), timer=perf_counter, number=calls)
            return (loop + timeit.timeit(self.synchronise, timer=perf_counter, number=1)) / calls

        if self.span:
            self.seconds = seconds_for_each(1)
            if (calls := int(self.span / self.seconds)) > 1:
                self.seconds = seconds_for_each(calls)
        return result
