"""Some rows of a large comparison, which stand for all of it."""

import numpy as np

from ..core import cutting
from ..core.arrays import AnyArray, as_array, is_on_host, namespace
from ..core.program import plain_arithmetic
from ..noise.pieces import Piece
from .comparison import Comparison

# The values that the reference may compute for one input.
MOST_ON_A_CPU, MOST_ON_A_GPU = 2**25, 2**33
FEWEST_POSITIONS = 3  # along an axis: the first, the last, and one between


def sample(comparison: Comparison, seed: int, on_a_cpu: int = MOST_ON_A_CPU) -> Piece:
    """Rows from each leading axis in turn, the first and the last among them, and one with NaN."""
    piece, rng = comparison.whole(), np.random.default_rng(seed)
    values = [comparison.outputs[at].value for at in piece.steps]
    shapes = [step.shape for step in piece.steps.values()]
    most = on_a_cpu if all(map(is_on_host, values)) else MOST_ON_A_GPU
    for axis in range(max(1, min(map(len, shapes)) - 1) if all(shapes) else 0):
        length, work = shapes[0][axis], piece.program.work
        count = max(FEWEST_POSITIONS, length * most // max(work, 1))
        if count >= length or any(shape[axis] != length for shape in shapes):
            continue
        chosen = {0, length - 1, *rng.choice(length, count - 2, replace=False).tolist()}
        positions = tuple(sorted(chosen | set(_spoilt(values[0], axis))))
        smaller = piece.cut([cutting.along(x.shape, axis, positions) for x in piece.steps.values()])
        piece = smaller if smaller.program.work < 0.9 * work else piece
    return piece


def _spoilt(x: AnyArray, axis: int) -> list[int]:
    """The first position along the axis that has NaN."""
    others = tuple(at for at in range(x.ndim) if at != axis)
    with plain_arithmetic():
        largest = as_array(namespace(x).max(x, axis=others) if others else x)
    return [int(at) for at in np.flatnonzero(largest != largest)[:1]]
