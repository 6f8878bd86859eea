"""Run PyTorch code with every float in one dtype, whatever the code casts to or holds."""

from typing import Any

import torch

from .operators import Mode, changed_by, mapped


class Widening(Mode):
    def __init__(self, dtype: torch.dtype, device: str | None = None) -> None:
        """With no `device`, each operand stays on its own."""
        super().__init__()
        self.dtype, self.device = dtype, device

    def called(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator.namespace == "higher_order":
            return operator(*args, **kwargs)
        changed = changed_by(operator, args, kwargs) if operator._schema.is_mutable else ()

        def widened(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                stays = operator.is_view or any(x is each for each in changed)
                return x if stays else x.to(self.device, self.dtype)
            return self.dtype if isinstance(x, torch.dtype) and x.is_floating_point else x

        if operator is torch.ops.aten.embedding.default:  # only a few of its rows are read
            return widened(operator(*args, **kwargs))
        return operator(*mapped(widened, args), **mapped(widened, kwargs))
