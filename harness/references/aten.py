"""PyTorch's arithmetic, as steps of a formula. Rules are named for ATen's operators.

Every tensor arrives as a traced array, and an in-place operator has its plain form's rule.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import formula as f
from ..core.errors import UsageError
from ..formula import Traced, choices
from ..formula.traced import along, lift

Rule = Callable[..., Any]
Dims = int | Sequence[int] | None


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _divided(a: Traced, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        raise UsageError("The reference rounds a quotient, a step that softfuzz has no rule for.")
    return a / b


def _reduction(step: Callable[..., Traced]) -> Rule:
    """To PyTorch, an empty list of axes means all of them."""
    return lambda x, dim=None, keepdim=False: step(x, None if dim == [] else dim, keepdim)


def variance(x: Traced, dim: Dims = None, correction: Any = 1, keepdim: bool = False) -> Any:
    centred = x - f.mean(x, dim, keepdims=True)
    total = f.sum(centred * centred, dim, keepdim)
    return total / (math.prod(x.shape) // math.prod(total.shape) - correction)


def _norm(x: Traced, order: float = 2, dim: Dims = None, keepdim: bool = False) -> Traced:
    if order == math.inf:
        return f.amax(abs(x), dim, keepdim)
    if order <= 0:
        raise UsageError(f"The reference takes a norm of order {order}, which has no rule.")
    return f.sum((x if order == 2 else abs(x)) ** order, dim, keepdim) ** (1 / order)


def _sorted(x: Traced, dim: int = -1, descending: bool = False) -> tuple[Traced, Traced]:
    if not descending:
        values, order = _sorted(-x, dim, descending=True)
        return -values, order
    values, order = (
        along("reduction", step, x, dim) for step in (choices.descending, choices.descending_order)
    )
    return values, order


def _top(x: Traced, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    if k > x.shape[dim]:
        raise IndexError(f"topk({k}) of {x.shape[dim]} values")
    if not ordered:
        raise UsageError("The reference calls topk with sorted=False, whose order is undefined.")
    return [each[(*[slice(None)] * (dim % x.ndim), slice(k))] for each in _sorted(x, dim, largest)]


def _position(largest: bool) -> Rule:
    def rule(x: Traced, dim: int | None = None, keepdim: bool = False) -> Traced:
        if dim is None:
            return rule(x.reshape(-1), 0)
        first: Traced = _top(x, 1, dim, largest)[1]
        return first if keepdim else first.reshape(np.delete(x.shape, dim))

    return rule


def _extreme(step: Callable[..., Traced], position: Rule) -> Rule:
    def rule(x: Traced, dim: int | None = None, keepdim: bool = False) -> Any:
        values = step(x, dim, keepdim)
        return values if dim is None else (values, position(x, dim, keepdim))

    return rule


def safe_softmax(x: Traced, dim: int, dtype: Any = None) -> Traced:
    """A row that is all masked gives zeros."""
    empty = f.amax(x, dim, keepdims=True) == -math.inf
    return f.where(empty, 0.0, f.softmax(f.where(empty, 0.0, x), dim))


def _nan_to_num(x: Traced, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Traced:
    # By default an infinity becomes the dtype's largest value, which leaves the kernel free.
    x = f.where(x == math.inf, math.nan if posinf is None else posinf, f.where(x != x, nan or 0, x))
    return f.where(x == -math.inf, math.nan if neginf is None else neginf, x)


def _softplus(x: Traced, beta: float = 1, threshold: float = 20) -> Traced:
    scaled = _scaled(x, beta)
    return f.where(scaled > threshold, x, _scaled(f.logaddexp(scaled, 0.0), 1 / beta))


def _gelu(x: Traced, approximate: str = "none") -> Traced:
    if approximate == "tanh":
        return 0.5 * x * (1 + f.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + f.erf(x * math.sqrt(0.5)))


def _logit(p: Traced) -> Traced:
    return f.log(p / (1 - p))


def _hard_sigmoid(x: Traced) -> Traced:
    return f.clamp(x + 3, 0, 6) / 6


def _elu(x: Traced, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    below = f.expm1(_scaled(f.minimum(x, 0), input_scale))
    return _scaled(f.where(x > 0, x, _scaled(below, alpha)), scale)


def _lerp(start: Traced, end: Traced, weight: Any) -> Any:
    """PyTorch starts from the nearer end; this form's bound covers either."""
    return start + weight * (end - start)


def _added_product(c: Traced, a: Traced, b: Traced, beta: float = 1, alpha: float = 1) -> Any:
    product = _scaled(a @ b, alpha)
    return product + _scaled(c, beta) if beta else product


def _true(x: Traced) -> Traced:
    return x != 0


RULES: dict[str, Rule] = {
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": operator.mul,
    "div": _divided,
    "neg": operator.neg,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda c, a, b, value=1: c + _scaled(a * b, value),
    "addcdiv": lambda c, a, b, value=1: c + _scaled(a / b, value),
    "lerp": _lerp,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), operator.matmul),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _added_product),
    # Functions of each value.
    **{name: getattr(f, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf")},
    **{name: getattr(f, name) for name in ("sin", "cos", "sigmoid", "logaddexp", "xlogy", "abs")},
    "pow": operator.pow,
    "rsqrt": lambda x: x**-0.5,
    "exp2": lambda x: f.exp(x * math.log(2)),
    "log2": lambda x: f.log(x) / math.log(2),
    "log10": lambda x: f.log(x) / math.log(10),
    "logit": lambda x, eps=None: _logit(x if eps is None else f.clamp(x, eps, 1 - eps)),
    "special_entr": lambda x: -f.xlogy(x, x),
    "log_sigmoid_forward": lambda x: (f.log_sigmoid(x), x),
    "softplus": _softplus,
    "silu": lambda x: x * f.sigmoid(x),
    "mish": lambda x: x * f.tanh(f.logaddexp(x, 0.0)),
    "gelu": _gelu,
    "elu": _elu,
    "relu": lambda x: f.maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: f.where(x > 0, x, x * slope),
    "threshold": lambda x, threshold, value: f.where(x > threshold, x, value),
    "hardtanh": lambda x, low=-1, high=1: f.clamp(x, low, high),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x: x * _hard_sigmoid(x),
    # The softmax family.
    "_softmax": lambda x, dim, half_to_float: f.softmax(x, dim),
    "_log_softmax": lambda x, dim, half_to_float: f.log_softmax(x, dim),
    "_safe_softmax": safe_softmax,
    "logsumexp": _reduction(f.logsumexp),
    "logcumsumexp": f.logcumsumexp,
    # Reductions.
    **{name: _reduction(getattr(f, name)) for name in ("sum", "mean", "amax", "amin")},
    "cumsum": f.cumsum,
    "var": variance,
    "std": lambda *arguments, **options: f.sqrt(variance(*arguments, **options)),
    "linalg_vector_norm": _norm,
    "argmax": _position(largest=True),
    "argmin": _position(largest=False),
    "max": _extreme(f.amax, _position(largest=True)),
    "min": _extreme(f.amin, _position(largest=False)),
    "sort": lambda x, dim=-1, descending=False, stable=False: _sorted(x, dim, descending),
    "topk": _top,
    # Choices.
    "where": f.where,
    "masked_fill": lambda x, mask, value: f.where(mask, value, x),
    "nan_to_num": _nan_to_num,
    "clamp": f.clamp,
    **dict.fromkeys(("maximum", "clamp_min"), f.maximum),
    **dict.fromkeys(("minimum", "clamp_max"), f.minimum),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0) - (x < 0)),
    "bitwise_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
}

# These give booleans.
CONDITIONS: dict[str, Rule] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isposinf": lambda x: x == math.inf,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda a, b: _true(a) & _true(lift(b)),
    "logical_or": lambda a, b: _true(a) | _true(lift(b)),
    "any": lambda x, *rest: _reduction(f.amax)(_true(x), *rest),
    "_is_all_true": lambda x: f.amin(x, None),
    "all": lambda x, *rest: _reduction(f.amin)(_true(x), *rest),
}
# The outputs of these that are column numbers.
POSITIONS = {"argmax": 0, "argmin": 0, "max": 1, "min": 1, "sort": 1, "topk": 1}
