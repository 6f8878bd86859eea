"""The modules of a KernelBench task, built so that a solution has the reference's weights."""

import contextlib
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..core.errors import UsageError, describe, require
from ..core.settings import Settings
from .adapters.python_functions import seeded_torch

PARTS = ("Model", "get_inputs", "get_init_inputs")


def built(kind: Any, get_init_inputs: Any, sizes: Any, training: bool) -> Any:
    """Weights that start as all ones or all zeros are varied, or a kernel could ignore them."""
    import torch

    torch.manual_seed(0)
    model = kind(*get_init_inputs()).train(training)
    for weight in (*model.parameters(), *model.buffers()):
        constant = weight.numel() in sizes and weight.is_floating_point()
        for start in (0, 1) if constant else ():
            if (weight == start).all():
                # Seeded by size and value, as a solution may name or order its weights otherwise.
                generator = torch.Generator().manual_seed(2 * weight.numel() + start)
                shift = torch.rand(weight.shape, generator=generator) - 0.5
                weight.data += shift.to(weight.device)
    return model


@dataclass(frozen=True)
class Task:
    path: str
    model: Any  # the reference's class
    get_inputs: Callable[[], Any]
    get_init_inputs: Callable[[], Any]

    @classmethod
    def of(cls, path: str, module: Any) -> "Task":
        if missing := [name for name in PARTS if not callable(getattr(module, name, None))]:
            raise UsageError(f"{path} has no {missing[0]}. A task defines {', '.join(PARTS)}.")
        return cls(path, *(getattr(module, name) for name in PARTS))

    def outline(self) -> Any:
        """The reference, with the shapes of its weights and no values."""
        with require("torch", "torch").device("meta"), contextlib.suppress(Exception):
            return self.model(*self.get_init_inputs())
        try:  # its constructor reads a value
            with seeded_torch():
                return self.model(*self.get_init_inputs()).to("meta")
        except Exception as error:
            raise UsageError(f"Cannot make the Model of {self.path}: {describe(error)}") from None

    def build(self, kind: Any, settings: Settings, device: str = "cpu") -> tuple[Any, str]:
        """An instance of the reference or a solution, and the Python that turns `f` into it."""
        torch, outline = require("torch", "torch"), self.outline()
        sizes = sorted({each.numel() for each in outline.parameters()})
        # KernelBench leaves its modules in training mode, but dropout has no true value there.
        training = not any("Dropout" in type(each).__name__ for each in outline.modules())
        dtype = settings.dtype[0]
        try:
            with torch.inference_mode(False), seeded_torch():
                model = built(kind, self.get_init_inputs, sizes, training)
                model = model.to(device, getattr(torch, dtype)).requires_grad_(settings.grad)
        except Exception as error:
            raise UsageError(
                f"Cannot make a {kind.__name__} from the get_init_inputs() of {self.path}: "
                f"{describe(error)}"
            ) from None
        lines = (
            "import runpy, torch",
            "from typing import Any",
            inspect.getsource(built).rstrip(),
            f"task = runpy.run_path({os.path.normpath(self.path)!r})",
            f"f = built(f, task['get_init_inputs'], {sizes}, {training})",
            f"f = f.to({device!r}, torch.{dtype}).requires_grad_({settings.grad})",
        )
        return model, "\n".join(lines)
