"""Record a JAX function from its jaxpr."""

import inspect
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..core import program
from ..core.arrays import as_array, row_sums
from ..core.dtypes import FORMATS, Array
from ..core.errors import UsageError, describe
from ..core.naming import dtype_name
from ..core.origins import Origin, origin_of
from ..core.program import Kind, Program, Step
from .results import OpaqueError, Tree, flattened

# JAX compiles each primitive anew for each shape, so the common ones run in NumPy.
POINTWISE: dict[Kind, dict[str, Callable[..., Any]]] = {
    Kind.MOVE: {
        **{"max": np.maximum, "min": np.minimum, "neg": np.negative, "abs": np.abs},
        **{"eq": np.equal, "ne": np.not_equal, "is_finite": np.isfinite},
        **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
        "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    },
    Kind.ARITHMETIC: {"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply},
    Kind.FUNCTION: {
        **{"div": np.divide, "exp": np.exp, "exp2": np.exp2, "log": np.log, "log1p": np.log1p},
        **{"tanh": np.tanh, "sqrt": np.sqrt, "square": np.square},
    },
    Kind.CHOICE: {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}
_NAMES = {
    Kind.MOVE: """clamp concatenate cummax cummin dynamic_slice dynamic_update_slice gather pad
        reduce_min reduce_window_max reshape rev scatter slice sort split top_k""",
    Kind.FUNCTION: "cos erf expm1 integer_pow logistic pow rsqrt sin",
    Kind.PRODUCT: "conv_general_dilated",
    Kind.CHOICE: "ceil floor rem round sign",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_LIBRARIES = (os.path.dirname(jax.__file__), os.path.dirname(os.path.dirname(__file__)))
# Parameters that say no more than the result's shape and dtype do, or than where it is kept.
HARMLESS = {
    *("shape", "new_sizes", "new_dtype", "weak_type", "preferred_element_type"),
    *("precision", "sharding", "out_sharding"),
}
INLINED = {
    *("jit", "pjit", "closed_call", "core_call"),
    *("remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"),
}


def _step(equation: Any, at: int, operands: Sequence[Step]) -> Step:
    name, aval = equation.primitive.name, equation.outvars[at].aval
    shape, dtype, floats = tuple(aval.shape), aval.dtype.name, "float" in aval.dtype.name
    if name in RULES:
        known = {*inspect.signature(RULES[name]).parameters, *HARMLESS}
        params = {key: value for key, value in equation.params.items() if value is not None}
        # With a parameter that its rule does not know, JAX itself has to run the primitive.
        if params.keys() <= known and (step := RULES[name](shape, dtype, *operands, **params)):
            return step
    for kind, functions in POINTWISE.items():
        if name in functions and (floats or name != "div"):
            on_floats = any(each.holds_floats for each in operands)
            name, function = "maximum" if name == "max" else name, functions[name]
            return program.pointwise(
                name, kind if on_floats else Kind.MOVE, function, operands, dtype
            )
    kind = KINDS.get(name, Kind.COMPOSITE)
    if not floats:
        ranks = name in ("argmax", "argmin", "sort", "top_k")
        on_floats = any(each.holds_floats for each in operands)
        kind = Kind.RANKING if ranks else Kind.CHOICE if on_floats else Kind.MOVE

    def run(*arrays: Array) -> Array:
        wide = next((each.dtype for each in arrays if each.dtype.kind == "f"), np.dtype(np.float64))
        params = {
            key: wide if isinstance(value, np.dtype) and value.name in FORMATS else value
            for key, value in equation.params.items()
        }
        with jax.enable_x64(True):
            result = _bound(equation.primitive, list(map(jax.numpy.asarray, arrays)), params)
        return np.array(result[at] if equation.primitive.multiple_results else result)

    terms = max((each.size for each in operands), default=1) // max(1, math.prod(shape))
    if kind is Kind.PRODUCT:
        terms = operands[1].size // min(operands[1].shape[:2] + operands[1].shape[-2:])
    adds = kind in (Kind.COMPOSITE, Kind.PRODUCT)
    step = Step(name, kind, run, operands, shape, dtype, max(terms, 1) if adds else 1)
    step.in_tf32 = kind is Kind.PRODUCT and _may_use_tf32(dtype, equation.params)
    return step


def _may_use_tf32(dtype: str, params: dict[str, Any]) -> bool:
    """On a GPU it does, unless it is asked for the highest precision."""
    asked = str(params.get("precision"))
    exact = "HIGHEST" in asked or "F32_F32_F32" in asked.replace("TF32", "")
    return dtype == "float32" and not exact and jax.default_backend() == "gpu"


def _bound(primitive: Any, arrays: Sequence[Any], params: dict[str, Any]) -> Any:
    try:
        if "update_jaxpr" in params:  # a scatter, whose own update is typed
            scatter = getattr(jax.lax, primitive.name.replace("-", "_"))
            return scatter(*arrays, params["dimension_numbers"], mode=params["mode"])
        return primitive.bind(*arrays, **params)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UsageError(
            f"The reference calls {primitive.name}, which fails in another dtype: {describe(error)}"
        ) from None


def _converted(shape: Any, dtype: str, x: Step, **params: Any) -> Step | None:
    def convert(a: Array) -> Array:  # past an integer's range JAX saturates, where NumPy wraps
        with jax.enable_x64(True):
            return np.asarray(jax.numpy.asarray(a).astype(dtype))

    return program.cast(x, dtype, convert)


def _broadcast(
    shape_: Any, dtype: str, x: Step, *, broadcast_dimensions: Any, **params: Any
) -> Step:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return program.broadcast(
        program.reshaped(x, [lengths.get(axis, 1) for axis in range(len(shape_))]), shape_
    )


def _reduction(
    name: str, kind: Kind, function: Callable[[Array], Array]
) -> Callable[..., Step | None]:
    def rule(shape: Any, dtype: str, x: Step, *, axes: Any, **params: Any) -> Step | None:
        if not x.holds_floats or not x.size:
            return None
        return program.reshaped(
            program.along(name, kind, function, [x], axes, dtype, reduces=True), shape
        )

    return rule


def _product(
    shape: Any, dtype: str, a: Step, b: Step, *, dimension_numbers: Any, **params: Any
) -> Step | None:
    def stacked(x: Step, summed: Sequence[int], batch: Sequence[int]) -> Step:
        """As (batch, free, summed)."""
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return program.reshaped(program.permuted(x, [*batch, *free, *summed]), sizes)

    if not a.holds_floats:
        return None
    left, right = map(stacked, (a, b), *dimension_numbers)
    product = program.matrix_product(left, program.transposed(right), dtype)
    product.in_tf32 = _may_use_tf32(dtype, params)
    return program.reshaped(product, shape)


def _reshaped(shape_: Any, dtype: str, x: Step, **params: Any) -> Step | None:
    return program.reshaped(x, shape_)


RULES: dict[str, Callable[..., Step | None]] = {
    **dict.fromkeys(("reshape", "stop_gradient", "copy", "copy_p"), _reshaped),
    "squeeze": lambda shape, dtype, x, dimensions: program.reshaped(x, shape),
    "convert_element_type": _converted,
    "broadcast_in_dim": _broadcast,
    "transpose": lambda shape, dtype, x, permutation: program.permuted(x, permutation),
    "reduce_sum": _reduction("sum", Kind.SUM, row_sums),
    "reduce_max": _reduction("amax", Kind.MOVE, lambda a: a.max(-1, keepdims=True)),
    "dot_general": _product,
}


def _followed(
    jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Step], backward: bool
) -> list[Step]:
    held = [program.given(array, varies=array.itemsize < 4) for array in map(np.asarray, constants)]
    steps = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*held, *inputs], strict=True))

    def read(variable: Any) -> Step:
        if isinstance(variable, core.Literal):
            return program.given(np.asarray(variable.val))
        return steps[variable]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        transposed = backward or "transpose" in str(equation.source_info.name_stack)
        inner = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
        if name in INLINED:
            results = _followed(
                getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), operands, transposed
            )
        elif name.startswith(("random_", "bitcast")):
            raise UsageError(
                f"The reference calls {name}. Draw random values, and work on bits, outside it."
            )
        elif inner or name in ("while", "cond") or equation.effects or "callback" in name:
            raise OpaqueError(f"it uses {name}")
        else:
            results = [_step(equation, at, operands) for at in range(len(equation.outvars))]
        origin = _origin(equation.source_info.traceback)
        for result in results:
            program.stamp(result, replace(origin, backward=transposed))
        steps |= dict(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _origin(traceback: Any) -> Origin:
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    for code, offset in frames:
        if not code.co_filename.startswith(_LIBRARIES):
            return origin_of(code.co_filename, code, offset)
    return Origin()


def record(
    call: Callable[..., Any], arguments: Sequence[Any], device: str | None = None
) -> tuple[Tree, Program]:
    leaves, layout = jax.tree.flatten(list(arguments), is_leaf=lambda x: x is None)
    places = [
        at
        for at, each in enumerate(arguments)
        for _ in jax.tree.leaves([each], is_leaf=lambda x: x is None)
    ]
    arrays = {at: as_array(each) for at, each in enumerate(leaves) if dtype_name(each)}
    trees = []

    def flat_call(*tracers: Any) -> list[Any]:
        given = dict(enumerate(leaves)) | dict(zip(arrays, tracers, strict=True))
        tree, results = flattened(call(*jax.tree.unflatten(layout, given.values())))
        trees.append(tree)
        return results

    wide = jax.dtypes.canonicalize_dtype(np.float64) == np.float64 or any(
        each.dtype == np.float64 for each in arrays.values()
    )
    try:
        with jax.enable_x64(wide):
            closed = jax.make_jaxpr(flat_call)(*arrays.values())
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        raise OpaqueError("it reads values into Python") from None
    inputs = [program.given(array, True, places[at]) for at, array in arrays.items()]
    return trees[0], Program(_followed(closed.jaxpr, closed.consts, inputs, backward=False))


def called(
    call: Callable[..., Any], arguments: Sequence[Any], dtype: str
) -> tuple[Tree, list[Any]]:
    """Run code that can't be recorded, on arrays of this dtype."""
    with jax.enable_x64(True):
        given = [jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments]
        return flattened(jax.tree.map(np.asarray, call(*given)))


def differentiated(
    call: Callable[..., Any], count: int, by: Sequence[int], weights: Sequence[Any] = ()
) -> Callable[..., Any]:
    """Takes `count` arguments and then a cotangent for each result, and returns the gradients."""

    def gradients(*given: Any) -> Any:
        cotangents = {at: g for at, g in enumerate(given[count:]) if g is not None}

        def chosen_results(*varied: Any) -> list[Any]:
            arguments = dict(enumerate(given[:count])) | dict(zip(by, varied, strict=True))
            _, results = flattened(call(*arguments.values()))
            return [results[at] for at in cotangents]

        results, backward = jax.vjp(chosen_results, *(given[at] for at in by))
        pairs = zip(cotangents.values(), results, strict=True)
        return backward([g.astype(y.dtype).reshape(y.shape) for g, y in pairs])

    return gradients
