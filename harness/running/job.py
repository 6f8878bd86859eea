"""A target with its settings, and the cells that it stands for."""

import os
from dataclasses import dataclass, replace

from ..core.errors import choose
from ..core.naming import Named
from ..core.records import Cell, Known
from ..core.settings import Settings
from ..implementations.kernel import Spec, Target
from ..implementations.loading import target_of
from ..ops.op import Op
from .resolving import resolve, settled

# Settings that make a target a different kernel, or judge it differently.
VARIANTS = (
    "grade",
    "axis",
    "causal",
    "device",
    "cflags",
    "params",
    "inside",
    "reference",
    "like",
    "call",
)


@dataclass(frozen=True)
class Job:
    name: str
    target: Target
    settings: Settings

    def settled(self) -> "Job":
        """Ready to run, which may load its examples."""
        return replace(self, settings=settled(self.settings))

    @property
    def portable(self) -> bool:
        """An object lives in this process, so only what is named by a string can go to another."""
        parts = (self.target, self.settings.reference or "", self.settings.like or "")
        return all(isinstance(part, str) and not isinstance(part, Named) for part in parts)


def ops_for(settings: Settings) -> dict[str, Op]:
    """What these settings ask to be checked, by name."""
    return resolve(settings)


def baseline_name(name: str, settings: Settings) -> str:
    flags = " ".join(settings.flags(VARIANTS))
    return os.path.normpath(name) if name.endswith(flags) else f"{os.path.normpath(name)} {flags}"


@dataclass(frozen=True)
class Task:
    """One cell to run."""

    name: str
    spec: Spec

    @classmethod
    def of(cls, name: str, target: Target, op: str, dtype: str, settings: Settings) -> "Task":
        ops = ops_for(settings)
        return cls(name, Spec(target, ops[choose("op", op, ops)].signature, dtype, settings))

    @property
    def op(self) -> Op:
        """Found anew, as a task may go to another process and a formula cannot."""
        return ops_for(self.spec.settings)[self.spec.op]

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
