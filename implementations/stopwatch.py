"""Time a function where it is called: in its own process, and on its own arrays."""

import math
import timeit
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..core.heap import keep_temporaries_on_the_heap

LOOPS = 8  # in a span
FLUSHED_BYTES = 2**28  # several times the largest L2 cache of a GPU


class Stopwatch:
    """Makes a call. While `span` is set, it then repeats the call for about that many seconds."""

    def __init__(self) -> None:
        self.span = 0.0
        self.seconds = math.nan  # for one call, in the fastest loop of the last span

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the last call's result, so that it is a timed call which gets judged."""
        keep_temporaries_on_the_heap()
        result = function(*arguments)  # which also warms the caches

        def call() -> None:
            nonlocal result
            result = None  # so that the call can have its memory again
            result = function(*arguments)

        if self.span:
            # After a pause, the first calls wait for fresh pages and for threads to wake.
            spent = self.seconds = self.seconds_for_each(call, 1)
            while spent + self.seconds < self.span:
                calls = math.ceil(self.span / LOOPS / self.seconds)
                seconds = self.seconds_for_each(call, calls)
                spent, self.seconds = spent + calls * seconds, min(self.seconds, seconds)
        return result

    def seconds_for_each(self, call: Callable[[], None], calls: int) -> float:
        return timeit.timeit(call, timer=perf_counter, number=calls) / calls


class DeviceStopwatch(Stopwatch):
    """By the device's own events, and from a cold cache, as Triton's do_bench times a kernel."""

    def __init__(self, torch: Any, device: str) -> None:
        super().__init__()
        self.torch, self.device = torch, device

    def seconds_for_each(self, call: Callable[[], None], calls: int) -> float:
        torch, backend = self.torch, self.torch.get_device_module(self.device)
        flushed = torch.empty(FLUSHED_BYTES, dtype=torch.int8, device=self.device)
        events = [[backend.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
        for start, end in events:
            flushed.zero_()
            start.record()
            call()
            end.record()
        backend.synchronize()
        milliseconds: float = sum(start.elapsed_time(end) for start, end in events)
        return milliseconds / 1000 / calls
