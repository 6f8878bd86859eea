"""A user's reference: find out whose arrays it takes, and record it, or else only call it."""

import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.arrays import as_array
from ..core.dtypes import Array, floats_as
from ..core.errors import RefusedError, UsageError, describe
from ..core.naming import dtype_name
from ..core.nesting import leaves, with_leaves
from ..core.program import Kind, Opaque, OperandChanges, Program
from ..implementations.adapters.inference import package_of, packages_used
from ..recording.results import OpaqueError, Tree, flattened

FORMULA = "formula"
LARGEST_COMPARED = 2**16  # values in a constant of two records
# What a function raises, as a rule, when it is given another library's arrays.
_WRONG_KIND = (TypeError, AttributeError)


def _recorder(library: str) -> Any:
    home = "" if library == FORMULA else ".recording."
    return importlib.import_module(f".{home}{library}_recorder", __package__)


@dataclass(frozen=True)
class Reference:
    call: Callable[..., Any]
    library: str  # whose arrays it takes: torch, jax, numpy or formula
    device: str | None = None  # the kernel's, to which NumPy's arrays go for a record

    @classmethod
    def find(
        cls,
        call: Callable[..., Any],
        arguments: Sequence[Any],
        likely: Sequence[str] = (),
        device: str | None = None,
    ) -> tuple["Reference", Tree, Program | Opaque]:
        """Try each library's arrays, the likeliest first. Returns its first record too."""
        errors: list[RefusedError] = []
        first, *others = likely or libraries(call, arguments)
        # Another library's arrays may be taken by code that only turns them into NumPy's.
        attempts = [(first, True), *((each, opaque) for opaque in (False, True) for each in others)]
        for library, may_be_opaque in attempts:
            reference = cls(call, library, device)
            try:
                return reference, *reference.record(arguments, may_be_opaque or library == "numpy")
            except RefusedError as error:
                errors.append(error)
            except OpaqueError:
                continue
        raise min(errors, key=lambda error: isinstance(error.__cause__, _WRONG_KIND))

    def record(
        self, arguments: Sequence[Any], may_be_opaque: bool = True
    ) -> tuple[Tree, Program | Opaque]:
        """Raises RefusedError if the reference raises."""
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                if self.library != "numpy":
                    try:
                        recorded: tuple[Tree, Program] = _recorder(self.library).record(
                            self.call, arguments, self.device
                        )
                        return recorded
                    except OpaqueError as reason:
                        if not may_be_opaque:
                            raise
                        return self._opaque(arguments, f", since {reason}")
                return self._opaque(arguments, "")
        except (UsageError, OpaqueError):
            raise
        except Exception as error:
            raise RefusedError(
                f"The reference raised {describe(error)}\nIts arguments: {_described(arguments)}."
            ) from error

    def _opaque(self, arguments: Sequence[Any], reason: str) -> tuple[Tree, Opaque]:
        arrays = [as_array(each) for each in leaves(arguments) if dtype_name(each)]

        def called(
            given: Sequence[Array], dtype: str, changes: OperandChanges | None = None
        ) -> tuple[Tree, list[Array]]:
            copies = (floats_as(each, dtype).copy() for each in given)
            nested = with_leaves(lambda x: next(copies) if dtype_name(x) else x, arguments)
            try:
                with warnings.catch_warnings(action="ignore"):
                    if self.library == "numpy":
                        tree, results = flattened(self.call(*nested))
                    elif self.library == "torch":
                        tree, results = _recorder("torch").called(self.call, nested, dtype, changes)
                    else:
                        tree, results = _recorder(self.library).called(self.call, nested, dtype)
            except UsageError:
                raise
            except Exception as error:
                if not reason:
                    raise
                raise RefusedError(
                    f"The reference can only be called{reason}. It must then run on the CPU in "
                    f"float32 and float64, but in {dtype} it raised {describe(error)}"
                ) from error
            if self.library == "numpy" and "jax" in map(package_of, results):
                raise TypeError("It returns JAX's arrays for NumPy's.")
            return tree, [floats_as(as_array(each), np.float64) for each in results]

        tree, true = called(arrays, "float64")
        return tree, Opaque(lambda *given: called(*given)[1], arrays, true)

    @property
    def module(self) -> Any:
        """The PyTorch module that it is, if any."""
        function = getattr(self.call, "func", self.call)
        return function if hasattr(function, "named_parameters") else None

    def check_repeatable(self, arguments: Sequence[Any], first: Program | Opaque) -> None:
        """Raises UsageError if a second record differs, as under Python's own randomness."""

        def values(record: Program | Opaque) -> list[Array]:
            if isinstance(record, Opaque):
                return record.true
            given = (step for step in record.steps if step.kind is Kind.GIVEN)
            return [as_array(step.function()) for step in given if step.size < LARGEST_COMPARED]

        before, after = values(first), values(self.record(arguments)[1])
        if [each.tobytes() for each in before] != [each.tobytes() for each in after]:
            raise UsageError("The reference is random, or keeps state: two calls of it differ.")

    def differentiated(self, count: int, by: Sequence[int], weights: Any = ()) -> "Reference":
        """It takes `count` arguments, and then a cotangent or None for each result."""
        if self.library == "numpy":
            raise UsageError(
                "A NumPy reference has no gradient. Write it in PyTorch, JAX or softfuzz.formula."
            )
        return replace(
            self, call=_recorder(self.library).differentiated(self.call, count, by, weights)
        )


def libraries(call: Callable[..., Any], arguments: Sequence[Any]) -> list[str]:
    """Those whose arrays the function may take, the likeliest first."""
    function = call
    while isinstance(function, functools.partial):
        function = function.func
    used = packages_used(function) | {
        package_of(each) for each in (function, *type(function).__mro__)
    }
    given = {package_of(type(each)) for each in arguments if dtype_name(each)}
    on_numpy = bool(used & {"numpy", "scipy"})
    on_numpy_alone = on_numpy and not (used | given) & {"torch", "jax", "softfuzz"}
    # Each library, with the evidence for it, the weightiest first.
    evidence = {
        "torch": ("torch" in used, "torch" in given, not on_numpy),
        "jax": ("jax" in used, "jax" in given, False),
        FORMULA: ("softfuzz" in used, "numpy" in given, True),
        "numpy": (on_numpy_alone, "numpy" in given, False),
    }
    present = (name for name in evidence if name in (FORMULA, "numpy") or sys.modules.get(name))
    ranked = sorted(present, key=evidence.__getitem__, reverse=True)
    lazily = "torch" not in sys.modules and importlib.util.find_spec("torch")
    return [*ranked, "torch"] if lazily else ranked


def _described(arguments: Sequence[Any]) -> str:
    return ", ".join(
        f"{dtype_name(each)} {tuple(each.shape)}" if dtype_name(each) else repr(each)
        for each in arguments
    )
