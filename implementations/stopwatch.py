"""Time a function where it is called: in its own process, and on its own arrays."""

import math
import timeit
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..core.heap import keep_temporaries_on_the_heap

LOOPS = 8  # in a span


class Stopwatch:
    """Makes a call. While `span` is set, it then repeats the call for about that many seconds."""

    def __init__(self, synchronise: Callable[[], object] = lambda: None) -> None:
        self.synchronise = synchronise  # waits for a device
        self.span = 0.0
        self.seconds = math.nan  # for one call, in the fastest loop of the last span

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        keep_temporaries_on_the_heap()
        result = function(*arguments)  # which also warms the caches

        def seconds_for_each(calls: int) -> float:
            self.synchronise()
            loop = timeit.timeit(lambda: function(*arguments), timer=perf_counter, number=calls)
            return (loop + timeit.timeit(self.synchronise, timer=perf_counter, number=1)) / calls

        if self.span:
            # After a pause, the first calls wait for fresh pages and for threads to wake.
            spent = self.seconds = seconds_for_each(1)
            while spent + self.seconds < self.span:
                calls = math.ceil(self.span / LOOPS / self.seconds)
                seconds = seconds_for_each(calls)
                spent, self.seconds = spent + calls * seconds, min(self.seconds, seconds)
        return result
