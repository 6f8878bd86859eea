"""The ops. Each is one `Op` record; search, shrinking and diagnosis never ask which."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.dtypes import LEVELS
from ..core.errors import UsageError, choose
from ..core.settings import Settings
from .op import OPS as OPS
from .op import Op
from .parameters import READERS
from .quantised import quantised

for _module in ("row_ops", "losses", "classifier", "attention", "merge"):
    importlib.import_module(f".{_module}", __name__)
# The gradients that a user may name as a kernel's op, and whether each takes a cotangent.
for _name, _cotangent in (
    ("cross_entropy", False),
    ("logsumexp", False),
    ("softmax", True),
    ("log_softmax", True),
):
    _gradient = OPS[_name].differentiated(_cotangent)
    OPS[_gradient.name] = _gradient


def op_named(name: str, params: Mapping[str, Any] | None = None, causal: bool = False) -> Op:
    (found,) = _given([OPS[choose("op", name, OPS)]], params or {}, causal)
    return found


def ops_of(settings: Settings) -> dict[str, Op]:
    """The ops that the settings ask for, by name, with their gradients under `grad`."""
    named = [OPS[choose("op", name, OPS)] for name in settings.op]
    if levels := next((LEVELS[each] for each in settings.dtype if each in LEVELS), None):
        return with_gradients(
            [quantised(op.name, levels, dict(settings.params)) for op in named], settings
        )
    return with_gradients(_given(named, dict(settings.params), settings.causal), settings)


def with_gradients(ops: list[Op], settings: Settings) -> dict[str, Op]:
    """Add those that `grad` asks for, and check that the settings suit them all."""
    if settings.grad:
        gradients = [(op.forward or op).differentiated() for op in ops if op.gradient_inputs]
        if not gradients:
            raise UsageError(f"--grad does not apply to {ops[0].name}, which returns a gradient.")
        ops += gradients
    for op in ops:
        _check(op, settings)
    return {op.name: op for op in ops}


def _given(ops: Sequence[Op], params: Mapping[str, Any], causal: bool) -> list[Op]:
    """Each op gets those of the parameters that it has, and each must be had by one."""
    known = dict.fromkeys(name for op in ops for name in op.defaults)
    if causal and "causal" not in known:
        raise UsageError("--causal applies to attention; pass --op attention.")
    known.pop("causal", None)
    what = " or ".join(op.name for op in ops)
    if params and not known:
        raise UsageError(f"{what} has no parameters, but got {', '.join(params)}.")
    values = {
        name: READERS[choose(f"parameter of {what}:", name, known)](f"The parameter {name}", value)
        for name, value in params.items()
    }
    if causal:
        values["causal"] = True
    return [op.given({k: v for k, v in values.items() if k in op.defaults}) for op in ops]


def check_grade(op: Op, grade: str) -> None:
    if grade == "accurate" and not op.accurate:
        under = " under parameters" if op.params else ""
        raise UsageError(f"{op.name} has no accurate grade{under}; use --grade stable.")


def _check(op: Op, settings: Settings) -> None:
    check_grade(op, settings.grade)
    signature = op.signature
    turned = settings.axis == 0 and not settings.like
    if not signature.by_rows and (turned or settings.rowwise):
        raise UsageError(f"--axis 0 and --rowwise do not apply to {op.name}.")
    if settings.rowwise and op.pooled:
        raise UsageError(f"--rowwise does not apply to {op.name}, which takes a whole batch.")
    if settings.square and "q" not in op.roles:
        raise UsageError(f"--square applies to attention, and not to {op.name}.")
