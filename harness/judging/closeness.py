"""`softfuzz.assert_close`: one result against its reference, on a test's own inputs."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..budgets.bounded import Arithmetic
from ..budgets.precision import Precision
from ..core.dtypes import FORMATS, Format, wide
from ..core.errors import UsageError
from ..core.heap import keep_temporaries_on_the_heap
from ..core.naming import Target, dtype_name
from ..core.program import Kind, Opaque, Program, Step
from ..core.settings import parse_settings
from ..implementations.outputs import as_array
from ..references import formula_recorder
from ..references.examples import argument_names
from ..references.lookup import load_reference
from ..references.noise import noise_of
from ..references.pieces import LARGE, in_pieces, rows_of
from ..references.reference import FORMULA, Reference
from ..references.reference_ops import integers_among, shapes_of
from ..references.results import Tree, as_container, flattened
from .approximate import for_outputs, for_steps
from .expectation import fast_tier
from .mismatch import Mismatch
from .noise_measures import too_loose
from .noise_test import ONE_TEST, Values, judged


@dataclass(frozen=True)
class Result:
    """One of a kernel's outputs."""

    name: str  # as the user would write it
    value: Any


def assert_close(
    got: Any,
    reference: Target,
    *arguments: Any,
    grad: bool = False,
    params: Mapping[str, Any] | None = None,
    grade: str = "stable",
    inside: DTypeLike | None = None,
    accuracy: float | None = None,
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
    settings = parse_settings({"grade": grade, "inside": inside, "accuracy": accuracy})
    if grade == "accurate":
        raise UsageError("A reference has no accurate grade; use the stable one.")
    call, taken = load_reference(reference, params or {})
    if unknown := [name for name in params or () if name not in taken]:
        raise UsageError(f"The reference has no keyword {unknown[0]}.")
    keep_temporaries_on_the_heap()
    found, tree, record = Reference.find(call, arguments)
    results = dict(_paired(got, tree, "got"))
    _check_kinds(results, record)
    precision = Precision.of(
        _kernel_format(results, record), grade, settings.inside, settings.accuracy
    )
    mismatches = _compared(found, arguments, record, results, precision)
    if all(each.barely_failed or not each.failed for each in mismatches):
        _excuse_its_own(found, arguments, results, mismatches)
    names = argument_names(found.call, len(arguments))
    failure = _failure(found, arguments, names, record, results, mismatches, precision)
    if grad and not failure:
        from .gradients import gradients

        values = {at: result.value for at, result in results.items()}
        backward, given, named = gradients(found, arguments, values, len(shapes_of(record)))
        results = {at: Result(*pair) for at, pair in enumerate(named.items())}
        steps_back = backward.record(given)[1]
        more = _compared(backward, given, steps_back, results, precision)
        names += ["grad_output"] * (len(given) - len(names))
        failure = _failure(backward, given, names, steps_back, results, more, precision)
        mismatches += more
    if failure:
        found.check_repeatable(arguments, record)
        raise AssertionError(failure)
    blind = [each for each in mismatches if each.is_blind]
    if len(blind) < len(mismatches):  # beside another result, one may truly be zero
        blind = [each for each in blind if not each.is_zero]
    if blind:
        raise AssertionError("\n".join(each.cannot_tell() for each in blind))
    for each in mismatches:
        if each.untested and not each.is_zero:
            warnings.warn(each.left_untested(), stacklevel=2)


def _failure(
    reference: Reference,
    arguments: Sequence[Any],
    names: Sequence[str],
    record: Program | Opaque,
    results: Mapping[int, Result],
    mismatches: Sequence[Mismatch],
    precision: Precision,
) -> str:
    """What is wrong, and why if that can be told. Empty if nothing is."""
    lines = [each.failure() for each in mismatches if each.failed]
    if lines and isinstance(record, Program):
        from .blaming import blamed

        got = {at: as_array(result.value) for at, result in results.items()}
        by_place = dict(zip(results, mismatches, strict=True))
        # Whatever becomes of the diagnosis, the failure stands.
        with np.errstate(all="ignore"), contextlib.suppress(Exception):
            if suspect := blamed(reference, arguments, names, record, got, by_place, precision):
                words = suspect.in_words()
                lines.append(f"  likely cause: {words['cause']}. {words['mistake']}")
                lines.append(f"  to fix it: {words['remedy']}")
    return "\n".join(lines)


def _excuse_its_own(
    reference: Reference,
    arguments: Sequence[Any],
    results: Mapping[int, Result],
    mismatches: Sequence[Mismatch],
) -> None:
    """The reference's own run counts as one more sound kernel, if it is just past the limit.

    PyTorch's CPU losses add up their rows in 16 bits, and so are, once in a hundred calls.
    """
    if reference.library == "torch" and any(each.failed for each in mismatches):
        with contextlib.suppress(RuntimeError):  # it may not run in these dtypes
            own = flattened(reference.call(*arguments))[1]
            for at, mismatch in zip(results, mismatches, strict=True):
                if np.array_equal(as_array(own[at]), as_array(results[at].value)):
                    mismatch.factors.clear()


def _paired(got: Any, tree: Tree, name: str) -> Iterator[tuple[int, Result]]:
    """Each result, by its place among the reference's. Dictionaries go by key."""
    __tracebackhide__ = True
    parts = (
        got if isinstance(tree, int) and not isinstance(got, tuple | Mapping) else as_container(got)
    )
    if got is None:
        return
    if not isinstance(parts, list | dict) or (parts is got and isinstance(tree, int)):
        if isinstance(tree, list | dict) and len(kept := _without_none(tree)) == 1:
            yield from _paired(got, kept[0], name)
        elif isinstance(tree, int):
            yield tree, Result(name, got if dtype_name(got) else np.asarray(got))
        elif tree is not None:
            raise AssertionError(f"{name} is one result; the reference returns {len(tree)}.")
    elif isinstance(parts, dict) and isinstance(tree, dict):
        if parts.keys() != tree.keys():
            raise AssertionError(f"{name} has the keys {[*parts]}; the reference's are {[*tree]}.")
        for key, part in parts.items():
            yield from _paired(part, tree[key], f"{name}[{key!r}]")
    elif tree is not None:
        listed = list(parts.items() if isinstance(parts, dict) else enumerate(parts))
        trees = (
            [tree]
            if isinstance(tree, int)
            else list(tree.values() if isinstance(tree, dict) else tree)
        )
        if len(listed) != len(trees):
            listed, trees = [pair for pair in listed if pair[1] is not None], _without_none(trees)
        if len(listed) != len(trees):
            raise AssertionError(
                f"{name} has {len(listed)} results; the reference returns {len(trees)}."
            )
        for (key, part), each in zip(listed, trees, strict=True):
            yield from _paired(part, each, f"{name}[{key!r}]")


def _without_none(trees: Any) -> list[Tree]:
    return [
        each for each in (trees.values() if isinstance(trees, dict) else trees) if each is not None
    ]


def _check_kinds(results: Mapping[int, Result], record: Program | Opaque) -> None:
    __tracebackhide__ = True
    if not results:
        raise AssertionError(
            "There is nothing to judge: got, or the reference's result, holds no array."
        )
    shapes, integers = shapes_of(record), integers_among(record)
    for at, result in results.items():
        dtype, shape = dtype_name(result.value), tuple(result.value.shape)
        if not _format_of(dtype) and "int" not in dtype and dtype != "bool":
            raise UsageError(
                f"{result.name} holds {dtype}; softfuzz takes {', '.join(FORMATS)} and integers."
            )
        if integers[at] != ("int" in dtype or dtype == "bool"):
            wanted = "integers" if integers[at] else "floats"
            raise AssertionError(
                f"Got {dtype} values in {result.name}; the reference returns {wanted}."
            )
        if shape != shapes[at]:
            raise AssertionError(
                f"Got shape {shape} in {result.name}; the reference returns {shapes[at]}."
            )


def _format_of(dtype: str) -> Format | None:
    return FORMATS.get({"complex64": "float32", "complex128": "float64"}.get(dtype, dtype))


def _kernel_format(results: Mapping[int, Result], record: Program | Opaque) -> Format:
    """The narrowest dtype of the results, and of the floats that they come from.

    A narrow mask or bias that is added to wider values does not narrow those.
    """
    formats = [_format_of(dtype_name(each.value)) for each in results.values()]
    if isinstance(record, Opaque):
        floats = [each for each in record.arguments if dtype_name(each) in FORMATS]
        formats += [FORMATS[each.dtype.name] for each in floats[:1]]
    else:
        narrowest: dict[Step, Format] = {}
        for step in (step for step in record.steps if step.varies):
            before = [narrowest[each] for each in step.operands if each in narrowest]
            own = _format_of(step.dtype) if step.kind in (Kind.GIVEN, Kind.PRODUCT) else None
            if step.name in ("add", "sub", "where", "masked_fill"):
                before = sorted(before, key=lambda each: each.precision)[-1:]
            if before := [*before, own] if own and (own.precision < 24 or not before) else before:
                narrowest[step] = min(before, key=lambda each: each.precision)
        formats += [narrowest.get(each) for each in record.outputs]
    # A result in float8 was worked out as its arguments were, and then rounded.
    found = [each for each in formats if each]
    found = (
        found
        if any(each.is_a_byte for each in found[len(results) :])
        else [each for each in found if not each.is_a_byte]
    )
    return min(found, key=lambda each: each.precision, default=FORMATS["float32"])


def _compared(
    reference: Reference,
    arguments: Sequence[Any],
    record: Program | Opaque,
    results: Mapping[int, Result],
    precision: Precision,
) -> list[Mismatch]:
    count = len(shapes_of(record))
    arrays = {at: as_array(result.value) for at, result in results.items()}
    precisions = [
        each.returning(_format_of(dtype_name(arrays.get(at))) or precision.inputs)
        for at, each in enumerate(for_outputs(precision, record))
    ]
    precision = for_steps(precision, record)
    mismatches = {
        at: Mismatch(
            results[at].name, arrays[at].shape + (2,) * np.iscomplexobj(arrays[at]), precision
        )
        for at in results
    }
    with np.errstate(all="ignore"):
        if (
            reference.library == FORMULA
            and isinstance(record, Program)
            and max(step.size for step in record.steps) <= LARGE
        ):
            arithmetic = Arithmetic(fast_tier(precision.inputs), precision, ieee=True)
            _, bounds = formula_recorder.evaluated(reference.call, arguments, arithmetic)
            derived = {
                at: Values.within(wide(arrays[at]), bounds[at], precisions[at]) for at in results
            }
            loose = any(too_loose(precision, each.true, each.budget) for each in derived.values())
            if not (loose and record.has(Kind.PRODUCT)):
                for at, values in derived.items():
                    mismatches[at].add(values, None)
                return list(mismatches.values())
        for span, piece in in_pieces(record) if isinstance(record, Program) else [(None, record)]:
            got = {at: rows_of(array, span) if span else array for at, array in arrays.items()}
            outputs = judged(
                noise_of(piece, precision),
                [got.get(at) for at in range(count)],
                precisions,
                ONE_TEST,
            )
            for at, mismatch in mismatches.items():
                mismatch.add(outputs[at], span)
    return list(mismatches.values())
