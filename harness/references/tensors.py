"""The tensors that a PyTorch reference is run on: a shape, and a formula for the values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ..core.errors import UsageError
from ..formula import Traced
from ..formula.evaluation import constant_values
from ..formula.traced import BRANCH


@dataclass(frozen=True)
class View:
    base: "StandIn"
    read: Callable[[Traced], Traced]
    write: Callable[[Traced, Traced], Traced]  # the base and the view's new values, to the base


class StandIn(torch.Tensor):
    """It has no memory. A view of one sees what is written to it, and the other way round."""

    _traced: Traced
    _view: View | None
    _seen: Traced | None  # the base, when this view last read it

    def __new__(
        cls,
        traced: Traced,
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
        view: View | None = None,
    ) -> Self:
        self = torch.Tensor._make_wrapper_subclass(cls, traced.shape, strides, dtype=dtype)
        self._traced, self._view = traced, view
        self._seen = view.base.traced if view else None
        return self

    @property
    def traced(self) -> Traced:
        if self._view and (base := self._view.base.traced) is not self._seen:
            self._traced, self._seen = self._view.read(base), base
        return self._traced

    def overwrite(self, traced: Traced) -> None:
        if self._view:
            self._view.base.overwrite(self._view.write(self._view.base.traced, traced))
        else:
            self._traced = traced

    def real_tensor(self) -> torch.Tensor:
        """Its values, if they do not depend on the floating-point arguments."""
        values = constant_values(self.traced)
        if values is None:
            raise UsageError(BRANCH)
        return torch.from_numpy(np.array(values)).to(self.dtype)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """A reference may keep a mask or a table that it made while it was traced."""
        args, kwargs = tree_map_only(cls, cls.real_tensor, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def numpy(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UsageError(
            "The reference takes a tensor's values out of PyTorch, with numpy(), tolist() or "
            "data_ptr(), where their errors cannot be followed. Write it in PyTorch alone."
        )

    tolist = data_ptr = __dlpack__ = numpy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"
