"""C and C++ functions, in a source file or a shared library."""

import functools

from ...core.errors import UsageError
from ..kernel import Binding, Spec, Traits
from ..stopwatch import Stopwatch
from . import c_libraries, c_sources
from .c_calls import Entry, given_call
from .canaries import MARGIN, call_guarded

SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".hpp")
SUFFIXES = (*SOURCE_SUFFIXES, ".so", ".dylib")

_ROOM = f"""\
def room(values, dtype):  # a copy, with NaN after it to show an overrun
    values = np.asarray(values, dtype)
    after = np.full({MARGIN}, np.nan if values.dtype.kind == 'f' else 0, dtype)
    return np.append(values, after)[:values.size].reshape(values.shape)"""


def bind(spec: Spec, path: str, name: str) -> Binding:
    """`name` may be empty if there is a --call."""
    if spec.settings.grad or spec.settings.axis == 0:
        raise UsageError(
            f"{path} is called along the last axis and has no autograd, so --axis 0 and --grad do "
            "not apply. Check a backward function with its own --op, such as softmax_vjp."
        )
    if path.endswith(SOURCE_SUFFIXES):
        entry = c_sources.entry(spec, path, name, given_call(spec, name))
    else:
        entry = c_libraries.entry(spec, path, name)
    source = "\n".join([entry.source, _ROOM, _kernel_source(entry)])
    stopwatch = Stopwatch()
    function = functools.partial(call_guarded, entry, stopwatch)
    return Binding(
        function,
        Traits(source, strided=False, guarded=True, by_row=entry.call.by_row),
        stopwatch,
        in_tiles=lambda arrays, tiling: function(*arrays, tiling=tiling),
    )


def _kernel_source(entry: Entry) -> str:
    """What `call_guarded` does, in a few plain lines."""
    call, takes = entry.call, entry.call.signature.takes
    sizes: dict[str, str] = {}
    for name, axes in takes.items():
        for position, axis in enumerate(axes, -len(axes)):
            sizes.setdefault(axis, f"{name}.shape[{position}]")
        if axes[0] == "rows":  # any number of leading axes
            sizes["rows"] = f"{name}.shape[:{name}.ndim - {len(axes) - 1}]"
    lines = [f"{'lead' if axis == 'rows' else axis} = {size}" for axis, size in sizes.items()]
    if "rows" in call.sizes:
        lines.append("rows = int(np.prod(lead))")
    kept = [name for name in takes if name not in call.results]
    if kept:
        lines.append(f"given = [{', '.join(kept)}]")
    for name, axes in call.arrays.items():
        shape = ", ".join("*lead" if axis == "rows" else axis for axis in axes)
        values = name if name in takes else f"np.full([{shape}], np.nan)"
        lines.append(f"{name} = room({values}, {entry.dtypes[name]!r})")
    row = "[*row, ...]" if call.by_row else ""
    arguments = [f"{name}{row}.ctypes.data" for name in call.arrays]
    calling = f"call({', '.join([*arguments, *call.sizes])})"
    lines += ["for row in np.ndindex(lead):", f"    {calling}"] if call.by_row else [calling]
    if kept:
        lines += [f"for a, after in zip(given, [{', '.join(kept)}]):", "    a[...] = after"]
    floats = [name for name in call.arrays if entry.dtypes[name].startswith("float")]
    lines += [
        f"if any(not np.isnan(a.base[a.size:]).all() for a in [{', '.join(floats)}]):",
        "    print('it wrote past the end of an array')",
        f"return {', '.join(call.results)}",
    ]
    return "\n    ".join([f"def kernel({', '.join(takes)}):", *lines])
