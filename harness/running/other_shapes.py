"""Try a kernel at shapes that its examples do not promise. What that shows is no verdict."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..core.errors import UsageError
from ..core.records import Finding
from ..implementations.kernel import Outcome
from ..inputs.case import Case
from ..reports.text import counted
from ..search.ordinary import ordinary_case
from ..search.tester import Tester
from ..shrinking.shapes import cut
from . import on_device
from .batching import first_mismatch
from .job import Plan
from .stages import StageResult

MOST_TRIED = 12


def at_other_shapes(plan: Plan, tester: Tester, saved: Finding | None = None) -> StageResult:
    """Notes on those that both the reference and the kernel accept."""
    op = plan.op
    if not op.lengths or op.inputs.is_large or op.forward:
        return StageResult()
    case = ordinary_case(tester.space, (), np.random.default_rng(0))
    wrong, right = list[str](), 0
    for arrays in itertools.islice(_shorter(case), MOST_TRIED):
        try:
            on_device.record_of(op, tester.judge.precision_of(()), arrays)
            results = tester.kernel.run(on_device.results_for, arrays)
            if isinstance(results, Outcome) and results.failure == "exception":
                continue
            is_wrong = isinstance(results, Outcome) or first_mismatch(plan, arrays, results)
        except (UsageError, ValueError):
            continue
        except AssertionError:  # its results have other shapes than the reference's
            is_wrong = True
        if is_wrong:
            wrong.append(" and ".join(dict.fromkeys(str(each.shape) for each in arrays)))
        right += not is_wrong
    if not wrong and not right:
        return StageResult()
    text = f"wrong at {', '.join(wrong)}" if wrong else f"right at {counted(right, 'other')}"
    whose = "task's" if plan.spec.settings.task else "examples'"
    return StageResult(notes=(f"beyond the {whose} shapes: {text}",))


def _shorter(case: Case) -> Iterator[list[np.ndarray]]:
    """Each axis one shorter; and then so in the first argument alone, as for fewer queries."""
    for axis in (axis for axis, size in case.sizes.items() if size > 1):
        yield list(cut(case, axis, np.arange(case.sizes[axis] - 1)).arguments)
    (first, *others), axes = case.arguments, next(iter(case.roles.values())).axes
    for at, axis in enumerate(axes):
        is_shared = any(axis in role.axes for role in list(case.roles.values())[1:])
        if is_shared and first.shape[at] > 1:
            yield [np.delete(first, -1, at), *others]
