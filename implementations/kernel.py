"""The one interface to code under test: arguments in, an outcome out."""

import dis
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import numpy as np

from ..core.arrays import as_array, is_tensor
from ..core.dtypes import DTYPES, LEVELS, Array, Format, bits, is_float
from ..core.errors import UnsupportedError, describe
from ..core.layouts import arrange, folded
from ..core.naming import Target as Target
from ..core.origins import raised_at
from ..core.settings import Settings
from ..core.signatures import Signature
from .outputs import WrongOutputError, WrongShapeError, dequantised, read_outputs
from .stopwatch import Stopwatch

T = TypeVar("T")


@dataclass(frozen=True)
class Spec:
    """A target, as one op at one dtype."""

    target: Target
    signature: Signature
    dtype: str
    settings: Settings

    @property
    def op(self) -> str:
        return self.signature.name

    @property
    def format(self) -> Format:
        return DTYPES[self.dtype]


@dataclass(frozen=True)
class Traits:
    source: str  # plain Python that defines `kernel`, a function of NumPy arrays
    strided: bool = True  # whether strides reach the code under test
    rows: int | None = None  # a fixed shape
    n: int | None = None
    # Only kernels of one team have processes at the same time, so only they should take turns.
    team: int = 0
    guarded: bool = False  # its arrays lie between bands, and its results start as poison
    by_row: bool = False  # it is called once for each row

    @property
    def of_its_inputs(self) -> object:
        """Kernels for which this is equal can be given the same inputs, by turns."""
        return self.strided, self.rows, self.n, self.team


@dataclass(frozen=True)
class Tiling:
    """The batched arguments are repeated along their first axis."""

    batched: Sequence[bool]
    count: int
    wrap: int  # the values past which an index may wrap


@dataclass(frozen=True)
class Binding:
    """What an adapter makes of a spec."""

    function: Callable[..., Any]
    traits: Traits
    stopwatch: Stopwatch = field(default_factory=Stopwatch)  # it goes through this to the kernel
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # around each call
    runner: Any = None  # the TorchRunner of a PyTorch kernel
    # Calls it on a tiling of these arrays, if there is a leaner way than on NumPy's.
    in_tiles: Callable[[Sequence[Array], Tiling], Any] | None = None


@dataclass(frozen=True)
class Outcome:
    values: tuple[Array, ...] = ()
    failure: str | None = None  # exception, wrong-output, crash or timeout
    message: str = ""
    mutated: tuple[str, ...] = ()  # the names of the arguments that were overwritten
    meant: bool = False  # the exception looks like a check of the input, and not like a slip
    line: str = ""  # of the user's code, on which the exception was raised
    misshapen: bool = False  # the wrong output was not even of the op's shape
    seconds: float = math.nan  # for one call, if it was timed
    cause: str = ""  # of a failure that shows it by itself
    unguarded: bool = False  # compiled code kept the guards from the arrays that it made

    @property
    def kind(self) -> str | None:
        """Of its failure as a whole, if it is one."""
        return self.failure or ("mutated-input" if self.mutated else None)

    @property
    def symptom(self) -> str:
        if not self.failure:
            return f"overwrites {' and '.join(self.mutated)}"
        symptom = f"raises {self.message}" if self.failure == "exception" else self.message
        return f"{symptom}, at {self.line}" if self.line else symptom

    def as_a_finding(self) -> dict[str, Any]:
        """The fields of one, for a call that has failed as a whole."""
        cause = self.cause or (None if self.failure else "mutated-input")
        return {"kind": self.kind, "cause": cause, "symptom": self.symptom, "line": self.line}


class Kernel(Protocol):
    traits: Traits

    def __call__(
        self, arguments: Sequence[Array], layouts: Sequence[str], span: float = 0
    ) -> Outcome:
        """Arguments and results go by rows, whichever axis the kernel reduces.

        With a `span`, the call is repeated for about that many seconds, and timed.
        Raises UnsupportedError if the code that was named cannot be run, at any call.
        """

    def run(self, function: Callable[..., T], *arguments: Any, calls: float = 1) -> T | Outcome:
        """Call a function of the LocalKernel and these arguments, in the kernel's own process.

        It has the time of so many `calls`. If the process dies or hangs, that is the outcome.
        """

    def restart(self) -> bool:
        """Give the next call a fresh process. False if the kernel runs in this one."""


def _is_meant(error: Exception) -> bool:
    """Whether code raised it on purpose, or it is of a kind by which libraries decline an input."""
    if isinstance(error, NameError | AttributeError | ImportError | RecursionError):
        return False
    trace: Any = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    raised = dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return raised or not isinstance(error, LookupError | ZeroDivisionError)


_DEQUANTISING = """\
def kernel(x, levels=kernel):  # the real values of its results
    y = levels(x)
    y = np.asarray(y.int_repr() if getattr(y, 'is_quantized', False) else y)
    return y if y.dtype.kind == 'f' else (y.astype(float) - {out_zero_point}) * {out_scale}"""


class LocalKernel:
    """Runs in this process, on its own copy of the arguments."""

    def __init__(self, spec: Spec, binding: Binding) -> None:
        self.spec, self.binding, self.traits = spec, binding, binding.traits
        self.stopwatch = binding.stopwatch
        if spec.dtype in LEVELS:
            source = _DEQUANTISING.format(**spec.signature.params)
            self.traits = replace(self.traits, source=f"{self.traits.source}\n{source}")
        if shape := spec.signature.shape:
            n = shape[spec.settings.axis]
            self.traits = replace(self.traits, rows=math.prod(shape) // n, n=n)

    def __call__(
        self, arguments: Sequence[Array], layouts: Sequence[str], span: float = 0
    ) -> Outcome:
        signature, axis = self.spec.signature, self.spec.settings.axis
        if is_quantised := self.spec.dtype in LEVELS:
            arguments = [array.astype(self.spec.dtype) for array in arguments]
        pairs = zip(arguments, layouts, strict=True)
        axis = axis if signature.by_rows else -1
        copies = [arrange(*pair, axis, signature.shape) for pair in pairs]
        self.stopwatch.span = span

        def call() -> tuple[Array, ...]:
            result = self.binding.function(*copies)
            if result is None and self.spec.settings.in_place:
                result = copies[0]
            result = dequantised(result, signature.params) if is_quantised else result
            values = read_outputs(signature, result, [array.shape for array in arguments], axis)
            return tuple(map(self._own, values))

        values = self._attempted(call)
        if isinstance(values, Outcome):
            return values
        mutated = tuple(
            name
            for name, given, copy in zip(signature.arguments, arguments, copies, strict=True)
            if not np.array_equal(bits(folded(given, axis, signature.shape)), bits(copy))
        )
        seconds, runner = self.stopwatch.seconds if span else math.nan, self.binding.runner
        unguarded = bool(runner and runner.is_compiled)
        return Outcome(values, mutated=mutated, seconds=seconds, unguarded=unguarded)

    def on_its_own_arrays(
        self, arrays: Sequence[Any], tiling: Tiling | None = None
    ) -> tuple[list[Any], Outcome]:
        """Of any shapes, and as the kernel takes them. Its results stay where it has put them."""
        binding, count, self.stopwatch.span = self.binding, len(self.spec.signature.returns), 0

        def call() -> list[Any]:
            if binding.runner:
                result = binding.runner.on_its_own_arrays(arrays, tiling)
            elif tiling and binding.in_tiles:
                result = binding.in_tiles(arrays, tiling)
            else:
                given = [as_array(x) for x in arrays]
                for at in np.flatnonzero(tiling.batched) if tiling else ():
                    given[at] = np.concatenate([given[at]] * (tiling.count if tiling else 1))
                result = binding.function(*given)
                result = given[0] if result is None and self.spec.settings.in_place else result
            results = list(result) if isinstance(result, tuple | list) else [result]
            if len(results) != count or not all(hasattr(y, "shape") for y in results):
                raise WrongShapeError(f"returned a {type(result).__name__}, not {count} arrays")
            return [y.detach() if is_tensor(y) else as_array(y) for y in results]

        results = self._attempted(call)
        return ([], results) if isinstance(results, Outcome) else (results, Outcome())

    def _attempted(self, call: Callable[[], T]) -> T | Outcome:
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                np.errstate(all="ignore"),
                self.binding.context(),
            ):
                return call()
        except WrongOutputError as error:
            misshapen, cause = isinstance(error, WrongShapeError), getattr(error, "cause", "")
            return Outcome((), "wrong-output", str(error), misshapen=misshapen, cause=cause)
        except UnsupportedError:
            raise
        except SystemExit as error:
            return Outcome(failure="crash", message=f"exited with {error.code!r}")
        except Exception as error:
            meant, line = _is_meant(error), raised_at(error)
            return Outcome(failure="exception", message=describe(error), meant=meant, line=line)

    def run(self, function: Callable[..., T], *arguments: Any, calls: float = 1) -> T | Outcome:
        return function(self, *arguments)

    def restart(self) -> bool:
        return False

    def _own(self, value: Array) -> Array:
        """A copy, as the kernel may reuse its buffer."""
        wanted = self.spec.format.dtype
        if is_float(value) and value.dtype != wanted and 1 < value.itemsize <= wanted.itemsize:
            raise WrongOutputError(f"returned {value.dtype} for {wanted} arguments")
        return np.array(value, np.float64 if value.itemsize > 8 else None, order="C")
