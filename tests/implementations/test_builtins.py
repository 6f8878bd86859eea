"""Each built-in computes each op that it has, whatever it does on hard rows."""

import numpy as np
import pytest

import softfuzz
from softfuzz.core.dtypes import FORMATS
from softfuzz.implementations.builtin import BUILTINS, function_of
from softfuzz.inputs.draw import Draw
from softfuzz.ops import OPS

PAIRS = [(name, op) for name in BUILTINS for op in OPS if function_of(name, op)]


@pytest.mark.parametrize(("name", "op"), PAIRS)
def test_it_is_right_on_ordinary_rows(name, op):
    format, x = FORMATS["float64"], np.sin(np.arange(15.0)).reshape(3, 5)
    case = OPS[op].drawn(Draw(np.random.default_rng(0), format, 3, 5), x)
    calm = {key: np.tanh(case[key]) for key, role in case.roles.items() if not role.dtype}
    arguments = OPS[op].inputs.fit(format, case.with_arrays(**calm), None).arguments
    got, true = function_of(name, op)(*arguments), softfuzz.exact(op, *arguments)
    for own, exact in zip(*((got, true) if type(true) is tuple else ([got], [true])), strict=True):
        np.testing.assert_allclose(own, exact.astype(float), 1e-12, 1e-14)
