"""Softmax and log-softmax from whole numbers of 8 bits to others.

A level x stands for scale·(x − zero_point). The search sees the real values of the results.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .. import formula as f
from ..budgets.bounded import Bounded
from ..core.dtypes import Levels
from ..core.errors import UsageError, choose
from ..core.readers import POSITIVE, whole_number
from ..inputs.source import Source
from .derived import Formula
from .op import OPS, Op

PARAMETERS = ("scale", "zero_point", "out_scale", "out_zero_point")


def quantised(name: str, levels: Levels, given: Mapping[str, Any]) -> Op:
    if name not in ("softmax", "log_softmax"):
        raise UsageError(f"In {levels.name} there are softmax and log_softmax, but no {name}.")
    if "scale" not in given:
        raise UsageError(f"{levels.name} needs the scale of its logits, as in --param scale=0.1.")
    low, high, is_a_log = levels.lowest, int(levels.largest), name == "log_softmax"
    # The usual grids of the results: from 0 to 1, and from −16 to 0.
    params = {
        "zero_point": 0,
        "out_scale": 2**-4 if is_a_log else 2**-8,
        "out_zero_point": high if is_a_log else low,
    }
    for key, value in given.items():
        reader = (
            POSITIVE
            if "scale" in choose(f"parameter in {levels.name}:", key, PARAMETERS)
            else whole_number(low, high)
        )
        params[key] = reader(f"The parameter {key}", value)
    step, zero = params["out_scale"], params["out_zero_point"]

    def outputs(op: Op, arguments: Mapping[str, Any]) -> list[Bounded]:
        x = (arguments["x"] - params["zero_point"]) * params["scale"]
        y = f.log_softmax(x) if is_a_log else f.softmax(x)
        return [f.clamp(y, step * (low - zero), step * (high - zero)).allowing(np.asarray(step))]

    inputs = Source(masks=False, nan=False)
    return replace(
        OPS[name],
        expect=Formula(outputs),
        inputs=inputs,
        defaults={},
        params=params,
        accurate=False,
        effort=3,
    )
