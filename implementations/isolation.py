"""Kernels that run alone in a child process, where a crash or a hang is only an outcome."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

from ..core.dtypes import Array
from ..core.errors import OutOfTimeError, UnsupportedError, UsageError
from ..core.heap import importing
from .builtin import BUILTINS
from .kernel import Kernel, Outcome, Spec, T, Target, Traits
from .loading import is_native, load
from .process import Child, ChildError

# Importing a framework or compiling a file is not held to the time-out of one call.
LOADING_SECONDS = 300.0
# Each holds three of our file descriptors, and a framework's few hundred MB. Four is enough to
# run all the library targets side by side.
MOST_CHILDREN = 4

_loaded: dict[Spec, Kernel] = {}  # in the child


def _load(spec: Spec) -> Traits:
    with importing():
        _loaded[spec] = load(spec)
    return _loaded[spec].traits


def _call(spec: Spec, method: str, *arguments: Any) -> tuple[Any, Traits]:
    """With the kernel's traits, which change once a call has shown its framework."""
    kernel = _loaded[spec]
    return getattr(kernel, method)(*arguments), kernel.traits


class Host:
    """The process of one target, which its cells share for as long as no call in it fails."""

    def __init__(self, child: Child, running: list["Host"], team: int) -> None:
        self.child, self.team = child, team
        self._running = running  # all hosts that have a process, the longest idle first
        self._loaded: set[Spec] = set()
        self.failed: Spec | None = None

    def start(self) -> None:
        if self in self._running:
            self._running.remove(self)
        if len(self._running) == MOST_CHILDREN:
            self._running[0].stop()
        self._running.append(self)
        self.child.start()

    def stop(self) -> None:
        self.child.close()
        self._loaded.clear()
        self.failed = None
        if self in self._running:
            self._running.remove(self)

    def load(self, spec: Spec) -> Traits:
        self.start()
        try:
            patience = max(LOADING_SECONDS, spec.settings.timeout)
            traits = self.child.run(_load, spec, timeout=patience)
        except ChildError as error:
            self.stop()
            raise UsageError(f"Cannot load {spec.target}: its process {error}.") from None
        self._loaded.add(spec)
        return replace(traits, team=self.team)

    def make_ready(self, spec: Spec) -> bool:
        """Returns whether the kernel had to be loaded."""
        # A failure can spoil every later call, as an illegal access does on a GPU.
        if self.failed not in (None, spec):
            self.stop()
        self.start()
        fresh = spec not in self._loaded
        if fresh:
            self.load(spec)
        return fresh


class IsolatedKernel:
    def __init__(self, spec: Spec, host: Host, kernels: "Kernels") -> None:
        self.spec, self.host, self.traits = spec, host, host.load(spec)
        self.kernels = kernels
        self._warming_seconds: float | None = None  # that its first call took

    def __call__(
        self, arguments: Sequence[Array], layouts: Sequence[str], span: float = 0
    ) -> Outcome:
        outcome: Outcome = self._asked(3 if span else 1, "__call__", arguments, layouts, span)
        return outcome

    def run(self, function: Callable[..., T], *arguments: Any, calls: float = 1) -> T | Outcome:
        answer: T | Outcome = self._asked(calls, "run", function, *arguments)
        return answer

    def _asked(self, calls: float, method: str, *arguments: Any) -> Any:
        spec, host = self.spec, self.host
        fresh = host.make_ready(spec)
        # A first call may build the kernel, and after a restart may do so again.
        first, start = self._warming_seconds is None, time.monotonic()
        patience = spec.settings.timeout * calls
        patience += 2 * (self._warming_seconds or 0) if fresh else 0
        patience = max(patience, LOADING_SECONDS) if first else patience
        timeout = min(patience, self.kernels.deadline - start)
        if timeout <= 0:
            raise OutOfTimeError
        try:
            outcome, traits = host.child.run(_call, spec, method, *arguments, timeout=timeout)
        except ChildError as error:
            host.stop()
            if error.kind == "timeout" and timeout < patience:
                raise OutOfTimeError from None
            if error.kind == "timeout" and first:
                raise UnsupportedError(
                    f"its first call gave {error}. If it is still building then, raise --timeout"
                ) from None
            return Outcome(failure=error.kind, message=str(error))
        if first:
            self._warming_seconds = time.monotonic() - start
        self.traits = replace(self.traits, source=traits.source, guarded=traits.guarded)
        if isinstance(outcome, Outcome) and outcome.failure:
            host.failed = spec
        return outcome

    def restart(self) -> bool:
        self.host.stop()
        return True


class Kernels(contextlib.AbstractContextManager["Kernels"]):
    """Opens kernels. A target that needs a process has one only while it is among the latest."""

    def __init__(self, isolate: bool) -> None:
        self.isolate = isolate
        self.deadline = math.inf  # by time.monotonic; a call in another process is cut short then
        self._hosts: dict[Target, Host] = {}
        self._running: list[Host] = []
        self._opened: dict[Spec, Kernel] = {}
        self._local: dict[int, tuple[Spec, Kernel]] = {}

    def prepare(self, target: Target, *modules: str) -> None:
        """Start the target's process if there is room, so that it warms up while we do."""
        host = self._host(target, *modules)
        if host and len(self._running) < MOST_CHILDREN:
            host.start()

    def open(self, spec: Spec) -> Kernel:
        host = self._host(spec.target)
        if host is None:
            # Equal specs may hold different functions of one name, so only the same one shares.
            if id(spec) not in self._local:
                self._local[id(spec)] = spec, load(spec)
            return self._local[id(spec)][1]
        if spec not in self._opened:
            self._opened[spec] = IsolatedKernel(spec, host, self)
        return self._opened[spec]

    def _host(self, target: Target, *modules: str) -> Host | None:
        # Native code always gets one: loading a -ffast-math library changes how a process rounds.
        foreign = isinstance(target, str) and target not in BUILTINS
        if not (is_native(target) or (self.isolate and foreign)):
            return None
        if target not in self._hosts:
            team = len(self._hosts) // MOST_CHILDREN
            self._hosts[target] = Host(Child(__name__, *modules), self._running, team)
        return self._hosts[target]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        for host in self._hosts.values():
            host.stop()
