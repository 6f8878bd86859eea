"""C functions of one row: `void f(const double *z, double *out, int n)`, or its float twin."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable

import numpy as np

from ...core.dtypes import Array, bits
from ...core.errors import UnsupportedError, UsageError
from ..kernel import Binding, Spec, Traits
from ..outputs import WrongOutputError

RowFunction = Callable[[int, int, int], None]
_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long)
_C_TYPES = {"float64": "double", "float32": "float"}
# A NaN that no arithmetic makes afresh, as float32 and, doubled, as float64.
CANARY = 0x7FF9A5A5
GUARD = 16  # canaries between rows, which keeps each row aligned to 64 bytes
MARGIN = 4096  # and at both ends, so that a long overrun is reported and does not crash


def bind(spec: Spec, path: str, name: str) -> Binding:
    settings = spec.settings
    if spec.signature.arguments != ("x",) or settings.grad or settings.axis == 0:
        raise UsageError(
            f"A C function takes one row of logits, so {path}:{name} can be softmax, log_softmax, "
            "logsumexp or logsumexp_grad, along the last axis and without --grad."
        )
    if path.endswith(".c"):
        function, element, setup = _build(path, name, settings.cflags)
    else:
        function, element, setup = _open(
            path,
            name,
            spec.op == "logsumexp",
            max(settings.n, default=min(64, settings.max_n or 64)),
        )
    if spec.dtype not in _C_TYPES or element not in (None, _C_TYPES[spec.dtype]):
        raise UnsupportedError(f"the signature of {name} has {element}, which is not {spec.dtype}")
    source = (
        f"{setup}\ndef kernel(x):\n"
        f"    y = np.full((len(x), x.shape[1] + {GUARD}), np.nan, x.dtype)  # room for overruns\n"
        "    for row, out in zip(x, y):\n"
        "        f(row.ctypes, out.ctypes, ctypes.c_long(len(row)))\n"
        f"    return y{'[:, 0]' if spec.op == 'logsumexp' else ''}"
    )
    kernel = functools.partial(_call_rows, function, spec.op == "logsumexp")
    return Binding(kernel, Traits(source, strided=False))


def _build(path: str, name: str, cflags: str) -> tuple[RowFunction, str | None, str]:
    """Compile the file inside a wrapper, which reaches a static function and reads its type."""
    entry = f"void *softfuzz_entry = (void *){name};"
    types = "".join(
        f"void (*)({const} {element} *, {element} *, {count}): sizeof({element}), "
        for element in _C_TYPES.values()
        for const in ("const", "")
        for count in ("int", "unsigned", "long", "unsigned long")
    )
    wrapper = f"{entry}\nint softfuzz_size = _Generic(&{name}, {types}default: 0);\n"
    try:
        command = [
            *shlex.split(os.environ.get("CC") or "cc"),
            *("-O2", "-shared", "-fPIC", "-Dmain=softfuzz_main", "-include", path),
            *("-x", "c", "-", "-x", "none"),
            *shlex.split(cflags),
            *("-lm", "-o"),
        ]
        with tempfile.TemporaryDirectory() as folder:
            built = os.path.join(folder, "kernel.so")
            run = subprocess.run([*command, built], input=wrapper.encode(), capture_output=True)
            if run.returncode:
                complaint = run.stderr.decode(errors="replace").strip()[:1500]
                raise UsageError(f"Cannot compile {name} in {path}:\n{complaint}")
            library = ctypes.CDLL(built)
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot build {path} with $CC and --cflags: {error}") from None
    element = {8: "double", 4: "float"}.get(ctypes.c_int.in_dll(library, "softfuzz_size").value)
    if element is None:
        raise UsageError(
            f"{name} in {path} must have the signature void {name}(const double *z, double *out, "
            "int n), or the same with float."
        )
    setup = (
        "import ctypes, subprocess, tempfile\nbuilt = tempfile.mkdtemp() + '/kernel.so'\n"
        f"subprocess.run([*{command!r}, built], input={entry.encode()!r}, check=True)\n"
        "f = ctypes.CFUNCTYPE(None).in_dll(ctypes.CDLL(built), 'softfuzz_entry')"
    )
    return _PROTOTYPE.in_dll(library, "softfuzz_entry"), element, setup


def _open(path: str, name: str, reduces: bool, n: int) -> tuple[RowFunction, str | None, str]:
    """A library carries no types, so see how many bytes one call writes."""
    located = os.path.join(".", path)
    try:
        function = _PROTOTYPE((name, ctypes.CDLL(located)))
    except (OSError, AttributeError) as error:
        raise UsageError(f"Cannot load {name} from {path}: {error}") from None
    row, out = np.zeros(n + MARGIN), np.full(2 * (n + MARGIN), CANARY, np.uint32)
    function(row.ctypes.data, out.ctypes.data, n)
    words = np.count_nonzero(out != CANARY) / (1 if reduces else n)
    element = "double" if words > 1.5 else "float" if words else None
    return function, element, f"import ctypes\nf = ctypes.CDLL({located!r})[{name!r}]"


def _guarded(rows: int, n: int, dtype: np.dtype[np.floating]) -> tuple[Array, Array]:
    """A buffer of canaries, and the rows inside it."""
    stride = (n // GUARD + 2) * GUARD
    words = np.full((rows * stride + 2 * MARGIN) * dtype.itemsize // 4, CANARY, np.uint32)
    buffer = words.view(dtype)
    start = MARGIN - buffer.ctypes.data % 64 // dtype.itemsize
    return buffer, buffer[start : start + rows * stride].reshape(rows, stride)[:, :n]


def _call_rows(function: RowFunction, reduces: bool, x: Array) -> Array:
    rows, n = x.shape
    z_buffer, z = _guarded(rows, n, x.dtype)
    out_buffer, out = _guarded(rows, n, x.dtype)
    canary = bits(out_buffer)[0]
    z[...] = x
    z_start, out_start, stride = z.ctypes.data, out.ctypes.data, z.strides[0]
    for offset in range(0, rows * stride, stride):
        function(z_start + offset, out_start + offset, n)
    x[...] = z  # so that an overwritten argument shows
    for name, buffer, inside in (("out", out_buffer, out), ("z", z_buffer, z)):
        if np.count_nonzero(bits(buffer) != canary) > np.count_nonzero(bits(inside) != canary):
            raise WrongOutputError(f"wrote outside a row of {n} values in {name}")
    result = out[:, :1] if reduces else out
    if (untouched := bits(result) == canary).any():
        raise WrongOutputError(
            f"left out[{untouched.any(axis=0).argmax()}] of {n} unwritten, or computed it from "
            "memory outside the row"
        )
    return result
