"""`softfuzz.assert_close`: one result against its reference, on a test's own inputs."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..budgets.precision import Precision
from ..core.arrays import as_array, is_tensor, share_memory
from ..core.errors import UsageError
from ..core.heap import keep_temporaries_on_the_heap
from ..core.naming import Target
from ..core.settings import Settings, parse_settings
from ..recording.results import flattened
from ..references.examples import argument_names
from ..references.lookup import load_reference
from ..references.reference import Reference
from ..reports.interface import Interface
from .comparison import Comparison
from .mismatch import Mismatch
from .pairing import kernel_format, paired

OVERWRITTEN = (
    "{} shares its memory with the argument {}. If the kernel has overwritten that, the inputs are "
    "gone: give the kernel a copy, and assert_close the original."
)


def assert_close(
    got: Any,
    reference: Target,
    *arguments: Any,
    grad: bool = False,
    params: Mapping[str, Any] | None = None,
    grade: str = "stable",
    inside: DTypeLike | None = None,
    accuracy: float | None = None,
    **unknown: None,
) -> None:
    """Raise AssertionError unless `got` is what a sound kernel may give for the reference.

    For `torch.testing.assert_close(got, reference(*arguments))`, write
    `softfuzz.assert_close(got, reference, *arguments)`. The tolerance is the reference's own
    rounding noise on these arguments. With `grad`, the gradients of the arguments that require
    one, and of a module's parameters, are judged too. `params` are keywords for the reference or
    its constructor.

    >>> import numpy as np, scipy.special, softfuzz
    >>> x = np.float32([0, np.log(3)])
    >>> softfuzz.assert_close(np.float32([0.25, 0.75]), scipy.special.softmax, x)
    """
    __tracebackhide__ = True
    _refuse_keywords(unknown)
    settings = parse_settings({"grade": grade, "inside": inside, "accuracy": accuracy})
    if grade == "accurate":
        raise UsageError("A reference has no accurate grade; use the stable one.")
    call, taken = load_reference(reference, params or {})
    if missing := [name for name in params or () if name not in taken]:
        raise UsageError(f"The reference has no keyword {missing[0]}.")

    forward = compared(got, call, arguments, settings)
    mismatches: list[Mismatch] = []
    for comparison in _passes(forward, grad):
        found = comparison.mismatches()
        if comparison is forward:
            _excuse_its_own(forward, found)
        if any(each.failed for each in found.values()):
            raise AssertionError(_explained(comparison, found))
        mismatches += found.values()

    if reason := blindness(mismatches):
        raise AssertionError(reason)
    for each in mismatches:
        if each.untested and not each.is_zero:
            warnings.warn(each.left_untested(), stacklevel=2)


def compared(
    got: Any, call: Any, arguments: Sequence[Any], settings: Settings, library: str | None = None
) -> Comparison:
    """Record the reference, and pair the results with its own."""
    __tracebackhide__ = True
    keep_temporaries_on_the_heap()
    reference, tree, record = Reference.find(call, arguments, [library] if library else ())
    outputs = paired(got, tree, record)
    format = kernel_format(outputs, record)
    precision = Precision.under(settings, format)
    names = argument_names(call, len(arguments))
    return Comparison(record, outputs, precision, names, reference=reference, arguments=arguments)


def blindness(mismatches: Sequence[Mismatch]) -> str:
    """Why results that have not failed are no pass either. Empty if they are one."""
    blind = [each for each in mismatches if each.is_blind]
    if len(blind) < len(mismatches):  # beside another result, one may truly be zero, or empty
        blind = [each for each in blind if not each.is_zero]
    return "\n".join(each.cannot_tell() for each in blind)


def _refuse_keywords(unknown: Mapping[str, object]) -> None:
    for name in unknown:
        if name in ("atol", "rtol"):
            raise UsageError(
                f"assert_close takes no {name}: it measures the tolerance from the reference's "
                "rounding. For a kernel that is approximate on purpose, pass accuracy=."
            )
        raise UsageError(
            f"assert_close has no keyword {name}. One for the reference goes into params={{...}}."
        )


def _passes(forward: Comparison, grad: bool) -> Iterator[Comparison]:
    __tracebackhide__ = True
    yield forward
    if grad:
        from .gradients import of_gradients

        yield of_gradients(forward)


def _explained(comparison: Comparison, mismatches: Mapping[int, Mismatch]) -> str:
    """What is wrong, and why if that can be told. Raises UsageError if the test is to blame."""
    from .blaming import cause_of

    lines = [each.failure() for each in mismatches.values() if each.failed]
    assert comparison.reference
    comparison.reference.check_repeatable(comparison.arguments, comparison.record)
    for output in comparison.outputs.values():
        for name, x in zip(comparison.names, comparison.arguments, strict=True):
            if share_memory(output.value, x):
                # PyTorch counts its own writes. With none, the kernel may just have returned it.
                if is_tensor(x) and not x.is_inference() and not x._version:
                    return "\n  ".join([*lines, OVERWRITTEN.format(output.name, name)])
                raise UsageError(OVERWRITTEN.format(output.name, name))
    why = cause_of(comparison, mismatches)
    if why.get("cause"):
        lines += [
            f"  likely cause: {why['cause']}. {why['mistake']}",
            f"  to fix it: {why['remedy']}",
        ]
    lines += [f"  its worst rows pass with: {option}" for option in why.get("hints", ())]
    return Interface(keywords=True).spelled("\n".join(lines))


def _excuse_its_own(comparison: Comparison, mismatches: Mapping[int, Mismatch]) -> None:
    """The reference's own run counts as one more sound kernel, if it is just past the limit.

    PyTorch's CPU losses add up their rows in 16 bits, and so are, once in a hundred calls.
    """
    failed = {at: each for at, each in mismatches.items() if each.failed}
    if not failed or not comparison.reference or comparison.reference.library != "torch":
        return
    from ..recording.restoring import as_found

    call, arguments = comparison.reference.call, comparison.arguments
    if all(each.barely_failed for each in failed.values()):
        # It may not run in these dtypes, or in the memory that there is.
        with contextlib.suppress(RuntimeError), as_found(call, arguments):
            own = flattened(call(*arguments))[1]
            for at, mismatch in failed.items():
                if np.array_equal(as_array(own[at]), as_array(comparison.outputs[at].value)):
                    mismatch.factors.clear()
