"""The commands and their options."""

import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from .. import __version__
from ..core.errors import SoftfuzzError, UsageError
from ..core.readers import SWITCH, TEXT
from ..core.settings import (
    FILES,
    HOW,
    WHAT,
    CheckOptions,
    CompareOptions,
    Option,
    RunOptions,
    flag,
    options_of,
)
from .console import INTERRUPTED_STATUS, TERMINATED_STATUS, keep_stdout_to_ourselves, show, warn
from .help import TopicalCommand

DEFAULT_OUT = "softfuzz-report"
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

_OPTIONS = (
    options_of(CheckOptions)
    | options_of(CompareOptions)
    | {
        "out": Option(FILES, TEXT, "DIR", f"The report's folder.  [default: {DEFAULT_OUT}]"),
        "junit": Option(FILES, TEXT, "FILE", "Also write JUnit XML."),
        "text": Option(WHAT, TEXT, "TEXT", "What hf:NAME reads.  [default: the Zen of Python]"),
        "against": Option(WHAT, TEXT, "MODEL", "The trusted model that this one is a port of."),
        "attention": Option(WHAT, TEXT, "NAME", "The attn_implementation of hf:NAME."),
        "json": Option(FILES, SWITCH, None, "Print one line of JSON for each cell, as it ends."),
        "target": Option(FILES, TEXT, "TARGET", "Run this in place of the saved target."),
    }
)
_SEARCH = [*options_of(RunOptions), "junit", "json"]
_CALL = (
    *("op", "params", "dtype", "grade", "inside", "seed"),
    *(name for name, option in _OPTIONS.items() if option.topic == HOW),
)

Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TARGET]...",
        help="A built-in, a library, module:function, file.py:function, file.c:function, "
        "lib.so:function or model.onnx.",
    ),
]
RunFile = Annotated[str, typer.Argument(metavar="FILE", help="A run.json.")]
Command = Callable[..., int]


def _command(
    name: str, *options: str, helps: Mapping[str, str] = {}, **settings: Any
) -> Callable[[Command], Command]:
    """Register a function that takes the options which were given as keywords.

    `helps` has the texts that differ for this command.
    """

    def register(function: Command) -> Command:
        def run(**given: Any) -> None:
            keep_stdout_to_ourselves()
            try:
                status = function(**{k: v for k, v in given.items() if v is not None})
            except SystemExit as stop:
                if stop.code in (INTERRUPTED_STATUS, TERMINATED_STATUS):
                    raise
                raise UsageError(f"Code that was loaded called sys.exit({stop.code!r}).") from None
            raise typer.Exit(status)

        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name != "options"
        ]
        for option in options:
            entry, metavar = _OPTIONS[option], _OPTIONS[option].placeholder
            either_way = f"/--no-{option}" if option == "large" else ""
            declared = typer.Option(
                flag(option) + either_way,
                metavar=metavar,
                help=helps.get(option, entry.help),
                rich_help_panel=entry.topic,
            )
            texts = list[str] if option in ("params", "range") else str
            annotation: Any = Annotated[(texts if metavar else bool) | None, declared]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(option, kind, default=None, annotation=annotation))
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(name, cls=TopicalCommand, help=function.__doc__, context_settings=settings)(run)
        return function

    return register


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"softfuzz {__version__}")
        raise typer.Exit


@app.callback()
def _softfuzz(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Tell whether a softmax is numerically sound, with no tolerance to choose.

    Exit status: 0 sound, 1 a fault, 2 could not test, 3 a fault in softfuzz.
    """


@_command("check", *_SEARCH, "baseline", "update_baseline")
def _check(targets: Targets = None, **options: Any) -> int:
    """Fail if a kernel has a fault. With no TARGET: those in [tool.softfuzz]."""
    from .check_command import check

    return check(targets or [], options, DEFAULT_OUT)


@_command("compare", *_SEARCH, "bench")
def _compare(targets: Targets = None, **options: Any) -> int:
    """Run kernels side by side. With no TARGET: the built-ins."""
    from .check_command import compare

    return compare(targets or [], options, DEFAULT_OUT)


_SCAN_HELPS = {
    "dtype": "float64, float32, float16 or bfloat16.  [default: the model's own]",
    "grad": "Also judge the backward pass.",
    "device": "Where hf:NAME runs, such as cuda.",
    "timeout": "The longest that loading, or one scan, may take.  [default: 10m]",
}
_SCAN = ("against", "text", "attention", "out", "junit", "json")


@_command("scan", *_SCAN_HELPS, *_SCAN, helps=_SCAN_HELPS)
def _scan(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="file.py:function that returns (model, inputs), or hf:NAME for a text model.",
        ),
    ],
    **options: Any,
) -> int:
    """Run a PyTorch model, and judge its output, its layers and every softmax in it."""
    from .scan_command import scan

    return scan(model, options, DEFAULT_OUT)


# A row such as -1,2 looks like an option.
@_command("explain", *_CALL, ignore_unknown_options=True)
def _explain(
    row: Annotated[str, typer.Argument(metavar="ROW", help="Logits, such as 1000,1001.")],
    targets: Targets = None,
    **options: Any,
) -> int:
    """Follow one row through each kernel, step by step."""
    from .explain_command import explain

    return explain(row, targets or [], options)


@_command("replay", "target", "reference", "cflags", "call")
def _replay(file: RunFile, **options: Any) -> int:
    """Run saved findings again."""
    from .saved import replay

    return replay(file, **options)


@_command("report", "out", "junit")
def _report(file: RunFile, **options: Any) -> int:
    """Draw a saved run's report again, by default beside it."""
    from .saved import report

    return report(file, **options)


@_command("list")
def _list() -> int:
    """List the ops, implementations and regimes."""
    from .listing import listing

    show([listing()])
    return 0


def main() -> None:
    # The judge and the kernel take turns, so threads that spin while idle only slow the other.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # They still spin for long enough to meet the next call of a loop that is being timed.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    # Unwind on a termination as on Ctrl-C, so that workers end and no file is left half written.
    signal.signal(signal.SIGTERM, lambda *details: sys.exit(TERMINATED_STATUS))
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="softfuzz")
    except SoftfuzzError as error:
        from ..reports.text import printable

        warn(f"softfuzz: {printable(str(error), keep=chr(10))}")
        sys.exit(2)
    except Exception:
        warn(traceback.format_exc().rstrip())
        warn("softfuzz: this is a fault in softfuzz itself, not in your kernel.")
        sys.exit(3)
