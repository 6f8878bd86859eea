"""From a target to the adapter that runs it."""

import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.dtypes import LEVELS
from ..core.errors import InapplicableError, UnsupportedError, UsageError, choose, describe, require
from ..core.naming import target_of
from . import builtin, neighbours
from .adapters import libraries, native, onnx_models, python_functions
from .kernel import Kernel, LocalKernel, Spec, Target
from .task_models import Task

# The function may be in a namespace, and --call makes its name needless.
_NATIVE = re.compile(rf"(.+(?:{'|'.join(map(re.escape, native.SUFFIXES))}))(?::(.*))?")


def load(spec: Spec) -> Kernel:
    """Raises UsageError for a bad target, and UnsupportedError if it lacks this op or dtype."""
    target = spec.target
    if spec.settings.task:
        return _load_solution(spec, load_task(spec.settings.task))
    if not isinstance(target, str):
        return python_functions.load(spec, target, import_line(target_of(target)))
    if spec.signature.weights and not is_python(target):
        raise InapplicableError("it has no parameters")
    if spec.settings.like and not _takes_any_shape(spec, target):
        raise UsageError(
            f"--like applies to Python functions, and {target} takes rows of logits. Give their "
            "length with --n instead."
        )
    if spec.dtype in LEVELS and (target in builtin.BUILTINS or declares_dtypes(target)):
        raise UnsupportedError(f"{spec.dtype} needs a Python function, or torch or onnxruntime")
    if target in builtin.BUILTINS:
        return LocalKernel(spec, builtin.bind(spec, target))
    if target in libraries.LIBRARIES:
        return LocalKernel(spec, libraries.bind(spec, target))
    if target.endswith(".onnx"):
        return LocalKernel(spec, onnx_models.bind_file(spec, _file(target)))
    if match := _NATIVE.fullmatch(target):
        place, name = _file(match[1]), match[2] or ""
        named = all(part.isidentifier() for part in name.split("::"))
        if not named and (name or not spec.settings.call):
            raise UsageError(
                f"Name the function in {place}, as in {place}:softmax, or pass --call."
            )
        return LocalKernel(spec, native.bind(spec, place, name))
    place, name = _split(target)
    function, setup = _function(place, name), import_line(target)
    if not place.endswith(".py"):
        return python_functions.load(spec, function, setup)
    folder = Path(place).resolve().parent
    return python_functions.load(spec, function, setup, lambda: neighbours.return_to(folder))


def load_task(path: str) -> Task:
    if Path(path).is_dir():
        raise UsageError(f"{path} is a folder. Only `softfuzz check` takes a folder of tasks.")
    require("torch", "torch")
    return _task(path, _module(_file(path)))


@functools.lru_cache(1)
def _task(path: str, module: Any) -> Task:
    return Task(path, vars(module))


def _load_solution(spec: Spec, task: Task) -> Kernel:
    target, setup = spec.target, task.source
    if declares_dtypes(target):
        raise UsageError(f"A task's solution takes PyTorch's tensors, and {target} does not.")
    if isinstance(target, str) and target.endswith(".py"):
        alone = os.path.samefile(_file(target), task.path)
        target += ":Model" if alone and "ModelNew" not in task.namespace else ":ModelNew"
    # KernelBench runs a solution's file in its task's namespace.
    function = _function(*_split(target), task) if isinstance(target, str) else target
    setup += f"\n{import_line(target_of(target), known='task')}"
    if inspect.isclass(function):
        function, making = task.build(function, spec.settings)
        setup += f"\n{making}"
    elif hasattr(function, "parameters") and list(function.parameters()):
        raise UsageError("Under --task, pass the module's class, so that it gets the same weights.")
    # A task's arrays are contiguous, so its solutions may count on that.
    kernel = python_functions.load(
        replace(spec, settings=replace(spec.settings, framework="torch")), function, setup
    )
    kernel.traits = replace(kernel.traits, strided=False)
    return kernel


def _takes_any_shape(spec: Spec, target: str) -> bool:
    if target in libraries.LIBRARIES:
        return target != "onnxruntime" and "labels" not in spec.signature.arguments
    return target not in builtin.BUILTINS and not declares_dtypes(target)


def load_function(target: str) -> Callable[..., Any]:
    """A Python function that is named as a target is, such as a reference."""
    if ":" not in target and not target.endswith(".py"):
        raise UsageError(f"{target!r} is not of the form file.py:function or module:function.")
    return _function(*_split(target))


def is_native(target: Target) -> bool:
    return isinstance(target, str) and _NATIVE.fullmatch(target) is not None


def is_python(target: Target) -> bool:
    """Whether it is a user's Python function, and no built-in, library or compiled code."""
    return not isinstance(target, str) or (":" in target and not declares_dtypes(target))


def declares_dtypes(target: Target) -> bool:
    """Whether the target is compiled for particular dtypes, which are then its default."""
    return is_native(target) or (isinstance(target, str) and target.endswith(".onnx"))


def _split(target: str) -> tuple[str, str]:
    place, colon, name = target.rpartition(":")
    if not colon and target.endswith(".py"):
        raise UsageError(f"Name the function in {target}, as in {target}:softmax.")
    if not colon:
        try:
            choose("target", target, (*builtin.BUILTINS, *libraries.LIBRARIES))
        except UsageError as error:
            raise UsageError(f"{error} Or write file.py:function or module:function.") from None
    if not place or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{target!r} is not of the form file.py:function or module:function.")
    return place, name


def _file(path: str) -> str:
    if not Path(path).is_file():
        raise UsageError(f"There is no file {path}.")
    return path


def _module(place: str, task: Task | None = None) -> Any:
    if place.endswith(".py"):
        _file(place)
    try:
        if place.endswith(".py"):
            within = None if task and os.path.samefile(place, task.path) else task
            return _import_file(Path(place).resolve(), os.stat(place).st_mtime_ns, within)
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        return importlib.import_module(place)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        hint = (
            f" Install it with `pip install {missing}`." if missing in libraries.LIBRARIES else ""
        )
        raise UsageError(f"Cannot import {place}: {describe(error)}.{hint}") from None


def _function(place: str, name: str, task: Task | None = None) -> Callable[..., Any]:
    found = _module(place, task)
    for part in name.split("."):
        if not hasattr(found, part):
            public = (key for key, value in inspect.getmembers_static(found) if callable(value))
            choose(f"function in {place}:", part, [key for key in public if key[0] != "_"][:40])
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{place}:{name} is a {type(found).__name__}, not a function.")
    return found  # type: ignore[no-any-return]


@functools.cache
def _import_file(path: Path, version: int, task: Task | None) -> Any:
    """Import it as running it would, with its neighbours importable, but not as __main__."""
    neighbours.prefer(path.parent)
    spec = importlib.util.spec_from_file_location(f"softfuzz_target_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    inherited = task.namespace.items() if task else ()
    vars(module).update((name, x) for name, x in inherited if not name.startswith("__"))
    # Not through the bytecode cache, which misses an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def import_line(target: str | None, bound: str = "f", known: str = "None") -> str:
    """Plain Python that binds a name to the target. A file starts with the `known` variables."""
    if target is None:
        what = "the function under test" if bound == "f" else "a function that gives the examples"
        return f"# Define {bound}, {what}, before this line."
    place, name = _split(target)
    first, dot, rest = name.partition(".")
    if not place.endswith(".py"):
        imported = f"from {place} import {first} as {bound}"
        return f"{imported}\n{bound} = {bound}.{rest}" if dot else imported
    folder, variables = os.path.dirname(place) or ".", "" if known == "None" else f", {known}"
    return (
        f"import runpy, sys\nsys.path.insert(0, {folder!r})\n"
        f"{bound} = runpy.run_path({place!r}{variables})[{first!r}]{dot}{rest}"
    )
