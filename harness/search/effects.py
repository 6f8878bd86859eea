"""Whether each declared parameter has changed a true result by more than the dtype's rounding."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..core.dtypes import Array
from ..inputs.case import Case
from ..judging.judge import Judge

# The others decide the inputs themselves, or have no effect by design on square ones.
IN_THE_FORMULA = ("softcap", "temperature", "label_smoothing", "z_loss", "scale", "window")
LARGEST_CHECKED = 2**14  # logits; only a window needs more to show


class Effects:
    """A kernel that ignores a parameter passes unless some input tells the two apart."""

    def __init__(self, judge: Judge) -> None:
        op = judge.op
        given = (name for name in IN_THE_FORMULA if op.is_built_in and name in op.params)
        # By the name of each that has had no effect yet, the judge of a kernel that ignores it.
        self.unseen = {
            name: replace(judge, op=op.given({k: v for k, v in op.params.items() if k != name}))
            for name in given
            if op.params[name] != op.defaults[name]
            and (name != "scale" or not _is_default_scale(judge))
        }
        self._judge, self._window = judge, op.params.get("window", 0)

    def watch(self, case: Case, values: Sequence[Array]) -> None:
        """`values` are right for the op as it was declared."""
        for name, without in list(self.unseen.items()):
            small = case.rows * case.n <= max(LARGEST_CHECKED, 2 * case.n)
            worth_it = max(case.rows, case.n) > self._window if name == "window" else small
            if worth_it and self._differs(without, case, values):
                del self.unseen[name]

    def _differs(self, without: Judge, case: Case, values: Sequence[Array]) -> bool:
        ignoring = without.measure(case, values, "screen")
        if ignoring.used.max() > 1:
            return True
        true, format = self._judge.measure(case, values, "screen").true, without.format
        step = 2 * format.unit * np.maximum(np.abs(true), format.tiny)
        return bool((np.abs(true - ignoring.true) > step).any())


def _is_default_scale(judge: Judge) -> bool:
    """To within what a rounding of it would do."""
    values = judge.op.values
    return bool(abs(values["scale"] * values["head_size"] ** 0.5 - 1) < 16 * judge.format.unit)
