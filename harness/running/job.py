"""A target with its settings, and the cells that it stands for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.errors import UsageError, choose
from ..core.naming import Named, target_of
from ..core.records import Cell, Known
from ..core.settings import Settings, flag
from ..implementations.builtin import BUILTINS
from ..implementations.kernel import Spec, Target
from ..implementations.loading import is_native, is_python
from ..ops.op import Op
from .resolving import ops_for, settled, with_itself_as_reference

# Settings that make a target a different kernel, or judge it differently.
VARIANTS = (
    *("grade", "axis", "causal", "device", "cflags", "params", "inside", "accuracy"),
    *("reference", "like", "task", "call"),
)


@dataclass(frozen=True)
class Job:
    name: str
    target: Target
    settings: Settings

    def settled(self) -> "Job":
        """Ready to run, which may load its examples."""
        settings = self.settings
        if settings.invariant and settings.like and not settings.flags(["reference", "op"]):
            settings = with_itself_as_reference(self.target, settings)
        return replace(self, settings=settled(settings))

    def unloadable(self, reason: str, default_dtypes: Sequence[str]) -> Cell:
        settings, target = self.settings, target_of(self.target)
        dtype = (settings.dtype or default_dtypes)[0]
        return Cell(self.name, settings.op[0], dtype, target, settings, "untested", reason)

    @property
    def portable(self) -> bool:
        """An object lives in this process, so only what is named by a string can go to another."""
        parts = (self.target, self.settings.reference or "", self.settings.like or "")
        return all(isinstance(part, str) and not isinstance(part, Named) for part in parts)


def check_options_are_used(jobs: Sequence[Job]) -> None:
    """An option for one kind of target may stand beside others, but some target must take it."""
    for settings in (job.settings for job in jobs):
        if settings.inputs and (unused := settings.flags(["effort", "quick"])):
            raise UsageError(
                f"--inputs judges each row of the file once, so {unused[0]} cannot apply."
            )
        if settings.reference and settings.like and settings.flags(["op"]):
            raise UsageError(
                "--reference with --like says all that is computed, so --op cannot apply."
            )
    for name, (_, what) in _takers(jobs[0]).items():
        given = [job for job in jobs if job.settings.flags([name])]
        if given and not any(_takers(job)[name][0] for job in given):
            raise UsageError(f"{flag(name)} applies to {what}, which {given[0].name} is not.")


def _takers(job: Job) -> dict[str, tuple[bool, str]]:
    """For each option of some kinds of target: whether this one takes it, and which do."""
    target, settings = job.target, job.settings
    on_the_cpu_only = is_native(target) or target in ("scipy", *BUILTINS)
    return {
        "call": (is_native(target), "C or C++ code"),
        "cflags": (is_native(target), "C or C++ code"),
        "framework": (is_python(target) or target == settings.framework, "a Python function"),
        "rowwise": (is_python(target) or is_native(target), "a function"),
        "device": (
            settings.device == "cpu" or not on_the_cpu_only,
            "a PyTorch, JAX or ONNX target",
        ),
    }


def baseline_name(name: str, settings: Settings) -> str:
    flags = " ".join(settings.flags(VARIANTS))
    return os.path.normpath(name) if name.endswith(flags) else f"{os.path.normpath(name)} {flags}"


@dataclass(frozen=True)
class Plan:
    """One cell to run."""

    name: str
    spec: Spec

    @classmethod
    def of(cls, name: str, target: Target, op: str, dtype: str, settings: Settings) -> "Plan":
        ops = ops_for(settings)
        return cls(name, Spec(target, ops[choose("op", op, ops)].signature, dtype, settings))

    @property
    def op(self) -> Op:
        """Found anew, as a plan may go to another process and a formula cannot."""
        return ops_for(self.spec.settings)[self.spec.op]

    @property
    def blank_entry(self) -> Known:
        """Its place in a baseline."""
        spec, settings = self.spec, self.spec.settings
        file = [f"--inputs {os.path.basename(settings.inputs)}"] if settings.inputs else []
        name = baseline_name(self.name, settings)
        narrow_products = spec.format.dtype.itemsize == 2 and not spec.signature.by_rows
        by_noise = narrow_products or bool(settings.reference or settings.task)
        return Known(name, spec.op, spec.dtype, (*settings.limits, *file), by_noise=by_noise)

    def untested(self, reason: str) -> Cell:
        spec = self.spec
        target = target_of(spec.target)
        return Cell(self.name, spec.op, spec.dtype, target, spec.settings, "untested", reason)
