"""The modules of a KernelBench task, built so that a solution has the reference's weights."""

import contextlib
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..core.errors import UsageError, describe, require
from ..core.origins import raised_at
from ..core.settings import Settings
from .adapters.python_functions import seeded_torch

PARTS = ("Model", "get_inputs", "get_init_inputs")


def built(kind: Any, task: dict[str, Any]) -> Any:
    """Weights that start as all ones or all zeros are varied, or a kernel could ignore them."""
    import torch

    def made(kind: Any) -> Any:
        torch.manual_seed(0)
        return kind(*task["get_init_inputs"]())

    def constants(model: Any) -> list[Any]:
        named = [*model.named_parameters(), *model.named_buffers()]
        floats = [(name, x) for name, x in named if x.is_floating_point() and x.numel()]
        return [(name, x, c) for name, x in floats for c in (0, 1) if (x == c).all()]

    reference = made(task["Model"])
    sizes = {x.numel() for x in reference.parameters()}
    wanted = dict(enumerate(each for each in constants(reference) if each[1].numel() in sizes))
    model = reference if kind is task["Model"] else made(kind)
    own = constants(model)
    # They pair by name, then by the last part of the name, and then in the order of their making.
    for key in (lambda name: name, lambda name: name.rpartition(".")[2], lambda name: ""):
        for seed, (name, x, start) in list(wanted.items()):
            twins = (
                e for e in own if (key(e[0]), e[1].numel(), e[2]) == (key(name), x.numel(), start)
            )
            if twin := next(twins, None):
                own = [each for each in own if each is not twin]
                shift = torch.rand(x.numel(), generator=torch.Generator().manual_seed(seed)) - 0.5
                twin[1].data += shift.reshape(twin[1].shape).to(twin[1].device)
                del wanted[seed]

    def dropouts(model: Any) -> list[Any]:
        rates = ((x, name, p) for x in model.modules() for name, p in vars(x).items())
        named = (e for e in rates if "drop" in (type(e[0]).__name__ + e[1]).lower())
        return [(x, name) for x, name, p in named if isinstance(p, float) and 0 < p < 1]

    # KernelBench leaves its modules in training mode, where dropout has no true value.
    has_statistics = any(hasattr(x, "track_running_stats") for x in reference.modules())
    model.train(has_statistics or not dropouts(reference))
    for module, name in dropouts(model) if model.training else ():
        setattr(module, name, 0.0)
    return model


@dataclass(frozen=True, eq=False)
class Task:
    path: str
    namespace: dict[str, Any]  # of its file

    def __post_init__(self) -> None:
        if missing := [name for name in PARTS if not callable(self.namespace.get(name))]:
            raise UsageError(f"{self.path} has no {missing[0]}. A task defines {', '.join(PARTS)}.")

    @property
    def model(self) -> Any:
        """The reference's class."""
        return self.namespace["Model"]

    @property
    def get_inputs(self) -> Callable[[], Any]:
        return self.namespace["get_inputs"]  # type: ignore[no-any-return]

    def outline(self) -> Any:
        """The reference, with the shapes of its weights and no values."""
        get_init_inputs = self.namespace["get_init_inputs"]
        with require("torch", "torch").device("meta"), contextlib.suppress(Exception):
            return self.model(*get_init_inputs())
        try:  # its constructor reads a value
            with seeded_torch():
                return self.model(*get_init_inputs()).to("meta")
        except Exception as error:
            raise UsageError(f"Cannot make the Model of {self.path}: {describe(error)}") from None

    def build(self, kind: Any, settings: Settings) -> tuple[Any, str]:
        """An instance of the reference or a solution, and the Python that turns `f` into it."""
        torch = require("torch", "torch")
        dtype = settings.dtype[0]
        device = settings.device or "cpu"
        try:
            with torch.inference_mode(False), seeded_torch():
                model = built(kind, self.namespace)
                model = model.to(device, getattr(torch, dtype)).requires_grad_(settings.grad)
        except Exception as error:
            raise UsageError(
                f"Cannot make a {kind.__name__} from the get_init_inputs() of {self.path}: "
                f"{describe(error)}, at {raised_at(error)}"
            ) from None
        lines = (
            "from typing import Any",
            inspect.getsource(built).rstrip(),
            f"f = built(f, task).to({device!r}, torch.{dtype}).requires_grad_({settings.grad})",
        )
        return model, "\n".join(lines)

    @property
    def source(self) -> str:
        """Python that binds `task` to its namespace."""
        return f"import runpy, torch\ntask = runpy.run_path({os.path.normpath(self.path)!r})"
