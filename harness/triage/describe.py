"""Turn a fault into a finding: its wording, its exact bits, and a snippet that reproduces it."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.dtypes import FORMATS, Array, bits, format_of, is_float
from ..core.errors import UsageError
from ..core.layouts import CONTIGUOUS, folded, layout_code
from ..core.records import Finding, Stored
from ..inputs.case import Case
from ..ops.op import Op
from ..search.bench import Bench
from ..search.trial import VALUE_KINDS, Trial
from .found import Found
from .remedies import remedy
from .simplicity import collapsed

LISTED = 12  # values or runs shown of one row
LARGEST_KEPT = 2**13  # elements of an input from before shrinking


def stored(case: Case | None) -> tuple[Stored, ...]:
    return tuple(map(Stored.of, case.arguments, case.layouts)) if case else ()


def restored(op: Op, arguments: Sequence[Stored], before: Sequence[Stored] = ()) -> Case:
    """Raises UsageError if the arguments do not fit the op."""
    arrays = dict(zip(op.roles, (argument.values() for argument in arguments), strict=False))
    try:
        if op.forward and len(arrays) == len(op.forward.roles) < len(op.roles):
            # Format 1 had no cotangent where it was 1 for each row.
            arrays["g"] = np.ones(len(arrays["x"]), arrays["x"].dtype)
        (n,) = op.signature.sizes([array.shape for array in arrays.values()]).get("n", (1,))
        for name, role in op.roles.items():
            if role.checked(name, arrays[name], n).ndim != len(role.axes):
                raise ValueError(name)
    except (ValueError, KeyError):
        raise UsageError(f"A stored input is damaged: it does not fit {op.name}.") from None
    layouts = zip(op.roles, (argument.layout for argument in arguments), strict=False)
    strides = {name: layout for name, layout in layouts if layout != op.roles[name].layout}
    return Case(op.roles, arrays, strides, restored(op, before) if before else None)


def finding(bench: Bench, found: Found, axis: int, device: str | None) -> Finding:
    op, trial, fault = bench.space.op, found.trial, found.trial.faults[found.kind]
    axis = axis if op.signature.by_rows else -1
    position, got, expected, allowed = "", None, None, None
    if trial.measure is not None and found.kind in VALUE_KINDS:
        at = trial.worst[found.kind]
        position = _position(op, trial, found.kind, axis)
        got, expected, allowed = (
            float(table[at])
            for table in (trial.measure.got, trial.measure.true, trial.measure.budget)
        )
    advice = remedy(found)
    on_a_gpu = device not in (None, "cpu")
    if "TF32" in found.mistake and on_a_gpu:
        advice += " That is a GPU's default in Triton and JAX."
    unshrunk = found.unshrunk.case
    small = unshrunk.size <= LARGEST_KEPT
    return Finding(
        op=op.name,
        dtype=bench.space.format.name,
        kind=found.kind,
        cause=found.cause,
        symptom=_blame(op, trial) + _symptom(found, got, expected, allowed),
        remedy=advice,
        shown=shown(op, trial.case, axis),
        position=position,
        got=got,
        expected=expected,
        allowed=allowed,
        budget_used=fault,
        onset=found.onset,
        origin=found.origin,
        snippet=_snippet(bench, trial, axis, position, expected),
        axis=axis,
        shape=op.signature.shape,
        arguments=stored(trial.case),
        before=stored(trial.case.before),
        worst=stored(unshrunk if small else None),
        worst_budget_used=max(fault, found.unshrunk.faults[found.kind]),
        repeatable=found.repeatable,
        triggers=found.triggers,
        magnitude_onset=found.magnitude_onset,
        realistic_error=found.realistic_error,
        realistic=found.realistic,
        hints=found.hints,
        longest=found.longest,
    )


def _position(op: Op, trial: Trial, kind: str, axis: int) -> str:
    name, index = trial.place(op, kind)
    numbers = list(index.values())
    if op.signature.by_rows and numbers:
        marks = np.zeros([trial.case.sizes[each] for each in index], bool)
        marks[*numbers] = True
        numbers = np.argwhere(folded(marks, axis, op.signature.shape))[0].tolist()
    return f"{name}[{', '.join(map(str, numbers))}]".removesuffix("[]")


def _blame(op: Op, trial: Trial) -> str:
    """Which outputs are wrong, if there are several."""
    if len(trial.outcome.values) < 2 or trial.measure is None or not trial.wrong:
        return ""
    ends = np.cumsum([value.size for value in trial.outcome.values])
    worst = [part.max() for part in np.split(trial.measure.used[0], ends[:-1])]
    *first, last = (
        f"{name} is {'wrong' if used > 1 else 'right'}"
        for name, used in zip(op.signature.returns, worst, strict=True)
    )
    return f"{', '.join(first)} and {last}: "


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
    used = found.trial.faults[found.kind]
    if abs(got - true) <= allowed:
        return f"out of line with the rest of its row, by {used:.3g} times the budget"
    return f"off by {used:.3g} times the budget"


def _named(op: Op, case: Case, axis: int) -> dict[str, Array]:
    """The arguments as the kernel got them."""
    return {name: folded(case[name], axis, op.signature.shape) for name in case.roles}


def shown(op: Op, case: Case, axis: int) -> dict[str, str]:
    lines = {}
    if op.inputs.samplers and op.logits:  # they are what went through the softmax
        scores = format_of(case.arguments[0].dtype).saturate(op.visible(case))
        lines["scores"] = _array_text(scores)
    for (name, array), layout in zip(_named(op, case, axis).items(), case.layouts, strict=True):
        lines[name] = _array_text(array, axis) + (f", {layout}" if layout != CONTIGUOUS else "")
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
    if not array.ndim:
        return _number(array)
    if array.size > 4 and array.ndim >= 2 and is_float(array) and not bits(array).any():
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
        text = _number if array.size < 200 else lambda value: repr(value.item())
        numbers = ", ".join(map(text, np.atleast_1d(values)))
        numbers = numbers.replace("inf", "np.inf").replace("nan", "np.nan")
        return f"[{numbers}]" if values.ndim else numbers

    if array.size <= LISTED:
        return f"np.array({listed(array)}, {dtype})"
    shape, (array, counts) = array.shape, collapsed(array)
    if array.size == 1:
        return f"np.full({shape}, {listed(array.reshape(()))}, {dtype})"
    repeats = (f".repeat({each}, {axis})" for axis, each in enumerate(counts) if max(each) > 1)
    return f"np.array({listed(array)}, {dtype}){''.join(repeats)}"


def _assignments(op: Op, case: Case, axis: int) -> list[str]:
    lines = [f"{name} = {_literal(array)}" for name, array in _named(op, case, axis).items()]
    for name, layout in zip(case.roles, case.layouts, strict=True):
        if layout != CONTIGUOUS:
            turn = ".T" if axis == 0 and layout == "broadcast" else ""
            lines.append(f"{name} = {layout_code(layout, name + turn, case[name].shape)}{turn}")
    return lines


def _snippet(bench: Bench, trial: Trial, axis: int, position: str, true: float | None) -> str:
    op, case = bench.space.op, trial.case
    call = f"kernel({', '.join(op.signature.arguments)})"
    lines = ["import ml_dtypes"] * any(each.dtype.name == "bfloat16" for each in case.arguments)
    lines += ["import numpy as np", bench.kernel.traits.source, ""]
    if case.before:
        lines += [*_assignments(op, case.before, axis), f"{call}  # the earlier call"]
    lines += _assignments(op, case, axis)
    if position:
        # An output may keep the reduced axis, so take it by position in the flat array.
        value = f"{position}.item()" if "[" in position else f"float({position})"
        if position.count(",") == 0 and "[" in position:
            value = position.replace("[", ".reshape(-1)[") + ".item()"
        elif 0 < position.count(",") == len(op.signature.shape) - 2:
            rows = tuple(np.delete(op.signature.shape, axis).tolist())
            value = position.replace("[", f".reshape{rows}[") + ".item()"
        lines += [
            f"{', '.join(op.signature.returns)} = {call}",
            f"print({value})  # true value: {true!r}",
        ]
    elif names := ", ".join(trial.outcome.mutated):
        lines += [f"print({names})", call, f"print({names})  # should be unchanged"]
    else:
        lines.append(f"print({call})")
    return "\n".join(lines) + "\n"
