"""Run PyTorch code with every float in one dtype, whatever the code casts to or holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .operators import Mode, changed_by, instances, mapped, name_of, named, with_tensors

PUTTING = {"index_put", "index_copy", "index_add", "scatter", "scatter_add", "masked_scatter"}


class Widening(Mode):
    def __init__(self, dtype: torch.dtype, device: str | None = None) -> None:
        """With no `device`, each operand stays on its own."""
        super().__init__()
        self.dtype, self.device = dtype, device

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator.namespace == "higher_order":
            return operator(*args, **kwargs)
        changed = changed_by(operator, args, kwargs) if operator._schema.is_mutable else []

        # What is put into a narrow tensor, such as a cache, must have that one's dtype.
        puts = changed and changed[0].is_floating_point() and name_of(operator) in PUTTING
        dtype = changed[0].dtype if puts else self.dtype

        def widened(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                stays = operator.is_view or any(x is each for each in changed)
                return x if stays else x.to(self.device, dtype)
            return self.dtype if isinstance(x, torch.dtype) and x.is_floating_point else x

        if operator is torch.ops.aten.embedding.default:  # only a few of its rows are read
            return widened(operator(*args, **kwargs))
        if operator is torch.ops.aten._grouped_mm.default:
            given = named(operator, args, kwargs)
            return grouped_product(widened(given["self"]), widened(given["mat2"]), given["offs"])
        return operator(*mapped(widened, args), **mapped(widened, kwargs))


class WideOperands(TorchFunctionMode):
    """A convolution or attention refuses mixed dtypes before `Widening` gets to see it."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "").startswith(("conv", "scaled_dot_product")):
            args, kwargs = with_tensors(self._widened, [args, kwargs])
        return function(*args, **kwargs or {})

    def _widened(self, x: torch.Tensor) -> torch.Tensor:
        is_ordinary = type(x) in (torch.Tensor, torch.nn.Parameter)  # as a causal bias is not
        return x.to(self.dtype) if is_ordinary and x.is_floating_point() else x


class WideWeights(TorchFunctionMode):
    """Autograd gives a weight's gradient the weight's dtype, so a wide copy stands in for it."""

    def __init__(self, dtype: torch.dtype, moved: Callable[[Any], Any] | None) -> None:
        super().__init__()
        self.dtype, self.moved = dtype, moved
        self._copies: dict[torch.Tensor, torch.Tensor] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if instances(torch.nn.Parameter, [args, kwargs]):
            args, kwargs = tree_map_only(torch.nn.Parameter, self._copy, (args, kwargs))
        return function(*args, **kwargs or {})

    def _copy(self, weight: torch.Tensor) -> torch.Tensor:
        if weight.requires_grad and weight not in self._copies:
            with torch.enable_grad():
                self._copies[weight] = weight.to("cpu", self.dtype, copy=True)
            if self.moved:
                self._copies[weight].data = self.moved(weight.detach()).to("cpu", self.dtype)
        return self._copies.get(weight, weight)


def grouped_product(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor | None) -> torch.Tensor:
    """One matrix product for each expert, as `grouped_mm` gives them. That has no float64."""
    if ends is None:
        return a @ b
    if a.ndim == 3:  # the groups are columns of b
        return grouped_product(b.mT, a.mT, ends).mT
    cuts = ends.tolist()
    if b.ndim == 2:  # they are terms of the sum, as in the gradient of the weights
        pairs = zip(a.tensor_split(cuts, 1)[:-1], b.tensor_split(cuts)[:-1], strict=True)
        return torch.stack([x @ y for x, y in pairs])
    *groups, rest = a.tensor_split(cuts)
    products = [rows @ weights for rows, weights in zip(groups, b, strict=True)]
    return torch.cat([*products, a.new_zeros(len(rest), b.shape[-1])])
