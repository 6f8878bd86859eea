"""Try a kernel at lengths that its task does not promise. What that shows is no verdict."""

import numpy as np

from ..core.errors import UsageError
from ..search.sampled import sample, swept_sizes
from ..search.tester import Tester
from ..shrinking.shapes import cut


def other_lengths(tester: Tester) -> list[str]:
    """Notes on each axis one shorter, where both the reference and the kernel accept that."""
    space = tester.space
    (sizes,) = swept_sizes(space)
    case = sample(space, np.random.default_rng(0), sizes, next(iter(space.op.inputs.samplers))).case
    apart = Tester(tester.runner, space, tester.judge)  # which the search does not watch
    right, wrong = list[str](), list[str]()
    for axis in (axis for axis, size in case.sizes.items() if size > 1):
        shorter = cut(case, axis, np.arange(case.sizes[axis] - 1))
        try:
            if tester.judge.is_undefined(shorter):
                continue
            trial = apart.attempt(shorter, fresh=False)
            if trial.wrong:
                trial = apart.measured(trial, "confirm")
        except UsageError:
            continue
        if trial.outcome.failure != "exception":
            shapes = " and ".join(dict.fromkeys(str(each.shape) for each in shorter.arguments))
            (wrong if trial.faults else right).append(shapes)
    found = {"wrong at": wrong, "right at": right}
    text = "; ".join(f"{word} {', '.join(shapes)}" for word, shapes in found.items() if shapes)
    return [f"beyond the task's shapes: {text}"] if text else []
