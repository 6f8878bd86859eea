"""Cases of random normal values, at shapes that the caller chooses."""

import numpy as np

from ..core.dtypes import Array
from ..core.signatures import Shape
from ..inputs.case import Case
from ..inputs.draw import Draw
from ..inputs.roles import Cotangent, Mask
from .space import Space


def ordinary_case(space: Space, shape: Shape, rng: np.random.Generator) -> Case:
    """`shape` is rows and their length, after any batch and heads. Examples have their own."""
    op = space.op
    if op.lengths:
        return space.fit(op.sampled(Draw(rng, space.format, 1, 1), "ordinary", op.lengths))
    *leading, rows, n = shape
    sizes = dict(zip(("batch", "heads"), leading, strict=False))
    n = space.n.nearest(n)
    draw = Draw(rng, space.format, n if space.square else space.rows.nearest(rows), n)
    case = op.drawn(draw, space.logits(draw.noise()), sizes)
    return space.fit(redrawn(space, case, "ordinary", rng))


def redrawn(space: Space, case: Case, way: str, rng: np.random.Generator) -> Case:
    """Fresh values in the shapes of a case: a sampler's under --like, else random normal ones."""
    draw, arrays = Draw(rng, space.format, case.rows, case.n), {}
    drawn = space.op.sampled(draw, way, space.op.lengths).arrays if space.op.lengths else {}
    for name, role in case.roles.items():
        if role.free and name in drawn and not isinstance(role, Cotangent):
            arrays[name] = np.array(drawn[name][tuple(map(slice, case[name].shape))])
        elif role.free and not role.dtype:
            arrays[name] = space.format.round(rng.standard_normal(case[name].shape))
    case = case.with_arrays(**arrays)
    return case if space.op.lengths else with_masks_open(case, True)


def with_masks_open(case: Case, where: Array | bool) -> Case:
    masks = {name: case[name] for name, role in case.roles.items() if isinstance(role, Mask)}
    return case.with_arrays(
        **{name: (a.reshape(-1, case.n) | where).reshape(a.shape) for name, a in masks.items()}
    )
