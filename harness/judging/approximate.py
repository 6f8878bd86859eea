"""What --accuracy means for each output of a program."""

from dataclasses import replace

from ..budgets.precision import Precision
from ..core.program import EXACT_KINDS, Kind, Opaque, Program, Step

_LOGARITHMS = {"log", "log1p", "log2", "log_softmax", "logsumexp", "logcumsumexp", "logaddexp"}
_LINEAR = {"add", "sub", "rsub", "neg", "mul", "div", "sum", "cast"}


def for_outputs(precision: Precision, record: Program | Opaque) -> list[Precision]:
    if isinstance(record, Opaque):
        return [replace(precision, logarithm=None)] * len(record.true)
    if not precision.accuracy:
        return [precision] * len(record.outputs)
    logarithms: set[Step] = set()  # and sums of them, as a loss is
    for step in (each for each in record.steps if not each.is_backward):
        linear = step.kind in EXACT_KINDS or step.name in _LINEAR
        if step.name in _LOGARITHMS or (linear and not logarithms.isdisjoint(step.operands)):
            logarithms.add(step)
    return [replace(precision, logarithm=each in logarithms) for each in record.outputs]


def for_steps(precision: Precision, record: Program | Opaque) -> Precision:
    """Where terms cancel, as in attention or a gradient, each keeps the error of its exp."""
    if not precision.accuracy or isinstance(record, Opaque):
        return precision
    first = next(
        (each.serial for each in record.steps if each.kind is Kind.SOFTMAX or "exp" in each.name), 0
    )
    later = (each for each in record.steps if each.serial >= first)
    cancels = any(map(_may_cancel, later))
    return replace(precision, cancels=cancels)


def _may_cancel(step: Step) -> bool:
    weighted_sum = step.kind is Kind.SUM and step.operands[0].name == "mul"
    return weighted_sum or step.kind is Kind.PRODUCT or step.is_backward
