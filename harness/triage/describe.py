"""Turn a fault into a finding: its wording, its exact bits, and a snippet that reproduces it."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.dtypes import FORMATS, Array, bits, is_float
from ..core.layouts import CONTIGUOUS, LAYOUTS
from ..core.records import Finding, Stored
from ..ops.case import Case
from ..ops.op import Op
from ..search.trial import VALUE_KINDS, Bench, Trial, layouts_of
from .diagnose import REMEDIES
from .found import Found

LISTED = 12  # values or runs shown of one row
LARGEST_KEPT = 2**13  # elements of an input from before shrinking


def stored(op: Op, case: Case | None) -> tuple[Stored, ...]:
    if case is None:
        return ()
    arguments = op.arguments(*case.parts)
    return tuple(map(Stored.of, arguments, layouts_of(case, arguments)))


def restored(op: Op, arguments: Sequence[Stored], before: Sequence[Stored] = ()) -> Case:
    parts = op.parts(*(argument.values() for argument in arguments))
    layouts = tuple(argument.layout for argument in arguments)
    return Case(parts, layouts, restored(op, before) if before else None)


def finding(bench: Bench, found: Found, axis: int, device: str | None) -> Finding:
    op, trial, fault = bench.space.op, found.trial, found.trial.faults[found.kind]
    position, got, expected, allowed = "", None, None, None
    if trial.measure is not None and found.kind in VALUE_KINDS:
        at = fault.row, fault.column
        position = _position(op, trial, fault.row * trial.measure.got.shape[1] + fault.column, axis)
        got, expected, allowed = (
            float(table[at])
            for table in (trial.measure.got, trial.measure.true, trial.measure.budget)
        )
    remedy = REMEDIES.get(found.cause or "", found.note)
    if found.kind == "exception" and not remedy:
        remedy = "If it takes tensors, one row or certain sizes: --framework, --rowwise or --n."
    if found.cause == "low-precision" and device not in (None, "cpu") and not op.signature.by_rows:
        remedy += " On a GPU, TF32 matrix products do this."
    unshrunk = found.unshrunk.case
    small = sum(array.size for array in op.arguments(*unshrunk.parts)) <= LARGEST_KEPT
    return Finding(
        op=op.name,
        dtype=bench.space.format.name,
        kind=found.kind,
        cause=found.cause,
        symptom=_blame(op, trial) + _symptom(found, got, expected, allowed),
        remedy=remedy,
        shown=shown(op, trial.case, axis),
        position=position,
        got=got,
        expected=expected,
        allowed=allowed,
        budget_used=fault.used,
        onset=found.onset,
        origin=found.origin,
        snippet=_snippet(bench, trial, axis, position, expected),
        axis=axis,
        arguments=stored(op, trial.case),
        before=stored(op, trial.case.before),
        worst=stored(op, unshrunk if small else None),
        worst_budget_used=max(fault.used, found.unshrunk.faults[found.kind].used),
        repeatable=found.repeatable,
    )


def _position(op: Op, trial: Trial, flat: int, axis: int) -> str:
    for name, value in zip(op.signature.returns, trial.outcome.values, strict=True):
        if flat < value.size:
            index = np.unravel_index(flat, value.shape)[:: -1 if axis == 0 else 1]
            return f"{name}[{', '.join(map(str, index))}]".removesuffix("[]")
        flat -= value.size
    raise IndexError(flat)


def _blame(op: Op, trial: Trial) -> str:
    """Which outputs are wrong, if there are several."""
    if len(trial.outcome.values) < 2 or trial.measure is None or not trial.wrong:
        return ""
    ends = np.cumsum([value.size for value in trial.outcome.values])
    worst = [part.max() for part in np.split(trial.measure.used[0], ends[:-1])]
    verdicts = (
        f"{name} is {'wrong' if used > 1 else 'right'}"
        for name, used in zip(op.signature.returns, worst, strict=True)
    )
    return f"{' and '.join(verdicts)}: "


def _symptom(found: Found, got: float | None, true: float | None, allowed: float | None) -> str:
    outcome = found.trial.outcome
    if found.kind == "mutated-input":
        return f"overwrites {' and '.join(outcome.mutated)}"
    if got is None or true is None or allowed is None:
        return f"raises {outcome.message}" if found.kind == "exception" else outcome.message
    value = "NaN" if math.isnan(got) else f"{got:g}"
    if found.kind == "nonfinite":
        return f"{value} where the true value is finite"
    if found.kind == "special-value":
        return f"{value} where the true value is {true:g}".replace("nan", "NaN")
    used = found.trial.faults[found.kind].used
    if abs(got - true) <= allowed:
        return f"out of line with the rest of its row, by {used:.3g} times the budget"
    return f"off by {used:.3g} times the budget"


def _named(op: Op, case: Case, axis: int) -> dict[str, tuple[Array, str]]:
    """What a reader needs to see, as the kernel got it, with each array's layout."""
    arguments = op.arguments(*case.parts)
    if op.recipe:
        return {"scores": (case.x, CONTIGUOUS)}
    pairs = zip(op.signature.arguments, arguments, layouts_of(case, arguments), strict=True)
    return {name: (array.T if axis == 0 else array, layout) for name, array, layout in pairs}


def shown(op: Op, case: Case, axis: int) -> dict[str, str]:
    lines = {
        name: _array_text(array, axis) + (f", {layout}" if layout != CONTIGUOUS else "")
        for name, (array, layout) in _named(op, case, axis).items()
    }
    if op.recipe:
        layouts = case.layouts or [CONTIGUOUS] * 3
        for name, array, layout in zip(
            op.signature.arguments, op.arguments(*case.parts), layouts, strict=True
        ):
            lines[name] = f"shape {array.shape}" + (f", {layout}" if layout != CONTIGUOUS else "")
    if case.before:
        lines["after"] = "a call with " + next(iter(shown(op, case.before, axis).values()))
    return lines


def _runs(array: Array) -> tuple[Array, list[int]]:
    """The runs of equal entries along the first axis."""
    table = bits(np.ascontiguousarray(array)).reshape(len(array), -1)
    starts = np.flatnonzero(np.r_[True, (table[1:] != table[:-1]).any(axis=1)])
    return array[starts], np.diff(starts, append=len(array)).tolist()


def _number(value: Array) -> str:
    return FORMATS[value.dtype.name].shortest(float(value)) if is_float(value) else str(value)


def _array_text(array: Array, axis: int = -1) -> str:
    if array.size > 4 and array.ndim == 2 and is_float(array) and not bits(array).any():
        return f"zeros{array.shape}"
    if axis == 0 and array.ndim == 2 and array.size > LISTED:
        return f"{_array_text(array.T)}.T"
    text = _number if array.ndim == 1 else _array_text
    entries = []
    for entry, count in list(zip(*_runs(array), strict=True))[: LISTED + 1]:
        entries += [text(entry)] * count if count < 4 else [f"{text(entry)} × {count}"]
    most = LISTED if array.ndim == 1 else 4
    return f"[{', '.join(entries[:most])}{f', ... {len(array)} in all' * (len(entries) > most)}]"


def _literal(array: Array) -> str:
    dtype = "ml_dtypes.bfloat16" if array.dtype.name == "bfloat16" else f"np.{array.dtype.name}"

    def listed(values: Array) -> str:
        if values.ndim > 1:
            return f"[{', '.join(map(listed, values))}]"
        text = _number if len(values) < 200 else lambda value: repr(value.item())
        return f"[{', '.join(map(text, values))}]".replace("inf", "np.inf").replace("nan", "np.nan")

    if array.size <= LISTED:
        return f"np.array({listed(array)}, {dtype})"
    values, counts = _runs(array.ravel())
    if len(values) == 1:
        return f"np.full({array.shape}, {listed(values)[1:-1]}, {dtype})"
    repeated = f".repeat({counts})" if len(values) < array.size else ""
    return f"np.array({listed(values)}, {dtype}){repeated}.reshape{array.shape}".replace(",)", ")")


def _assignments(op: Op, case: Case, axis: int) -> list[str]:
    lines = [f"{name} = {_literal(array)}" for name, (array, _) in _named(op, case, axis).items()]
    if op.recipe:
        lines.append(op.recipe(case))
    layouts = layouts_of(case, op.arguments(*case.parts))
    for name, layout in zip(op.signature.arguments, layouts, strict=True):
        if layout != CONTIGUOUS:
            turn = ".T" * (axis == 0 and layout == "broadcast")
            lines.append(f"{name} = {LAYOUTS[layout].format(name + turn)}{turn}")
    return lines


def _snippet(bench: Bench, trial: Trial, axis: int, position: str, true: float | None) -> str:
    op, case = bench.space.op, trial.case
    call = f"kernel({', '.join(op.signature.arguments)})"
    lines = ["import ml_dtypes"] * (bench.space.format.name == "bfloat16")
    lines += ["import numpy as np", bench.kernel.traits.source, ""]
    if case.before:
        lines += [*_assignments(op, case.before, axis), f"{call}  # the earlier call"]
    lines += _assignments(op, case, axis)
    if position:
        # An output may keep the reduced axis, so take it by position in the flat array.
        value = f"{position}.item()" if "[" in position else f"float({position})"
        if position.count(",") == 0 and "[" in position:
            value = position.replace("[", ".reshape(-1)[") + ".item()"
        lines += [
            f"{', '.join(op.signature.returns)} = {call}",
            f"print({value})  # true value: {true!r}",
        ]
    elif names := ", ".join(trial.outcome.mutated):
        lines += [f"print({names})", call, f"print({names})  # should be unchanged"]
    else:
        lines.append(f"print({call})")
    return "\n".join(lines) + "\n"
