"""Kernels that run alone in a child process, where a crash or a hang is only an outcome."""

import contextlib
from collections.abc import Sequence
from typing import Self

from ..core.dtypes import Array
from ..core.errors import UsageError
from .builtin import BUILTINS
from .kernel import Kernel, Outcome, Spec, Target, Traits
from .loading import is_native, load
from .process import Child, ChildError

# Importing a framework or compiling a file is not held to the time-out of one call.
LOADING_SECONDS = 300.0

_loaded: dict[Spec, Kernel] = {}  # in the child


def _load(spec: Spec) -> Traits:
    if spec not in _loaded:
        _loaded[spec] = load(spec)
    return _loaded[spec].traits


def _call(spec: Spec, arguments: Sequence[Array], layouts: Sequence[str]) -> Outcome:
    return _loaded[spec](arguments, layouts)


class IsolatedKernel:
    def __init__(self, spec: Spec, child: Child) -> None:
        self.spec, self.child = spec, child
        self.traits = self._load()

    def _load(self) -> Traits:
        try:
            patience = max(LOADING_SECONDS, self.spec.settings.timeout)
            traits = self.child.run(_load, self.spec, timeout=patience)
        except ChildError as error:
            raise UsageError(f"Cannot load {self.spec.target}: its process {error}.") from None
        self.loaded_in = self.child.starts
        return traits

    def __call__(self, arguments: Sequence[Array], layouts: Sequence[str]) -> Outcome:
        self.child.start()
        if self.loaded_in != self.child.starts:
            self._load()
        try:
            timeout = self.spec.settings.timeout
            return self.child.run(_call, self.spec, arguments, layouts, timeout=timeout)
        except ChildError as error:
            return Outcome(failure=error.kind, message=str(error))


class Kernels(contextlib.AbstractContextManager["Kernels"]):
    """Opens kernels, with one child process for each target that needs one."""

    def __init__(self, isolate: bool) -> None:
        self.isolate = isolate
        self._children: dict[Target, Child] = {}

    def prepare(self, target: Target, *modules: str) -> Child | None:
        """Start the target's process, which then warms up while we do."""
        # Native code always gets one: loading a -ffast-math library changes how a process rounds.
        foreign = isinstance(target, str) and target not in BUILTINS
        if not (is_native(target) or (self.isolate and foreign)):
            return None
        child = self._children.setdefault(target, Child(__name__, *modules))
        child.start()
        return child

    def open(self, spec: Spec) -> Kernel:
        child = self.prepare(spec.target)
        return IsolatedKernel(spec, child) if child else load(spec)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        for child in self._children.values():
            child.close()
