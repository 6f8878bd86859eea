"""A target with its settings, and the cells that it stands for."""

import os
from dataclasses import dataclass

from ..core.records import Cell, Known
from ..core.settings import Settings
from ..implementations.kernel import Spec, Target
from ..implementations.loading import target_of

# Settings that make a target a different kernel, or judge it differently.
VARIANTS = ("grade", "axis", "causal", "device", "cflags", "params", "inside", "reference", "call")


@dataclass(frozen=True)
class Job:
    name: str
    target: Target
    settings: Settings


def baseline_name(name: str, settings: Settings) -> str:
    flags = " ".join(settings.flags(VARIANTS))
    return os.path.normpath(name) if name.endswith(flags) else f"{os.path.normpath(name)} {flags}"


@dataclass(frozen=True)
class Task:
    """One cell to run."""

    name: str
    spec: Spec

    @property
    def blank_entry(self) -> Known:
        """Its place in a baseline."""
        spec, settings = self.spec, self.spec.settings
        file = [f"--inputs {os.path.basename(settings.inputs)}"] if settings.inputs else []
        name = baseline_name(self.name, settings)
        return Known(name, spec.op, spec.dtype, (*settings.limits, *file))

    def untested(self, reason: str) -> Cell:
        spec = self.spec
        target = target_of(spec.target)
        return Cell(self.name, spec.op, spec.dtype, target, spec.settings, "untested", reason)
