"""Shared libraries. They carry no types, so those are read from what trial calls touch.

The trials run in a process of their own. The one that is judged starts with its first call.
"""

import functools
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.dtypes import Array
from ...core.errors import UnsupportedError, UsageError
from ..kernel import Spec
from ..process import Child, ChildError
from .c_calls import ELEMENTS, USUAL_ARGUMENTS, CallExpression, Entry, given_call, kind_of
from .canaries import MARGIN

TRIAL_SECONDS = 20.0  # to start a process and make a few small calls
TRIAL_SIZE = 64  # a whole number of vectors, so that even a kernel with no tail code stays inside
_CALL = re.compile(r"(?:(?:\*\s*out|out\[0\])\s*=\s*)?([A-Za-z_]\w*)\s*\(([^()]*)\)")
_DECIMAL = re.compile(r"([-+]?(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?)([fF]?)")
_CONSTANTS = {"NULL": "0", "nullptr": "0", "false": "0", "true": "1"}
# As most functions have them, and as a trial may find them instead.
_USUAL_DTYPES = {"labels": "int64", "mask": "bool"}


def entry(spec: Spec, path: str, name: str) -> Entry:
    call, found = _discover(replace(spec, dtype="float64"), path, name)
    element = found.get("values", spec.dtype)
    if spec.dtype not in ELEMENTS or element != spec.dtype:
        has = ELEMENTS.get(element, "float or double")
        raise UnsupportedError(f"{call.expression} works on {has}, which is not {spec.dtype}")
    kinds = _USUAL_DTYPES | found | {"values": spec.dtype}
    dtypes = {array: kinds[kind_of(call.signature, array)] for array in call.arrays}
    source = _glue(path, call, dtypes)
    return Entry(call, _load(source, path), dtypes, source)


def _glue(path: str, call: CallExpression, dtypes: Mapping[str, str]) -> str:
    """Plain Python that makes the call."""
    match = _CALL.fullmatch(call.expression)
    if not match:
        raise UsageError(
            "A library takes one call of a C function with plain arguments, such as 'f(out, x, "
            f"rows, n, 1.0f)', and not {call.expression!r}. Name the source file instead."
        )
    result = call.results[0]
    element = f"ctypes.c_{ELEMENTS[dtypes[result]]}"
    arguments = [_argument(text.strip(), call, dtypes, element) for text in match[2].split(",")]
    store = f"{element}.from_address({result}).value = " if call.returned or match.start(1) else ""
    return (
        "import ctypes, os\n"
        "mode = getattr(os, 'RTLD_DEEPBIND', 0)  # its own functions before the C library's\n"
        f"f = ctypes.CDLL({os.path.join('.', path)!r}, mode)[{match[1]!r}]\n"
        f"f.restype = {element}\n"
        f"def call({', '.join([*call.arrays, *call.sizes])}):\n"
        f"    {store}f({', '.join(arguments)})"
    )


def _argument(text: str, call: CallExpression, dtypes: Mapping[str, str], element: str) -> str:
    if text in call.arrays:
        return f"ctypes.c_void_p({text})"
    for name in call.arrays:
        if text in (f"*{name}", f"{name}[0]") and kind_of(call.signature, name) == "labels":
            return f"ctypes.c_int64(ctypes.c_int32.from_address({name}).value)"
    if decimal := _DECIMAL.fullmatch(text):
        return f"{'ctypes.c_float' if decimal[2] else element}({float(decimal[1])!r})"
    term = "|".join(["0", r"[1-9]\d*", *call.sizes])
    whole = _CONSTANTS.get(text, text)
    if re.fullmatch(rf"-?(?:{term})(?:\s*[-+*]\s*(?:{term}))*", whole):
        return f"ctypes.c_int64({whole})"  # in a register, which an int reads the half of
    raise UsageError(
        f"A library cannot be passed {text!r}. Use {', '.join([*call.arrays, *call.axes])} and "
        "numbers, or name the source file instead."
    )


def _load(source: str, path: str) -> Callable[..., object]:
    scope: dict[str, Any] = {}
    try:
        exec(source, scope)
    except (OSError, AttributeError) as error:
        raise UsageError(f"Cannot load the function from {path}: {error}") from None
    return scope["call"]  # type: ignore[no-any-return]


@functools.cache
def _discover(spec: Spec, path: str, name: str) -> tuple[CallExpression, dict[str, str]]:
    """The call, and the dtype of each kind of array. If no trial works, the search shows why."""
    orders = dict.fromkeys(["x, out, n", "x, n", *(arguments for arguments, _ in USUAL_ARGUMENTS)])
    given = given_call(spec, name)
    calls = (
        [given]
        if given
        else [CallExpression(f"{name}({order})", spec.signature) for order in orders]
    )
    n = max(spec.settings.n, default=min(TRIAL_SIZE, spec.settings.max_n or TRIAL_SIZE))
    child = Child()
    for call in calls:
        try:
            for dtype in ELEMENTS:  # which is also that of a constant such as 1.0
                if found := child.run(_trial, path, call, n, dtype, timeout=TRIAL_SECONDS):
                    return call, found
        except ChildError as error:
            if error.kind == "timeout":
                break
        finally:
            child.close()
    return calls[0], {}


def _trial(path: str, call: CallExpression, n: int, dtype: str) -> dict[str, str]:
    """Empty unless the call has a result that depends on its first argument."""
    kinds = {name: kind_of(call.signature, name) for name in call.arrays}
    dtypes = _USUAL_DTYPES | {"values": dtype}
    function = _load(_glue(path, call, {name: dtypes[kinds[name]] for name in kinds}), path)
    sizes = dict.fromkeys(call.axes, TRIAL_SIZE) | {"n": n, "rows": 1 if call.by_row else 2}
    counts = {name: math.prod(map(sizes.__getitem__, axes)) for name, axes in call.arrays.items()}
    start = {name: _filling(kinds[name], 2 * counts[name] + MARGIN) for name in kinds}
    result = call.results[0]

    def run(changed: str = "", words: slice = slice(0), value: int = 0) -> Array:
        """The result's words, after a call with some words of one array replaced."""
        arrays = {name: array.copy() for name, array in start.items()}
        if changed:
            arrays[changed][words] = value
        addresses = [array.ctypes.data for array in arrays.values()]
        function(*addresses, *(sizes[axis] for axis in call.sizes))
        return arrays[result]

    plain, first = run(), call.signature.arguments[0]
    returned = call.returned or "=" in call.expression
    # Above a returned float lies whatever the register held.
    written = np.arange(1) if returned else np.flatnonzero(plain != start[result])

    def matters(name: str, words: slice, value: int) -> bool:
        return not np.array_equal(run(name, words, value)[written], plain[written])

    if not written.size or (n > 1 and not matters(first, slice(None), 0)):
        return {}
    if returned:
        double = matters(first, slice(counts[first], None), 0)
    else:
        double = written[-1] + 1 > 1.5 * counts[result]  # nearer two words a value than one
    found = {"values": "float64" if double else "float32"}
    for name, kind in kinds.items():
        # Of two labels, only int64 ones reach the third word.
        if kind == "labels" and counts[name] > 1 and n > 1:
            found[kind] = "int64" if matters(name, slice(2, 3), 1) else "int32"
        if kind == "mask":
            past_bytes = slice(-(-counts[name] // 4), None)
            found[kind] = "int32" if matters(name, past_bytes, 0) else "bool"
    return found


def _filling(kind: str, words: int) -> Array:
    """32-bit words that are a fair argument at either width."""
    if kind == "values":  # as doubles these lie between 0 and 0.01
        return np.random.default_rng(0).uniform(0.5, 1, words).astype(np.float32).view(np.uint32)
    return np.full(words, 0x01010101 if kind == "mask" else 0, np.uint32)
