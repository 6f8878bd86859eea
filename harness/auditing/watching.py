"""Stand in for the functions that compare arrays, and for those that show a tensor to a kernel."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import pytest

from ..core.errors import UsageError, describe
from ..core.origins import is_the_users

COMPARISONS = {
    "torch": ("allclose", "Tensor.allclose", "testing.assert_close", "testing.assert_allclose"),
    "numpy": ("allclose", "testing.assert_allclose"),
    "jax": ("numpy.allclose",),
    "triton": ("testing.assert_close",),
}
HELPER = re.compile(r"assert.*close|allclose", re.IGNORECASE)
LENDERS = ("data_ptr", "numpy", "__dlpack__")


class Watchers:
    """Each function is replaced in its home, and wherever the project's own modules hold it."""

    def __init__(self, watched: Callable[[Any], Any], helpers: Sequence[str]) -> None:
        self._watched, self._helpers, self._patch = watched, list(helpers), pytest.MonkeyPatch()
        self._stand_ins: dict[int, Any] = {}  # by the id of each function, and of its stand-in
        self._modules: set[str] = set()
        self.tape: Any = None

    def look_around(self) -> None:
        """At the modules that have been imported since the last call."""
        while self._helpers:
            module, _, path = self._helpers.pop().partition(":")
            try:
                self._replace(*_located(module, path))
            except Exception as error:
                raise UsageError(
                    f"audit-helpers names {module}:{path}, which gives {describe(error)}. "
                    "Write module:function, as the tests import it."
                ) from None
        new = sys.modules.keys() - self._modules
        self._modules |= new
        for library in new & COMPARISONS.keys():
            for path in COMPARISONS[library]:
                with contextlib.suppress(AttributeError):  # its version has none
                    self._replace(*_located(library, path))
        if "torch" in new:
            self._watch_kernels(sys.modules["torch"])
        if "torch._dynamo" in new:
            self._watch_compiled_code()
        for name in new:
            held = getattr(sys.modules.get(name), "__dict__", {})
            if is_the_users(held.get("__file__") or "<"):
                classes = [x for x in held.values() if type(x) is type and x.__module__ == name]
                for home in (sys.modules[name], *classes):
                    self._replace_within(home)

    def _replace_within(self, home: Any) -> None:
        for name, value in list(vars(home).items()):
            function = value.func if type(value) is functools.partial else value
            is_a_helper = type(function) is FunctionType and HELPER.search(function.__name__)
            if id(function) in self._stand_ins or (is_a_helper and not name.startswith("test")):
                self._replace(home, name)

    def _replace(self, home: Any, name: str) -> None:
        function = getattr(home, name)
        if getattr(function, "__module__", "").startswith(__name__.partition(".")[0]):
            return
        stand_in = self._stand_ins.get(id(function)) or self._watched(function)
        self._stand_ins |= {id(function): stand_in, id(stand_in): stand_in}
        binds = hasattr(type(function), "__get__") and not isinstance(
            inspect.getattr_static(home, name), staticmethod
        )
        self._patch.setattr(
            home, name, stand_in if binds or not inspect.isclass(home) else staticmethod(stand_in)
        )

    def _watch_kernels(self, torch: Any) -> None:
        def lending(method: Any) -> Any:
            @functools.wraps(method)
            def lend(x: Any, *args: Any, **kwargs: Any) -> Any:
                result = method(x, *args, **kwargs)
                if not torch.compiler.is_compiling() and self.tape:
                    self.tape.lend(x)
                return result

            return lend

        for name in LENDERS:
            self._patch.setattr(torch.Tensor, name, lending(getattr(torch.Tensor, name)))
        compile = torch.compile

        @functools.wraps(compile)
        def watched_compile(*args: Any, **kwargs: Any) -> Any:
            self._watch_compiled_code()
            return compile(*args, **kwargs)

        self._patch.setattr(torch, "compile", watched_compile)

    def _watch_compiled_code(self) -> None:
        graph = importlib.import_module("torch._inductor.output_code").CompiledFxGraph
        if hasattr(run := graph.__call__, "__wrapped__"):
            return

        @functools.wraps(run)
        def as_a_kernel(compiled: Any, inputs: Any) -> Any:
            if not self.tape:
                return run(compiled, inputs)
            tensors = [x for x in inputs if hasattr(x, "untyped_storage")]
            return self.tape.as_a_kernel(lambda: run(compiled, inputs), tensors)

        self._patch.setattr(graph, "__call__", as_a_kernel)

    def undo(self) -> None:
        self._patch.undo()


def _located(module: str, path: str) -> tuple[Any, str]:
    """A function's module or class, and its name there."""
    *parts, name = path.split(".")
    return functools.reduce(getattr, parts, importlib.import_module(module)), name
