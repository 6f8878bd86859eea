"""C and C++ files. Each is compiled inside a wrapper, and the compiler says which types fit."""

import ctypes
import functools
import itertools
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from ...core.errors import UnsupportedError, UsageError
from ..kernel import Spec
from .c_calls import ELEMENTS, USUAL_ARGUMENTS, CallExpression, Entry, advice, kind_of

# The C types that an array may have, by its kind, each with NumPy's name for it.
_OTHER_TYPES = {
    "labels": {
        "int": "intc",
        "long": "long",
        "long long": "longlong",
        "unsigned": "uintc",
        "unsigned long": "ulong",
    },
    "mask": {"bool": "bool", "unsigned char": "uint8", "char": "int8", "int": "intc"},
}
_COUNTS = ("int", "unsigned", "long", "unsigned long", "long long", "unsigned long long")
# The file's own functions must win over the C library's of the same name. Those that the call
# does not reach are dropped, so that they may need other files.
_LINKING = (
    "-fvisibility=hidden",
    "-ffunction-sections",
    "-fdata-sections",
    "-Wl,-dead_strip" if sys.platform == "darwin" else "-Wl,-Bsymbolic,--gc-sections",
)
_LONGEST_COMPLAINT = 1500  # characters; the first error is the one that helps

_EXPORT = '__attribute__((visibility("default")))'
_C_WRAPPER = """\
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#pragma GCC diagnostic error "-Wint-conversion"
#pragma GCC diagnostic error "-Wimplicit-function-declaration"
{export} void softfuzz_call({parameters}) {{ {statement}; }}
"""
_CPP_WRAPPER = """\
#include <exception>
extern "C" {export} const char *softfuzz_call({parameters}) {{
#ifdef __cpp_exceptions
  static std::exception_ptr kept;
  try {{ {statement}; }}
  catch (const std::exception &error) {{ kept = std::current_exception(); return error.what(); }}
#else
  {statement};
#endif
  return 0;
}}
"""
_RETHROW = """\
def rethrow(message, *_):
    if message:
        raise RuntimeError(message.decode(errors='replace'))
call.restype, call.errcheck = ctypes.c_char_p, rethrow"""


class CompileError(UsageError):
    """What the compiler or the loader said."""


class SourceFile:
    def __init__(self, path: str, cflags: str) -> None:
        self.path, self.is_c = path, path.endswith(".c")
        variable, usual, language = ("CC", "cc", "c") if self.is_c else ("CXX", "c++", "c++")
        try:
            self.command = (
                *shlex.split(os.environ.get(variable) or usual),
                *("-O2", "-shared", "-fPIC", *_LINKING, "-Dmain=softfuzz_main"),
                *("-x", language, "-", "-x", "none"),
                # -w would silence the errors that tell float from double.
                *(flag for flag in shlex.split(cflags) if flag not in ("-w", "--no-warnings")),
                *("-lm", "-o"),
            )
        except ValueError as error:
            raise UsageError(f"Cannot read ${variable} and --cflags: {error}") from None

    def before(self, wrapper: str) -> str:
        """Not through -include, which would put the file into each other one in --cflags too."""
        return f'#include "{self.path}"\n{wrapper}'

    def build(self, wrapper: str) -> ctypes.CDLL:
        built = _build(self.command, self.before(wrapper))
        if isinstance(built, str):
            raise CompileError(built)
        return built

    def wrapper(self, call: CallExpression, types: Mapping[str, str]) -> str:
        spelled = {"bool": "_Bool"} if self.is_c else {}
        parameters = [f"{spelled.get(types[name], types[name])} *{name}" for name in call.arrays]
        parameters += [f"int {size}" for size in call.sizes]
        store = f"*{call.results[0]} = " if call.returned else ""
        return (_C_WRAPPER if self.is_c else _CPP_WRAPPER).format(
            export=_EXPORT,
            parameters=", ".join(parameters),
            statement=f"{store}({call.expression})" if store else call.expression,
        )


@functools.cache
def _build(command: tuple[str, ...], wrapper: str) -> ctypes.CDLL | str:
    """The library, or the complaint."""
    with tempfile.TemporaryDirectory() as folder:
        built = os.path.join(folder, "kernel.so")
        try:
            run = subprocess.run([*command, built], input=wrapper.encode(), capture_output=True)
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot run the compiler; set $CC or $CXX: {error}") from None
        if run.returncode:
            return _first_error(run.stderr.decode(errors="replace"))
        try:
            return ctypes.CDLL(built)
        except OSError as error:
            return f"{error}\nAdd the file or library that has it to --cflags.".replace(folder, "")


def _first_error(output: str) -> str:
    """The compiler's output, without the warnings that come first."""
    lines = output.strip().splitlines()
    start = next((number for number, line in enumerate(lines) if " error: " in line), 0)
    return "\n".join(lines[start:])[:_LONGEST_COMPLAINT]


def entry(spec: Spec, path: str, name: str, call: CallExpression | None) -> Entry:
    source = SourceFile(path, spec.settings.cflags)
    calls = dict.fromkeys(ELEMENTS, call) if call else _usual_calls(spec, source, name)
    complaints = []
    # This dtype first. If only another one compiles, the function is sound C and lacks this one.
    for dtype in sorted(calls, key=lambda dtype: dtype != spec.dtype):
        try:
            found = _entry(source, calls[dtype], dtype)
        except CompileError as error:
            complaints.append(str(error))
            continue
        if dtype != spec.dtype:
            raise UnsupportedError(
                f"the signature of {name or 'the function'} has {ELEMENTS[dtype]}, which is not "
                f"{spec.dtype}"
            )
        if not spec.settings.dtype and (call or not source.is_c):
            _refuse_if_untyped(source, found.call, dtype)
        return found
    expression = next(iter(calls.values())).expression
    raise UsageError(f"Cannot compile {expression} in {path}:\n{min(complaints, key=len)}")


def _typings(call: CallExpression, element: str) -> Iterator[dict[str, str]]:
    """Each way to give the arrays C types."""
    choices = [_OTHER_TYPES.get(kind_of(call.signature, name), [element]) for name in call.arrays]
    for types in itertools.product(*choices):
        yield dict(zip(call.arrays, types, strict=True))


def _entry(source: SourceFile, call: CallExpression, dtype: str) -> Entry:
    dtypes = {ELEMENTS[dtype]: dtype} | _OTHER_TYPES["labels"] | _OTHER_TYPES["mask"]
    complaints = []
    for types in _typings(call, ELEMENTS[dtype]):
        wrapper = source.wrapper(call, types)
        try:
            library = source.build(wrapper)
        except CompileError as error:
            complaints.append(str(error))
            continue
        declaration = (
            "call = library.softfuzz_call\n"
            f"call.argtypes = [ctypes.c_void_p] * {len(call.arrays)}"
            f" + [ctypes.c_int] * {len(call.sizes)}" + ("" if source.is_c else f"\n{_RETHROW}")
        )
        scope: dict[str, Any] = {"ctypes": ctypes, "library": library}
        exec(declaration, scope)
        text = (
            f"import ctypes, subprocess, tempfile\nwrapper = {source.before(wrapper)!r}\n"
            "with tempfile.TemporaryDirectory() as folder:\n"
            f"    command = [*{source.command!r}, folder + '/kernel.so']\n"
            "    subprocess.run(command, input=wrapper.encode(), check=True)\n"
            f"    library = ctypes.CDLL(command[-1])\n{declaration}"
        )
        return Entry(call, scope["call"], {name: dtypes[types[name]] for name in types}, text)
    raise CompileError(min(complaints, key=len))


def _refuse_if_untyped(source: SourceFile, call: CallExpression, dtype: str) -> None:
    """A call may compile with a type that the function lacks, which would then look faulty.

    A void pointer or a cast takes anything, and a copy such as {x, x + n} converts in silence.
    """
    may_copy = any(mark in call.expression for mark in "{;+")
    try:
        if may_copy:
            _entry(source, call, next(other for other in ELEMENTS if other != dtype))
        else:
            types = next(_typings(call, "struct softfuzz_opaque"))
            source.build("struct softfuzz_opaque { char byte; };\n" + source.wrapper(call, types))
    except CompileError:
        return
    raise UsageError(
        f"{call.expression} compiles with float and with double; say which with --dtype."
    )


def _usual_calls(spec: Spec, source: SourceFile, name: str) -> dict[str, CallExpression]:
    """For each dtype that the function takes in one of the usual ways, the call."""
    forms = [
        (
            dtype,
            CallExpression(f"{name}({arguments})", spec.signature),
            arguments.split(", "),
            const,
        )
        for dtype in ELEMENTS
        for arguments, const in USUAL_ARGUMENTS
    ]
    ask = _ask_in_c if source.is_c else _ask_in_cpp
    questions = [
        ask(f"softfuzz_{number}", name, ELEMENTS[dtype], arguments, const, call.returned)
        for number, (dtype, call, arguments, const) in enumerate(forms)
    ]
    try:
        library = source.build("\n".join(questions))
    except CompileError as error:
        raise UsageError(f"Cannot compile {name} in {source.path}:\n{error}") from None
    calls: dict[str, CallExpression] = {}
    for number, (dtype, call, _, _) in enumerate(forms):
        if ctypes.c_int.in_dll(library, f"softfuzz_{number}").value:
            calls.setdefault(dtype, call)
    if not calls:
        raise UsageError(_refusal(spec, source, name))
    return calls


def _ask_in_c(
    answer: str, name: str, element: str, arguments: list[str], const: bool, returned: bool
) -> str:
    """Define `answer` as whether the function has exactly such a type."""
    results = ELEMENTS.values() if returned else ("void", "int")
    inputs = [f"const {element} *"] if const or returned else []
    if not const:
        inputs.append(f"{element} *")
    types = []
    for result, x, n in itertools.product(results, inputs, _COUNTS):
        spelled = {"x": x, "out": f"{element} *", "n": n}
        types.append(f"{result} (*)({', '.join(spelled[each] for each in arguments)}): 1")
    return f"{_EXPORT} int {answer} = _Generic(&{name}, {', '.join(types)}, default: 0);"


def _ask_in_cpp(
    answer: str, name: str, element: str, arguments: list[str], const: bool, returned: bool
) -> str:
    """Define `answer` as whether some overload or template takes such arguments."""
    call = f"{'*out = ' if returned else ''}{name}({', '.join(arguments)})"
    return (
        f"template <class T> auto {answer}_fits({'const T' if const else 'T'} *x, T *out, int n)"
        f" -> decltype((void)({call}), 1) {{ return (void)x, (void)out, (void)n, 1; }}\n"
        f"template <class T> int {answer}_fits(...) {{ return 0; }}\n"
        f'extern "C" {{ {_EXPORT} int {answer} = {answer}_fits<{element}>(nullptr, nullptr, 0); }}'
    )


def _refusal(spec: Spec, source: SourceFile, name: str) -> str:
    """With the compiler's own words, which show the declaration."""
    message = (
        f"With no --call, {name} in {source.path} must have the signature "
        f"void {name}(const float *x, float *out, int n), or {name}(float *x, int n), in any "
        f"order, or the same with double. {advice(spec.signature, name)}"
    )
    try:
        _entry(source, CallExpression(f"{name}(x, out, n)", spec.signature), "float32")
    except CompileError as error:
        return f"{message}\n{error}"
    return message
